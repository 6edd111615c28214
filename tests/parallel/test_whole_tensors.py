"""Optimizers that need whole tensors, several optimizers, and those built after wrapping."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import dpcourse as dp
from dpcourse.parallel.optimizers.attach import owners_of
from dpcourse.parallel.optimizers.owners import share_out
from tests.comm.cases import refusal
from tests.parallel.parity import STAGES, Block, Net, Recipe, Training, adamw, batch, sgd, wrapped


class Lars(torch.optim.SGD):
    """Reads numbers, keeps state that is not shaped like the parameter, and counts its calls."""

    def __init__(self, params):
        super().__init__(params, lr=0.05)

    @torch.no_grad()
    def step(self, closure=None):
        self.state["calls"] = calls = self.state.get("calls", 0) + 1
        for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            rows = self.state[param].setdefault("rows", param.new_zeros(len(param)))
            rows.add_(param.grad.reshape(len(param), -1).square().sum(1))
            trust = (1 + param.norm().item()) / (1 + rows.max().sqrt().item())
            param.data = param - param.grad * (self.param_groups[0]["lr"] * trust / calls)


class TakesNormsLate(Lars):
    needs_whole_tensors = True

    def step(self, closure=None):
        self.state["all"] = self.state.get("all", 0) + 1
        super().step() if self.state["all"] > 3 else torch.optim.SGD.step(self)


class ByName(torch.optim.Optimizer):
    """Goes by `param_names`, decays what has no gradient, and passes over what it has read."""

    def __init__(self, named):
        super().__init__([(name, p) for name, p in named if p.requires_grad], {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True):
            if param.grad is None:
                param.mul_(0.9)
            elif param.grad.norm().item() > 0 and "up.bias" not in name:
                param.sub_(param.grad / param.grad.norm(), alpha=group["lr"] / len(name))


class Odd(Net):
    def __init__(self):
        super().__init__()
        self.last.weight = nn.Parameter(self.last.weight.detach().T.contiguous().T)
        self.first.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(4, 3))


class Several:
    """Stands in for one optimizer, and gives each of its own a scheduler."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        self.schedulers = [
            torch.optim.lr_scheduler.ExponentialLR(each, 0.5 + index / 4)
            for index, each in enumerate(optimizers)
        ]

    def step(self):
        for each in (*self.optimizers, *self.schedulers):
            each.step()

    def zero_grad(self):
        for each in self.optimizers:
            each.zero_grad()


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    return [torch.optim.Muon(matrices, 0.02), adamw(p for p in model.parameters() if p.ndim != 2)]


def model_of(build, seed=0):
    return Recipe(build).start(sgd, seed)[0]


def resume_from_own_state_dict(job):
    job.train(range(2))
    saved = copy.deepcopy(job.optimizer.state_dict())
    job.train([2])
    job.optimizer.load_state_dict(saved)
    job.train([3, 4])


@pytest.mark.slow
def test_whole_tensor_optimizers_train_as_in_one_process(device, ranks):
    optimizers = (partial(torch.optim.Adafactor, lr=0.05), Lars, TakesNormsLate)
    recipe = Recipe(Odd, resume_from_own_state_dict, optimizers=optimizers, stages=(1, 2, 3))
    recipe.check_in_turn(0, device, ranks)


@pytest.mark.slow
def test_names_unused_parameters_and_each_ranks_own_order():
    def rotated(model):
        named = list(model.named_parameters())
        return named[dp.rank() :] + named[: dp.rank()]

    Recipe(Odd, groups=rotated, optimizers=(ByName,), stages=(1, 3)).check(3)


@pytest.mark.slow
def test_one_owners_state_is_refused_before_wrapping():
    def work():
        job = wrapped(2, Net, torch.optim.Adafactor)
        job.train([0])
        model, optimizer = Recipe().start(torch.optim.Adafactor, seed=0)
        optimizer.load_state_dict(job.optimizer.state_dict())
        early = refusal(dp.parallelize, model, optimizer, 2)
        return early, refusal(Training(dp.DDP(model), optimizer, 3, 0).train)

    for errors in dp.run(work, world_size=3, device="cpu"):
        assert all("one rank's shard" in error for error in errors)


@pytest.mark.slow
def test_they_work_under_hybrid_sharding_and_with_more_ranks_than_parameters():
    Recipe(optimizers=(Lars,), stages=(2, 3), options={"shard_size": 2}).check(4)
    Recipe(lambda: nn.Linear(6, 1), optimizers=(Lars, torch.optim.Adafactor)).check(3)


@pytest.mark.parametrize(
    "afterwards", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.not_simulated])]
)
def test_muon_beside_adamw_each_with_its_scheduler(afterwards, device, ranks):
    def train(stage, size):
        model = model_of(Odd, dp.rank())
        if stage is not None and afterwards:
            assert dp.parallelize(model, stage=stage) is model
        optimizers = muon_and_adamw(model)
        if stage is not None and not afterwards:
            assert dp.parallelize(model, optimizers, stage) == (model, optimizers)
        Training(model, Several(optimizers), size, stage).train()
        return dict(model.state_dict()) if stage is None else dp.full_state_dict(model)

    size = ranks(3)
    results = dp.run(lambda: [train(s, size) for s in STAGES], world_size=size, device=device)
    # On a GPU, Muon's 16-bit products round otherwise than the CPU's.
    atol = 1e-2 if device == "cuda" else 1e-9
    torch.testing.assert_close(results, [[train(None, size)] * 4] * size, rtol=0, atol=atol)


@pytest.mark.slow
def test_an_optimizer_built_afterwards_may_make_state_load_state_and_grow():
    def train(stage):
        models = [model_of(Net, seed) for seed in (0, 1)]
        if stage is not None:
            models = [dp.parallelize(model, stage=stage) for model in models]
        both = nn.Sequential(*models)
        for step, make in enumerate([torch.optim.Adagrad, torch.optim.Adafactor]):
            job = Training(both, make(models[0].parameters()), 3, stage)
            job.train([step])
            saved, job.optimizer = job.optimizer.state_dict(), make(models[0].parameters())
            job.optimizer.load_state_dict(saved)
            if make is torch.optim.Adafactor:
                job.optimizer.add_param_group({"params": list(models[1].parameters())})
            job.train([5, 6])
        return [dict(m.state_dict()) if stage is None else dp.full_state_dict(m) for m in models]

    results = dp.run(lambda: [*map(train, STAGES)], world_size=3, device="cpu")
    torch.testing.assert_close(results, [[train(None)] * 4] * 3, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_state_is_divided_and_an_element_travels_three_times():
    def work(stage):
        model = nn.Sequential(*(Block(24) for _ in range(6)))
        model, (muon, adam) = dp.parallelize(model, muon_and_adamw(model), stage)
        model(batch(0, width=24).float()).sum().backward()
        with dp.measure.traffic() as sent:
            muon.step()
            adam.step()
        assert {p for p, rank in owners_of(muon).items() if rank == dp.rank()} == set(muon.state)
        return sum(s["momentum_buffer"].nbytes for s in muon.state.values()), sent.sent

    matrices, everything = 4 * 12 * 24 * 49, 4 * sum(p.numel() for p in Block(24).parameters()) * 6
    for stage in (1, 3):
        state, sent = zip(*dp.run(work, stage, world_size=3, device="cpu"), strict=True)
        assert state == (matrices // 3,) * 3
        gathered = 2 * everything if stage == 1 else 0  # once, though two optimizers stepped
        assert 0 < sum(sent) - gathered <= 3 * matrices


def test_owners_are_balanced_by_cost():
    loads = [0, 0, 0]
    assert share_out([1, 9, 4, 5, 4, 4], loads) == [2, 0, 2, 1, 2, 1]
    assert loads == [9, 9, 9]


@pytest.mark.slow
def test_mixing_parameters_late_is_caught_before_a_weight_changes():
    class MixesLate(Lars):
        def step(self, closure=None):
            if self.state.get("calls", 0) == 4:
                torch.stack([p.grad.norm() for p in self.param_groups[0]["params"]])
            super().step()

    def work():
        job = wrapped(2, Net, MixesLate)
        job.train(range(4))
        before, error = dp.full_state_dict(job.model), refusal(job.train)
        torch.testing.assert_close(dp.full_state_dict(job.model), before, rtol=0, atol=0)
        return error

    assert all("two with `stack`" in error for error in dp.run(work, world_size=3, device="cpu"))
