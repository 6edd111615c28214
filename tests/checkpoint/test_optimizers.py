"""Several optimizers, those that need whole tensors, and models on only some of the ranks."""

import json
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import dpcourse as dp
from dpcourse.checkpoint import files, sources
from dpcourse.parallel.optimizers.attach import owners_of
from tests.checkpoint.checkpointing import Net, Training, assert_same


class Whitening(torch.optim.Optimizer):
    """Its state has a matrix in a list, a Python number, and a tensor like the parameter."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state, grad = self.state[param], param.grad
            (gram,) = state.get("grams", [torch.eye(len(grad)).to(grad)])
            state["grams"], state["count"] = [gram + grad @ grad.T], state.get("count", 0) + 1
            state["last"] = torch.linalg.solve(gram, grad) + state.get("last", 0) / state["count"]
            param.sub_(state["last"], alpha=self.param_groups[0]["lr"])


class Several:
    """Trains on 12 samples a step. No `settings`: not wrapped."""

    def __init__(self, seed=0, *, afterwards=False, transposed=True, **settings):
        torch.manual_seed(seed + 100 * dp.rank())
        self.model = model = Net(transposed=transposed).to(dp.device(), torch.float64)
        self.wrapped = bool(settings)
        if afterwards:
            dp.parallelize(model, **settings)
        first, second = (layer.linear for layer in model.layers)
        self.optimizers = [
            Whitening([model.mixer, first.weight]),
            torch.optim.AdamW([model.gain, model.unused], lr=0.01),
            torch.optim.Adafactor([model.embedding.weight, first.bias, *second.parameters()], 0.05),
        ]
        if settings and not afterwards:
            dp.parallelize(model, self.optimizers, **settings)

    def train(self, steps):
        for step in steps:
            data = torch.randint(7, (2, 12), generator=torch.Generator().manual_seed(step))
            inputs, targets = data.chunk(dp.world_size(), dim=1)[dp.rank()].to(dp.device())
            torch.nn.functional.cross_entropy(self.model(inputs), targets).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.param_groups[0]["lr"] *= 0.9
            self.model.zero_grad()
        return self

    def save(self, path):
        dp.save(path, self.model, self.optimizers)
        return self

    def load(self, path):
        dp.load(path, self.model, self.optimizers)
        return self

    weights = Training.weights


FIRST, LATER = range(3), range(3, 6)


@pytest.mark.slow
def test_they_go_on_together_across_stages_and_world_sizes(tmp_path, device, ranks):
    saving = [{"stage": 0}, {"stage": 1}, {"stage": 3, "shard_size": 2}]
    loading = [{"stage": 0}, {"stage": 2, "transposed": False}, {"stage": 3, "afterwards": True}]
    is_simulated = device == "simulated"
    expected = Several().train(FIRST).save(tmp_path / "alone").train(LATER).weights()

    def first_half():
        for index, layout in enumerate(saving):
            Several(**layout).train(FIRST).save(tmp_path / str(index))
        return [Several(1, **saving[2]).load(tmp_path / "1").train(LATER).weights()]

    def second_half():
        paths = sorted(tmp_path.iterdir())
        moves = zip(paths, cycle(loading[::-1])) if is_simulated else product(paths, loading)
        return [Several(1, **to).load(path).train(LATER).weights() for path, to in moves]

    results = dp.run(first_half, world_size=ranks(4, exactly=True), device=device)[-1]
    results += dp.run(second_half, world_size=ranks(3, exactly=True), device=device)[-1]
    results += [Several(1).load(path).train(LATER).weights() for path in tmp_path.iterdir()]
    assert_same(results, [expected] * (1 + 4 * (1 if is_simulated else 3) + 4))


@pytest.mark.slow
def test_muons_state_is_written_once_and_read_by_its_owner_alone(tmp_path):
    def start(stage):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(6)))
        optimizers = [torch.optim.Muon(model[:3].parameters()), Whitening(model[3:].parameters())]
        return dp.parallelize(model, optimizers, stage)

    def round_trip():
        model, before = start(stage=3)
        model(torch.ones(64)).sum().backward()
        for optimizer in before:
            optimizer.step()
        dp.save(tmp_path, model, before)

        model, after = start(stage=1)
        read, tensor = [], sources._Files.tensor
        sources._Files.tensor = lambda *args: read.append(tensor(*args)) or read[-1]
        dp.load(tmp_path, model, after)
        for old, new in zip(before, after, strict=True):
            assert_same(list(new.state.values()), list(old.state.values()), tolerance=0)
            assert set(new.state) == {p for p, at in owners_of(new).items() if at == dp.rank()}
        return sum(each.nbytes for each in read) // (64 * 64 * 4)

    # In matrices: all 6 weights, then a momentum and Whitening's two. Random state is under one.
    assert dp.run(round_trip, world_size=3, device="cpu") == [6 + 3] * 3
    parts = map(load_file, tmp_path.glob("*/*.safetensors"))
    assert [sum(t.nbytes for t in part.values()) // (64 * 64 * 4) for part in parts] == [2 + 3] * 3


def test_a_list_must_match_and_only_what_needs_it_is_format_2(tmp_path):
    def version(*optimizers, **options):
        dp.save(tmp_path, job.model, *optimizers, **options)
        return json.loads((tmp_path / files.MANIFEST).read_text())["format_version"]

    job = Several().train(FIRST)
    assert [version(), version(job.optimizers[:1]), version(trainable_only=True)] == [1, 1, 2]
    assert version(job.optimizers) == 2
    for given, named in [
        (job.optimizers[::-1], "Adafactor and AdamW and Whitening"),
        (job.optimizers[0], "Whitening"),
    ]:
        with pytest.raises(dp.CheckpointError, match=rf"and Adafactor, not of {named}\. "):
            dp.load(tmp_path, job.model, given)
    with pytest.raises(TypeError, match="not dict"):
        dp.save(tmp_path, job.model, [{"step": 3}])


def test_a_checkpoint_of_format_2_still_opens():
    """From `Several(stage=3).train(FIRST)` on two ranks, trainable only. Never write it again."""
    folder = Path(__file__).parent / "checkpoint_format_2"
    expected = load_file(folder / "three_steps_later.safetensors")
    job = Several(seed=1)
    job.model.layers[0].linear.bias.data.copy_(expected["layers.0.linear.bias"])
    assert_same(job.load(folder).train(LATER).weights(), expected)


@pytest.mark.slow
def test_each_group_has_its_own_files(tmp_path, device, ranks):
    def in_groups():
        pair, single = dist.new_group([0, 2]), dist.new_group([1])
        group, folder = (single, tmp_path / "1") if dp.rank() == 1 else (pair, tmp_path / "0")
        job = Training(stage=3, group=group)
        for _ in range(1 + (group is pair)):  # the other group need not keep step
            dp.save(folder, job.model, job.optimizer, extra=dp.rank())
        dp.export(folder / "model.safetensors", job.model)
        other = Training(seed=1, stage=1, group=group)
        assert dp.load(folder, other.model, other.optimizer) == dp.rank()
        assert_same(other.weights(), job.weights(), tolerance=0)
        if group is pair:
            with pytest.raises(dp.Unsupported, match=r"^(rank 2 failed|extra is a builtin)"):
                dp.save(folder, job.model, extra=print if dp.rank() else None)
        return job.weights()

    weights = dp.run(in_groups, world_size=ranks(3, exactly=True), device=device)
    assert not torch.equal(weights[0]["mixer"], weights[1]["mixer"])
    for index, parts in [(0, 2), (1, 1)]:
        assert_same(load_file(tmp_path / str(index) / "model.safetensors"), weights[index])
        assert len(list(tmp_path.glob(f"{index}/*/rank-*"))) == parts
