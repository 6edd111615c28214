"""Training goes on from a checkpoint as one process would that never stopped."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import dpcourse as dp
from tests.checkpoint.checkpointing import Net, Training, assert_same

LAYOUTS = [{"stage": stage} for stage in ("DDP", 0, 1, 2, 3)]
FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"


@pytest.mark.slow
@pytest.mark.not_simulated
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_from_any_stage_on_four_ranks_to_any_on_three(tmp_path, optimizer, device, ranks):
    layouts = [*LAYOUTS, {"stage": 3, "shard_size": 2, "bucket_mb": 0}]

    def first_half():
        for index, layout in enumerate(layouts):
            Training(optimizer, **layout).train(3).save(tmp_path / str(index))

    def second_half():
        return {
            f"{saved} to {layout}": (
                Training(optimizer, seed=1, **layout).load(tmp_path / str(index)).train(3).weights()
            )
            for index, saved in enumerate(layouts)
            for layout in LAYOUTS[index % 2 :: 2]
        }

    dp.run(first_half, world_size=ranks(4, exactly=True), device=device)
    expected = Training(optimizer).train(6).weights()
    for results in dp.run(second_half, world_size=ranks(3, exactly=True), device=device):
        for case, weights in results.items():
            assert_same(weights, expected, case)
    assert_same(Training(optimizer, seed=1).load(tmp_path / "5").train(3).weights(), expected)


@pytest.mark.parametrize("optimizer", ["NAdam", "Adagrad", "Adafactor"])
def test_from_one_process_to_ranks_with_weights_laid_out_otherwise(tmp_path, optimizer):
    expected = Training(optimizer).train(3).save(tmp_path).train(3).weights()
    layout = {"stage": 0} if optimizer == "Adafactor" else {"stage": 3, "shard_size": 2}

    def resume():
        job = Training(optimizer, seed=1, net={"transposed": False}, **layout).train(1)
        return job.load(tmp_path).train(3).weights()

    assert_same(dp.run(resume, world_size=4, device="cpu")[3], expected)


@pytest.mark.slow
@pytest.mark.gpu_in_ci
def test_dropout_and_masters_go_on_bit_for_bit(tmp_path, device, ranks):
    mixed = {"dtype": torch.float32, "compute_dtype": torch.bfloat16}
    layouts = LAYOUTS + [{"stage": stage, **mixed} for stage in (0, 1, 3)]

    def both_ways():
        for layout in layouts:
            job = Training(net={"dropout": 0.5}, **layout).train(2).save(tmp_path).train(2)
            expected, draws = job.weights(), (random.random(), np.random.rand())
            job = Training(seed=1, net={"dropout": 0.5}, **layout).load(tmp_path).train(2)
            assert_same(job.weights(), expected, layout, tolerance=0)
            assert (random.random(), np.random.rand()) == draws

    dp.run(both_ways, world_size=ranks(3, exactly=True), device=device)


def test_a_new_rank_takes_over_only_the_generators_that_all_ranks_shared(tmp_path):
    def draws(action):
        job = Training(stage=1)
        random.seed(7 if action is Training.save else dp.rank())
        action(job, tmp_path)
        return random.random(), torch.rand(()).item()

    before = dp.run(draws, Training.save, world_size=2, device="cpu")
    after = dp.run(draws, Training.load, world_size=3, device="cpu")
    assert after[:2] == before
    assert len({shared for shared, _ in after}) == 1 and len({own for _, own in after}) == 3


def test_precision_can_change(tmp_path):
    def convert():
        saved = Training(dtype=torch.float32, stage=2, compute_dtype=torch.bfloat16)
        saved.train(2).save(tmp_path)
        job = Training(seed=1, stage=3).load(tmp_path)
        assert_same(job.weights(), {k: v.double() for k, v in saved.weights().items()}, "", 0)
        return {value.dtype for value in job.train(1).optimizer.state[job.model.mixer].values()}

    assert dp.run(convert, device="cpu")[0] == {torch.float64, torch.float32}  # moments, and step


def test_each_element_is_written_once_and_ranks_share_the_work(tmp_path):
    def save():
        for stage in (0, 3):
            model = nn.Linear(300, 200)
            optimizer = torch.optim.Adam(model.parameters())
            dp.parallelize(model, optimizer, stage=stage, shard_size=2)
            model(torch.ones(300)).sum().backward()
            optimizer.step()
            dp.save(tmp_path / str(stage), model, optimizer)

    dp.run(save, world_size=4, device="cpu")
    for folder in tmp_path.iterdir():
        parts = map(load_file, folder.glob("*/*.safetensors"))
        counts = [sum(len(t) for key, t in p.items() if "value/" not in key) for p in parts]
        assert counts == [3 * 301 * 200 // 4] * 4


class Counting(nn.BatchNorm1d):
    calls = ()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_buffers_extra_state_and_extras_are_each_ranks_own(tmp_path):
    def round_trip():
        model, other = dp.DDP(Counting(2)), dp.DDP(Counting(2))
        model(torch.randn(4, 2) + dp.rank())
        model.calls = (dp.rank(),)
        dp.save(tmp_path, model, extra=f"of rank {dp.rank()}" if dp.rank() < 2 else None)
        extra = dp.load(tmp_path, other)
        assert torch.equal(other.running_mean, model.running_mean)
        assert other.num_batches_tracked == 1
        return other.calls, extra

    expected = [((0,), "of rank 0"), ((1,), "of rank 1"), ((2,), "of rank 0")]
    assert dp.run(round_trip, world_size=3, device="cpu") == expected


def test_loading_weights_alone_leaves_random_state_alone(tmp_path):
    expected = Training().train(2).save(tmp_path).weights()
    job = Training(seed=1)
    before = torch.get_rng_state()
    assert dp.load(tmp_path, job.model)["step"] == 2
    assert_same(job.weights(), expected)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_an_export_loads_strictly_in_the_plain_model(tmp_path, device, ranks):
    def export():
        for layout in LAYOUTS:
            dp.export(
                tmp_path / f"{layout['stage']}.safetensors", Training(**layout).train(2).model
            )

    dp.run(export, world_size=ranks(3, exactly=True), device=device)
    dp.export(tmp_path / "plain.safetensors", (alone := Training().train(2)).model)
    files = list(tmp_path.iterdir())
    assert len(files) == 6
    for file in files:
        (plain := Net().double()).load_state_dict(load_file(file), strict=True)
        assert_same(dict(plain.state_dict()), alone.weights(), file.name)


@pytest.mark.slow
def test_plain_weights_load_into_a_model_built_on_the_meta_device(tmp_path):
    expected = {name: value.contiguous() for name, value in Training().weights().items()}
    stored = {name: value for name, value in expected.items() if name != "embedding.weight"}
    save_file(stored, tmp_path / "model.safetensors")  # one name of a tie, as transformers saves
    homes = {name: f"{index % 2}.safetensors" for index, name in enumerate(stored)}
    for file in set(homes.values()):
        save_file({name: stored[name] for name in stored if homes[name] == file}, tmp_path / file)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": homes}))

    def load(name, stage):
        with torch.device("meta"):
            model = Net().double()
        dp.parallelize(model, torch.optim.AdamW(model.parameters()), stage=stage)
        assert dp.load(tmp_path / name, model) is None
        assert model(torch.arange(3)).isfinite().all()
        return dp.full_state_dict(model)

    for case in [("model.safetensors", 3), ("index.json", 1)]:
        assert_same(dp.run(load, *case, world_size=3, device="cpu")[2], expected, case)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")
def test_no_rank_holds_much_more_than_its_share_from_load_to_export(tmp_path):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024)) for _ in range(32)))

    def resident(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    def growth():
        with torch.device("meta"):
            model = build()
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        dp.parallelize(model, optimizer, stage=3)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        dp.load(tmp_path / "model.safetensors", model)
        dp.save(tmp_path / "checkpoint", model, optimizer)
        dp.load(tmp_path / "checkpoint", model, optimizer)
        dp.export(tmp_path / "again.safetensors", model)
        return resident("VmHWM") - before

    dp.export(file := tmp_path / "model.safetensors", build())
    assert max(dp.run(growth, world_size=4, device="cpu")) < file.stat().st_size / 4


def test_a_checkpoint_of_format_1_still_opens():
    """It holds `Training(stage=3).train(3)` from two ranks. Never write it again."""
    job = Training(seed=1).load(FORMAT_1)
    assert job.step == 3
    assert_same(job.train(3).weights(), load_file(FORMAT_1 / "three_steps_later.safetensors"))


@pytest.mark.slow
def test_transformers_loads_an_export_and_we_load_its_files(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model, other = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    dp.export(tmp_path / "ours" / "model.safetensors", model)
    config.save_pretrained(tmp_path / "ours")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours")
    assert_same(loaded.state_dict(), model.state_dict(), tolerance=0)

    model.save_pretrained(tmp_path / "theirs", max_shard_size="2KB")
    dp.load(tmp_path / "theirs" / "model.safetensors.index.json", other)
    assert_same(other.state_dict(), model.state_dict(), tolerance=0)
