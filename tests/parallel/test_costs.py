"""Bytes, memory and overlap: what each stage is for."""

import gc
import json
import subprocess
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpcourse as dp
from dpcourse.comm.communicator import Communicator
from dpcourse.course.bench import footprint, process, steps
from dpcourse.course.bench.calls import python_calls
from dpcourse.course.bench.contenders import Workload
from dpcourse.course.bench.namespace import on_own_loopback
from dpcourse.course.bench.suite import HOST_BOUND
from tests.launch.processes import isolation
from tests.parallel.parity import STAGES

WIDTH, DEPTH = 96, 16


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Trainer:
    def __init__(self, stage, change=None, width=WIDTH, **options):
        model = nn.Sequential(*(Layer(width) for _ in range(DEPTH)))
        if change:
            change(model)
        model.to(dp.device())
        self.psi = sum(param.numel() for param in model.parameters())
        self.x = torch.randn(1, width, device=dp.device())
        optimizer = torch.optim.AdamW(model.parameters())
        bucket_mb = 1.01 * 4 * self.psi / DEPTH / 2**20  # a layer's
        self.model, self.optimizer = dp.parallelize(
            model, optimizer, stage=stage, units=[Layer], bucket_mb=bucket_mb, **options
        )

    def backward(self):
        self.model(self.x).float().square().mean().backward()

    def step(self, micro_batches=1, hold=False):
        self.optimizer.zero_grad()
        for micro in range(1, micro_batches + 1):
            with self.model.no_sync() if hold and micro < micro_batches else nullcontext():
                self.backward()
        self.optimizer.step()

    def laps(self, sent):
        """In units of Ψ(d-1)/d FP32 elements."""
        return sent / (4 * self.psi * (dp.world_size() - 1) / dp.world_size())


KEPT = 2 / DEPTH  # the last unit stays gathered, and the one that backward prefetches first
LAPS = [
    (0, {}, 2),
    (1, {}, 2),
    (2, {}, 2),
    (3, {}, 3 - KEPT),
    (3, {"reshard_after_forward": False}, 2),
]


@pytest.mark.not_simulated
@pytest.mark.slow
def test_bytes_of_a_step(device, ranks):
    def checkpointed(model):
        model.forward = lambda x: [x := checkpoint(m, x, use_reentrant=False) for m in model][-1]

    cases = [(stage, options, (), laps) for stage, options, laps in LAPS]
    cases += [
        (0, {}, (3, True), 2),
        (1, {}, (3, True), 2),
        (2, {}, (3, False), 3 + 1),
        (2, {}, (3, True), 2),
        (3, {}, (3, False), 3 * (3 - KEPT)),
        (3, {}, (3, True), 3 * (2 - KEPT) + 1),
        (3, {"prefetch": 0}, (), 3 - 1 / DEPTH),
        (3, {"prefetch": 2}, (), 3 - 3 / DEPTH),
        (3, {"change": checkpointed}, (), 3 - KEPT),
        (3, {"change": lambda model: model[:4].requires_grad_(False)}, (), 2.5 - KEPT),
        (2, {"compute_dtype": torch.bfloat16}, (), 1.5),
        (2, {"compute_dtype": torch.bfloat16, "grad_dtype": torch.bfloat16}, (), 1),
    ]

    def work():
        for stage, options, window, laps in cases:
            trainer = Trainer(stage, collectives="ring", **options)
            with dp.measure.traffic() as traffic:
                trainer.step(*window)
            assert trainer.laps(traffic.sent) == pytest.approx(laps), (stage, options, window)

    dp.run(work, world_size=ranks(4, exactly=True), device=device)


def kernel_counts():
    def sent_on_loopback():
        dp.communicator().barrier()
        line = next(
            line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line
        )
        dp.communicator().barrier()
        return int(line.partition(":")[2].split()[8])

    counts = []
    for stage, options, _ in LAPS:
        trainer = Trainer(stage, width=384, **options)
        trainer.step()
        before = sent_on_loopback()
        with dp.measure.traffic() as traffic:
            trainer.step()
        kernel = (sent_on_loopback() - before) / dp.world_size()
        counts.append([trainer.laps(kernel), trainer.laps(traffic.sent)])
    return counts


@pytest.mark.slow
def test_the_kernel_counts_the_same_bytes():
    if not isolation():
        pytest.skip("needs a network namespace of its own")
    script = (
        "import json, dpcourse as dp; from tests.parallel.test_costs import kernel_counts; "
        "print(json.dumps(dp.run(kernel_counts, world_size=4, device='cpu')[0]))"
    )
    output = subprocess.check_output(
        on_own_loopback([sys.executable, "-c", script]), cwd=Path(__file__).parents[2]
    )
    for (kernel, counted), (_, _, laps) in zip(json.loads(output), LAPS, strict=True):
        assert counted == pytest.approx(laps)
        assert laps <= kernel <= 1.03 * laps


def test_hybrid_gathers_stay_inside_the_shard_group(device, ranks):
    def work():
        trainer = Trainer(3, shard_size=2, collectives="ring")
        with dp.measure.traffic() as traffic:
            trainer.step()
        outside = [t for t in traffic.transfers if any(p // 2 != dp.rank() // 2 for p in t.sent)]
        assert {transfer.operation for transfer in outside} == {"all_reduce"}
        assert traffic.sent_to[dp.rank() ^ 2] == 4 * trainer.psi // 2

    dp.run(work, world_size=ranks(4, exactly=True), device=device)


@pytest.mark.parametrize(
    ("dtypes", "weight", "gradient"),
    [
        ({}, 4, 4),
        pytest.param(
            {"compute_dtype": torch.bfloat16, "grad_dtype": torch.bfloat16},
            2,
            2,
            marks=pytest.mark.not_simulated,
        ),
    ],
    ids=["fp32", "bf16"],
)
@pytest.mark.slow
def test_model_state_and_peak_follow_the_formula(dtypes, weight, gradient, device, ranks):
    def with_unused(model):
        model[-2].spare = nn.Parameter(torch.zeros(8))

    def work():
        Trainer(0, **dtypes).step()  # so that a GPU's libraries have their workspaces
        for stage in STAGES:
            baseline = dp.measure.live_bytes()
            trainer = Trainer(stage, with_unused, **dtypes)
            trainer.step()
            with dp.measure.memory() as memory:
                trainer.step()
            sharded = (0, 16 - weight - gradient, 16 - weight, 16)[stage]
            formula = (16 - sharded + sharded / dp.world_size()) * trainer.psi
            assert memory.end - baseline == pytest.approx(formula, rel=0.01), stage
            if dp.device().type == "cpu":  # on CUDA, AdamW's own temporaries are larger
                units = (memory.peak - memory.end) / (4 * trainer.psi / DEPTH)
                assert units < (2.5, 2.5, 3.1, 4.1)[stage], stage
            del trainer

    dp.run(work, world_size=ranks(3), device=device)


@pytest.mark.slow
def test_frozen_weights_take_no_gradient_or_optimizer_memory(device, ranks):
    def work():
        Trainer(0).step()
        for stage in STAGES:
            baseline = dp.measure.live_bytes()
            trainer = Trainer(stage, lambda model: model[1:].requires_grad_(False))
            trainer.step()
            weights = 4 * trainer.psi / (dp.world_size() if stage == 3 else 1)
            assert dp.measure.live_bytes() - baseline <= 1.01 * (weights + 12 * trainer.psi / DEPTH)
            del trainer

    dp.run(work, world_size=ranks(3), device=device)


@pytest.mark.parametrize("order", ["usual", "reversed"])
@pytest.mark.slow
def test_reductions_start_during_backward_despite_an_unused_parameter(order):
    def change(model):
        model[-1].spare = nn.Parameter(torch.zeros(8))
        if order == "reversed":
            model.forward = lambda x: [x := layer(x) for layer in reversed(model)][-1]

    def work():
        submit, jobs = Communicator.submit, []
        Communicator.submit = lambda *args: jobs.append(args[1].__name__) or submit(*args)
        for stage in STAGES:
            trainer, early = Trainer(stage, change), []
            trainer.step()
            earliest = trainer.model[0 if order == "usual" else -1]
            earliest.up.bias.register_hook(lambda _: early.extend(jobs))
            jobs.clear()
            trainer.step()
            assert sum("reduce" in name for name in early) == DEPTH - 1, stage

    dp.run(work, world_size=2, device="cpu")


@pytest.mark.parametrize("prefetch", [0, 1, 2])
@pytest.mark.slow
def test_stage_3_gathers_ahead_in_both_passes(prefetch):
    def work():
        trainer, seen = Trainer(3, prefetch=prefetch), []
        units = trainer.model._dpcourse.engine.units[1:]

        def look(*_):
            present = (unit.gathers is not None for unit in units)
            seen.append([index for index, here in enumerate(present) if here])

        trainer.model[7].down.register_forward_hook(look)
        trainer.model[7].up.bias.register_hook(look)
        trainer.step()
        look()
        return seen

    forward, backward, after = dp.run(work, world_size=2, device="cpu")[0]
    assert forward == list(range(7, 8 + prefetch))
    assert backward == list(range(7 - prefetch, 8))
    assert after == []


@pytest.mark.slow
def test_python_runs_for_each_bucket_and_hardly_for_each_parameter():
    def work():
        # At stage 3, stock clipping's four reads of each `.grad` pass through our subclass.
        workloads = [replace(HOST_BOUND, clips=stage < 3) for stage in STAGES]
        return [steps.calls_in_a_step(workloads[stage], stage).total() for stage in STAGES]

    for calls in dp.run(work, world_size=2, device="cpu"):
        assert all(map(int.__lt__, calls, (1000, 1200, 6000, 13000))), calls


def test_stock_clipping_takes_one_collective():
    def work():
        trainer = Trainer(2)
        trainer.backward()
        with dp.measure.traffic() as traffic:
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        return traffic.hops

    assert dp.run(work, world_size=3, device="cpu") == [2] * 3


def test_a_model_that_was_not_wrapped_runs_none_of_our_code_but_to_start_backward():
    def work():
        Trainer(3).step()
        model = Layer()
        optimizer = torch.optim.AdamW(model.parameters())
        loss = []
        phases = [lambda: loss.append(model(torch.ones(WIDTH)).sum()), lambda: loss[0].backward()]
        return [python_calls(phase).total() for phase in (*phases, optimizer.step)]

    forward, backward, step = dp.run(work, world_size=1, device="cpu")[0]
    assert forward == step == 0 and 0 < backward <= 3


def test_a_gradients_buffer_is_used_again_unless_the_user_has_kept_a_part_of_it():
    def repointed(weight):
        old, weight.grad.data = weight.grad.data, weight.grad.clone()
        return old

    def in_a_graph(weight):
        product = torch.ones_like(weight, requires_grad=True) * weight.grad
        return lambda: product.grad_fn._saved_other

    def work():
        trainer = Trainer(0)
        weight, places = trainer.model[0].up.weight, []
        for _ in range(2):
            trainer.step()
            places.append(weakref.ref(weight.grad))
        assert places[0]() is places[1]() is not None
        for keep in (lambda w: w.grad, lambda w: w.grad[0], repointed, in_a_graph):
            values, kept = weight.grad.clone(), keep(weight)
            trainer.step()
            now = kept() if callable(kept) else kept
            assert torch.equal(torch.atleast_2d(now)[0], values[0])
            assert not torch.equal(weight.grad[0], values[0])
            del kept, now

    dp.run(work, world_size=2, device="cpu")


@pytest.mark.slow
def test_a_dropped_model_is_freed():
    def work():
        for stage in STAGES:
            trainer = Trainer(stage)
            trainer.step()
            param = weakref.ref(trainer.model[0].up.weight)
            del trainer
            gc.collect()
            assert param() is None, stage

    dp.run(work, world_size=2, device="cpu")


needs_linux = pytest.mark.skipif(not process.AVAILABLE, reason="reads Linux's /proc")


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize(("stage", "width"), [(1, 320), (3, 512)])  # every kind of buffer
def test_resident_memory_is_within_the_formula(stage, width):
    workload = Workload(blocks=32, width=width, tokens=4, unused_parameter=True)
    peaks = dp.run(
        footprint.peak_bytes, workload, "dpcourse", stage, True, world_size=4, device="cpu"
    )
    assert max(peaks) / workload.parameters <= footprint.formula(stage, 4) + 0.6


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("stage", STAGES)
def test_memory_stays_flat_over_200_steps(stage):
    def work():
        process.return_freed_memory_at_once()
        step, sizes = Workload(blocks=2, width=64, tokens=4).step("dpcourse", stage), []
        for number in range(1, 221):
            step()
            if number in (20, 220):
                sizes.append((dp.measure.live_bytes(), process.resident_bytes()))
        return sizes

    for (tensors, resident), (later_tensors, later) in dp.run(work, world_size=2, device="cpu"):
        assert later_tensors == tensors
        assert later - resident < 2**20
