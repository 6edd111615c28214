"""`load_pretrained` gives a model on the meta device what `from_pretrained` gives one process."""

import copy
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import dpcourse as dp
from dpcourse.course.bench import process
from tests.checkpoint.checkpointing import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 6, 7, 8, 9]])
SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SHAPE | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0}


def saved(folder, kind, config):
    """With no weight at a value that an initialiser would give it."""
    model = kind(config)
    for param in model.parameters():
        param.data.normal_(std=0.3)
    model.save_pretrained(folder, max_shard_size="8KB")
    return folder


def on_meta(kind, folder):
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder)).double()


def wrap(model, stage=3):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return dp.parallelize(model, optimizer, stage=stage)[0].eval()


def loaded(folder, model):
    """Its state, its buffers and what it was warned of."""
    torch.manual_seed(dp.rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dp.load_pretrained(folder, model)
    said = [str(each.message) for each in caught if each.filename == __file__]
    return dp.full_state_dict(model) | {n: b.cpu() for n, b in model.named_buffers()}, said


def everything_in(model):
    return dict(model.double().state_dict()) | dict(model.named_buffers())


def whole_models(tmp_path):
    """Weights, buffers and a new head are those of one process, and an export opens."""
    t = transformers
    tied = t.LlamaConfig(**LLAMA, tie_word_embeddings=True)
    experts = t.MixtralConfig(**LLAMA, num_local_experts=11)  # expert 10 sorts before expert 2
    cases = [
        (t.LlamaForCausalLM, saved(tmp_path / "tied", t.LlamaForCausalLM, tied), (3, 1, 0)),
        (t.MixtralForCausalLM, saved(tmp_path / "moe", t.MixtralForCausalLM, experts), (3,)),
        (t.LlamaForSequenceClassification, saved(tmp_path / "base", t.LlamaModel, tied), (3, 2)),
    ]

    def work():
        results = []
        for kind, folder, stages in cases:
            models = [wrap(on_meta(kind, folder), stage) for stage in stages]
            results.append([loaded(folder, model) for model in models])
            dp.export(folder / "export" / "model.safetensors", models[0], max_shard_size="20KB")
        return results

    by_rank = yield work
    for index, (kind, folder, _) in enumerate(cases):
        torch.manual_seed(0)
        plain = kind.from_pretrained(folder, dtype=torch.float64)
        for state, said in (each for results in by_rank for each in results[index]):
            assert_same(state, everything_in(plain), folder.name, tolerance=0)
            new_head = f"{folder} lacks 1 of the model's tensors, which were initialised anew"
            assert said == [f"{new_head}: score.weight"] * hasattr(plain, "score")
        plain.config.save_pretrained(folder / "export")
        exported = kind.from_pretrained(folder / "export", dtype=plain.dtype)
        assert_same(everything_in(exported), everything_in(plain), folder.name, tolerance=0)


def lora(tmp_path):
    """It starts as peft starts it, and is stored without its base."""
    peft = pytest.importorskip("peft")
    kind = transformers.LlamaForCausalLM
    base = saved(tmp_path / "untied", kind, transformers.LlamaConfig(**LLAMA))

    def adapted(model, **options):
        options = {
            "r": 2,
            "init_lora_weights": "gaussian",
            "modules_to_save": ["lm_head"],
        } | options
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    def train(model):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        if dp.world_size() > 1:
            dp.parallelize(model, optimizer)
            loaded(base, model)
        for _ in range(2):
            model(TOKENS.to(dp.device())).logits.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    def work():
        model = train(adapted(on_meta(kind, base)))
        dp.save(tmp_path / "run", model, trainable_only=True)
        adapter = dp.full_state_dict(model, trainable_only=True)
        with dp.gathered(model.lm_head):  # peft looks at each of its modules_to_save
            if dp.rank() == 0:
                model.save_pretrained(tmp_path / "adapter", state_dict=adapter)

        resumed = wrap(adapted(on_meta(kind, base)), stage=1)
        with pytest.raises(dp.CheckpointError, match="beside other frozen ones"):
            dp.load(tmp_path / "run", resumed)
        assert loaded(base, resumed)[1] == []
        dp.load(tmp_path / "run", resumed)

        with pytest.raises(dp.Unsupported, match=r"magnitude_vector.* from pretrained weights"):
            dp.load_pretrained(base, wrap(adapted(on_meta(kind, base), use_dora=True)))
        return dp.full_state_dict(resumed)

    results = yield work
    torch.manual_seed(0)
    plain = train(adapted(kind.from_pretrained(base, dtype=torch.float64)))
    assert_same(results[-1], dict(plain.state_dict()), tolerance=1e-7)  # RMSNorm computes in FP32
    fresh = kind.from_pretrained(base, dtype=torch.float64)
    reopened = peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter", torch_device="cpu")
    assert_same(dict(reopened.state_dict()), results[-1], tolerance=0)

    reopened.peft_config["default"].base_model_name_or_path = str(base)
    reopened.peft_config["default"].save_pretrained(tmp_path / "adapter")
    with pytest.raises(dp.Unsupported, match="holds an adapter"):
        dp.load_pretrained(tmp_path / "adapter", kind(fresh.config))


def peaks(tmp_path):
    """Fusing experts and widening BF16 both make new tensors, which must not pile up."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**LLAMA | shape, num_local_experts=4)
    )
    whole_mb = sum(param.nbytes for param in model.parameters()) / 1e6
    model.bfloat16().save_pretrained(tmp_path / "large")

    def work():
        from examples.pretrained_peaks import measure

        return measure(str(tmp_path / "large"), tmp_path / "measured")

    for by_phase in (yield work):
        assert max(by_phase.values()) < 0.75 * whole_mb, by_phase


@pytest.mark.not_simulated
def test_against_one_process(tmp_path, device, ranks):
    """The scenarios share their ranks, which take seconds to import transformers."""
    scenarios = [whole_models(tmp_path), lora(tmp_path)]
    scenarios += [peaks(tmp_path)] if device == "cpu" and process.AVAILABLE else []
    works = [next(scenario) for scenario in scenarios]
    size = ranks(3, exactly=True)
    by_rank = dp.run(lambda: [work() for work in works], world_size=size, device=device)
    for scenario, results in zip(scenarios, zip(*by_rank, strict=True), strict=True):
        with pytest.raises(StopIteration):
            scenario.send(results)


def test_what_cannot_be_loaded_is_named(tmp_path):
    kind, config = transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA)
    saved(untied := tmp_path / "untied", kind, config)
    config.save_pretrained(foreign := tmp_path / "foreign")
    save_file({"other.weight": torch.ones(3)}, foreign / "model.safetensors")

    def model(**changes):
        return kind(transformers.LlamaConfig(**LLAMA | changes))

    def cut_short(name):
        folder = shutil.copytree(untied, tmp_path / name)
        (folder / name).write_bytes((folder / name).read_bytes()[:-9])
        return folder, model(), name

    for folder, target, cause in [
        cut_short("model.safetensors.index.json"),
        cut_short(max(untied.glob("*.safetensors")).name),
        (tmp_path, model(), "no file named model.safetensors"),
        (foreign, model(), "none of the weights of a LlamaForCausalLM"),
        (untied, model(vocab_size=51), "mismatched"),
        (untied, model(tie_word_embeddings=True), "different values for lm_head.weight and"),
    ]:
        before = copy.deepcopy(target.state_dict())
        with pytest.raises(dp.CheckpointError, match=f"(?s){folder}.*{cause}"):
            dp.load_pretrained(folder, target)
        assert_same(dict(target.state_dict()), before, tolerance=0)
    for target, cause in [
        (torch.nn.Linear(1, 1), "use dp.load"),
        (torch.nn.Sequential(model(), model()), "a call of its own"),
        (model(quantization_config={"quant_method": "fp8"}), "quantized"),
    ]:
        with pytest.raises(dp.Unsupported, match=cause):
            dp.load_pretrained(untied, target)

    target = model(tie_word_embeddings=True)  # the way out that the error gives
    target.lm_head.weight = torch.nn.Parameter(torch.empty_like(target.lm_head.weight))
    with pytest.warns(UserWarning, match="left as they were: 1.weight, 1.bias$"):
        dp.load_pretrained(untied, torch.nn.Sequential(target, torch.nn.Linear(1, 1)))
    stored = {k: v for file in untied.glob("*.safetensors") for k, v in load_file(file).items()}
    assert_same(dict(target.state_dict()), stored, tolerance=0)


def test_an_old_transformers_is_named_and_not_the_file(tmp_path, monkeypatch):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    with pytest.raises(dp.Unsupported, match=r"transformers 5 or newer, and this is 4\.57"):
        dp.load_pretrained(tmp_path, model)
