"""`overlap_step`: reductions run on into the update, and gathers into the next forward."""

import threading
from dataclasses import replace

import pytest
import torch

import dpcourse as dp
from dpcourse.comm.world import runtime
from dpcourse.parallel.checks.replicas import FIRST_STEPS
from tests.comm.cases import refusal
from tests.marks import slow_but_for
from tests.parallel import test_loops
from tests.parallel.parity import Net, Recipe, batch, sgd, wrapped
from tests.parallel.test_whole_tensors import Lars, Odd


def reads_and_writes(job):
    for step in range(3):
        job.backward(lambda rank: job.loss(step, rank))
        job.seen.append(job.model.first.weight.grad.sum())
        job.backward(lambda rank: job.loss(step, rank, 1))
        if step == 1:
            job.clip(0.1)
        job.step()
        with torch.no_grad():
            job.seen.append(job.model.last.weight.sum())
            job.model.blocks[1].up.bias.mul_(0.5)


RECIPES = {
    "reads_and_writes": Recipe(Odd, reads_and_writes, optimizers=(sgd, Lars)),
    **{name: test_loops.RECIPES[name] for name in ("closures_and_step_hooks", "compiled")},
}


@pytest.mark.parametrize("name", slow_but_for([], RECIPES))
def test_it_trains_as_in_one_process(name, device, ranks):
    recipe = replace(RECIPES[name], stages=(1, 2, 3), options={"overlap_step": True})
    if name != "reads_and_writes":
        recipe = replace(recipe, stages=(2,), optimizers=(sgd,))
    recipe.pairwise(0).check(ranks(2 if device == "simulated" else 3), device)


def held_up(collectives, name, label):
    """Keep that collective from starting until the event is set. Returns it, and if it was."""
    release, seen, run = threading.Event(), [], getattr(collectives, name)

    def held(*args):
        if any(isinstance(arg, str) and arg.startswith(label) for arg in args):
            seen.append(release.wait(20))
        run(*args)

    setattr(collectives, name, held)
    return release, seen


@pytest.mark.slow
def test_the_update_and_forward_each_start_before_the_last_bucket_has_come():
    def work():
        job = wrapped(2, lambda: Net(width=80), bucket_mb=0.03, overlap_step=True)
        job.loss = lambda *key: job.model(batch(*key, width=80)).sum()
        job.train(range(FIRST_STEPS))  # in which the ranks compare all their weights
        runtime().finish()
        engine = vars(job.model)["_dpcourse"].engine
        last_reduced = engine.order[-1].label
        reduction, reduced_late = held_up(engine.mesh.shards, "reduce_scatter", last_reduced)
        gather, gathered_late = held_up(engine.mesh.shards, "all_gather", engine.order[0].label)
        init_group = job.optimizer._init_group
        job.optimizer._init_group = lambda *args: reduction.set() or init_group(*args)
        job.train([1])
        job.model.blocks[1].register_forward_hook(lambda *_: gather.set())
        job.loss(0)
        return reduced_late, gathered_late

    assert dp.run(work, world_size=3, device="cpu") == [([True], [True])] * 3


@pytest.mark.slow
def test_ranks_that_step_differently_are_still_named():
    def work():
        job = wrapped(1, overlap_step=True)
        job.optimizer.param_groups[0]["lr"] *= 1 + dp.rank()
        return refusal(job.train)

    assert all("different settings" in error for error in dp.run(work, device="cpu"))
