"""`examples/finetune.py`: its reading, and whole runs against a loop in one process."""

import itertools
import json
import random
import re
import runpy
import sys
from argparse import Namespace
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import torch

import dpcourse as dp
from tests.checkpoint.checkpointing import assert_same
from tests.launch.processes import isolation, python

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
WORDS = ["end", "system", "user", "assistant", *"abcdefghijklmnop"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content | trim }} end\n{% endfor %}"
example = Namespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", chat_template=TEMPLATE
    )


@pytest.fixture
def folder(tmp_path, tokenizer):
    """A tiny model of SmolLM2's class, and 23 lines of unequal length: 20 to train on."""
    tokenizer.save_pretrained(tmp_path / "base")
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    draw = random.Random(0)
    lines = (" ".join(draw.choices(WORDS[4:], k=draw.randint(1, 9))) for _ in range(23))
    (tmp_path / "lines.txt").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    return tmp_path


def from_a_shell(arguments, folder, ranks):
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    command = [*torchrun.split() * (ranks > 1), EXAMPLE, *arguments]
    with python(*command, cwd=folder, prefix=isolation()) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def on_forked_ranks(arguments, folder, ranks):
    """These need not import torch again."""

    def work():
        sys.argv[1:] = map(str, arguments)
        with chdir(folder), redirect_stdout(StringIO()) as output:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return output.getvalue()

    return dp.run(work, world_size=ranks, device="cpu")[0]


def run_example(folder, data, start, *options):
    common = ["--model", folder / "base", "--batch", 9, "--micro-batch", 2]
    output = start([data, "run", *options, *common], folder)
    found = re.findall(r"step (\d+): (.*loss) (\S+)", output)
    return {(int(step), kind): float(value) for step, kind, value in found}


def in_one_process(
    name, lines, steps, *, lora, dtype, batch=9, lr=0.01, max_tokens=256, prompt="", later_lr=None
):
    """`prompt` comes before each line, and has no loss. `later_lr` is for the steps from 4."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    examples = [
        torch.tensor([[*tokenizer.encode(prompt + line), tokenizer.eos_token_id][: max_tokens + 1]])
        for line in lines
    ]
    first = max(1, len(tokenizer.encode(prompt)))
    split = len(examples) * 9 // 10
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=lora, lora_alpha=2 * lora)
        model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    def mean_loss(some):
        logits = torch.cat([model(tokens[:, :-1]).logits[0, first - 1 :] for tokens in some])
        return torch.nn.functional.cross_entropy(logits, torch.cat([t[0, first:] for t in some]))

    losses = {(0, "held-out loss"): mean_loss(examples[split:]).item()}
    loader = dp.Loader(examples[:split], batch, collate_fn=list)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(1, steps + 1):
        (loss := mean_loss(next(batches))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = later_lr if later_lr and step > 3 else lr
        optimizer.param_groups[0]["lr"] = rate * min(1, 0.1 + 0.09 * (step - 1))
        optimizer.step()
        optimizer.zero_grad()
        losses[step, "loss"] = loss.item()
        losses[step, "held-out loss"] = mean_loss(examples[split:]).item()
    return losses, model


@pytest.mark.parametrize(
    ("lora", "precision", "launcher", "sizes", "tolerance", "is_chat"),
    [
        (None, "fp64", on_forked_ranks, (3, 1), 2e-6, True),
        (2, "bf16", from_a_shell, (1, 3), 2e-3, False),
    ],
)
def test_it_resumes_on_other_ranks_and_its_export_opens(
    folder, lora, precision, launcher, sizes, tolerance, is_chat
):
    lines = (folder / "lines.txt").read_text("utf-8-sig").strip().split("\n")
    chat = write(folder / "chat.txt", *({"prompt": "a b", "completion": line} for line in lines))
    data, new_lr = (chat, ["--lr", 0.03]) if is_chat else ("lines.txt", [])
    options = ["--precision", precision, *["--lora", lora] * bool(lora)]
    first, second = (partial(launcher, ranks=size) for size in sizes)
    losses = run_example(folder, data, first, "--steps", 3, "--lr", 0.01, *options)
    resumed = run_example(folder, data, second, "--steps", 6, *new_lr, *options)
    assert list(resumed)[:2] == [(3, "held-out loss"), (4, "loss")]
    losses |= resumed

    dtype = torch.float64 if precision == "fp64" else torch.float32
    changes = {"prompt": "user a b end assistant ", "later_lr": 0.03} if is_chat else {}
    expected, plain = in_one_process(folder / "base", lines, 6, lora=lora, dtype=dtype, **changes)
    assert len(losses) == 9
    assert losses == pytest.approx({key: expected[key] for key in losses}, abs=tolerance)

    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(8)[None]
    tuned, base = (load(folder / name).to(dtype)(tokens).logits for name in ("run/model", "base"))
    assert_same(tuned, plain(tokens).logits, tolerance=5 * tolerance)
    assert (tuned - base).abs().max() > 10 * tolerance


def write(file, *lines):
    file.write_text(
        "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
    )
    return file


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def learnt(file, tokenizer, max_tokens=99):
    examples, _ = example.read_examples(file, tokenizer, max_tokens)
    return [" ".join(WORDS[t] for t in each.targets if t != example.NO_LOSS) for each in examples]


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt", "data"])
def test_only_answers_carry_loss_whatever_the_file_is_called(tmp_path, tokenizer, name):
    turns = [("user", "b"), ("assistant", " b "), ("user", "c"), ("assistant", "d e")]
    file = write(
        tmp_path / name,
        {"text": "a b\nc", "id": 1},
        "",
        {"text": " "},
        {"prompt": "a b", "completion": "a", "text": None},
        chat(("system", "a"), *turns, ("user", "f")),
    )
    assert learnt(file, tokenizer) == ["b c end", "a end", "b end d e end"]


def test_text_with_some_braces_is_still_text(tmp_path):
    lines = ["{a} b", "[1] c", '{"text": "d"}', "e"]
    assert list(example.read_records(write(tmp_path / "data.txt", *lines)).values()) == lines


def test_an_example_whose_answer_is_cut_off_is_left_out_and_named(tmp_path, tokenizer, capsys):
    lines = [{"prompt": prompt, "completion": "c d e"} for prompt in ("a", "a b a b")]
    assert learnt(write(tmp_path / "data", *lines), tokenizer, max_tokens=5) == ["c d"]
    assert "left out 1 of 2 examples, the first on line 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "a", "answer": "b"}, r"keys with a value are \['answer', 'question'\]"),
        ({"prompt": "a"}, "exactly one of"),
        ({"text": "a", **chat(("assistant", "b"))}, "exactly one of"),
        ({"prompt": "a", "completion": 4}, '"completion" must be a string, not 4'),
        ({"text": "\ud83d"}, "surrogates"),
        ({"messages": "a"}, "must be a list"),
        (chat(("user", "a")), "no answer"),
        (chat(("human", "a"), ("assistant", "b")), "the role 'human'"),
        (chat(("assistant", None)), '"content" must be a string'),
        (["a", "b"], "not a list"),
        ('{"text": "a', "one whole JSON object"),
        ("a title", "one whole JSON object"),
    ],
)
def test_other_shapes_are_refused_by_line_number(tmp_path, line, message):
    good = {"text": "a"}
    for number, lines in [(1, [line, good, good]), (3, [good, "", line])]:
        with pytest.raises(SystemExit, match=f"data.txt, line {number}: .*{message}"):
            example.read_records(write(tmp_path / "data.txt", *lines))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_refused_and_not_misread(tmp_path, encoding):
    (file := tmp_path / "data.txt").write_text("one\ntwo\n", encoding)
    with pytest.raises(SystemExit, match="as UTF-8 text"):
        example.read_records(file)


def test_an_indented_json_array_is_not_taken_for_text(tmp_path):
    file = write(tmp_path / "data.txt", json.dumps([{"text": "a"}] * 3, indent=2))
    with pytest.raises(SystemExit, match="line 1: JSONL needs"):
        example.read_records(file)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content }}", "cannot find message 2"),
    ],
)
def test_a_template_that_cannot_be_used_is_named(tmp_path, tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(SystemExit, match=f"line 1: .*{message}"):
        learnt(write(tmp_path / "data", {"prompt": "a", "completion": "b"}), tokenizer)


def test_a_resume_needs_the_same_examples_or_new_data(tmp_path, tokenizer):
    def epoch_after(extra, *lines, new_data=False):
        file = write(tmp_path / "copy", *lines)
        examples, fingerprint = example.read_examples(file, tokenizer, 9)
        args = Namespace(data=file, out="run", new_data=new_data)
        example.resume_data(loader := dp.Loader(examples, 1), extra, fingerprint, args)
        return loader.epoch

    older = {"loader": {"length": 2, "seed": 0, "shuffle": True, "epoch": 5, "position": 1}}
    _, fingerprint = example.read_examples(write(tmp_path / "data", "a", "b"), tokenizer, 9)
    extra = {**older, "data": fingerprint}
    assert epoch_after(older, "a", "b") == epoch_after(extra, "a\r", "", "b", "") == 5
    assert epoch_after(extra, "a", "b", new_data=True) == 5
    for saved, lines in [(extra, "ac"), (extra, "ba"), (older, "abc")]:
        with pytest.raises(SystemExit, match="--new-data"):
            epoch_after(saved, *lines)
        assert epoch_after(saved, *lines, new_data=True) == 0
