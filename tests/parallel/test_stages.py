"""Every stage and setting trains as one process does."""

import pytest
import torch

import dpcourse as dp
from tests.parallel.parity import STAGES, Net, Recipe, Training, adamw, sgd


def accumulating(syncs, steps=3):
    def loop(job):
        for step in range(steps):
            for micro, sync in enumerate(syncs):
                if sync:
                    job.backward(lambda rank: job.loss(step, micro, rank))
                else:
                    with job.no_sync():
                        job.backward(lambda rank: job.loss(step, micro, rank))
            job.step()

    return loop


LOOPS = {
    "plain": Training.train,
    "no_sync": accumulating([False, False, True]),
    "reduce each": accumulating([True, True, True]),
    "both": accumulating([True, False, True, False, True]),
}
BRIEF = accumulating([True, False, True], steps=2)


@pytest.mark.gpu_in_ci
def test_every_stage_matches_one_process(device, ranks):
    recipe = Recipe(loop=LOOPS["both"])
    (recipe.pairwise(0) if device == "simulated" else recipe).check(ranks(3), device)


@pytest.mark.slow
@pytest.mark.not_simulated
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("number", range(len(LOOPS)), ids=list(LOOPS))
def test_each_pair_of_world_size_loop_stage_and_optimizer(size, number, device, ranks):
    stage, optimizer = (size + number) % 4, (sgd, adamw)[(size // 2 + number) % 2]
    recipe = Recipe(loop=[*LOOPS.values()][number], stages=(stage,), optimizers=(optimizer,))
    recipe.check(ranks(size, exactly=True), device)


@pytest.mark.parametrize(
    "options",
    [
        {"collectives": "ring"},
        {"collectives": "native"},
        {"prefetch": 0},
        {"prefetch": 2},
        {"reshard_after_forward": False},
        {"units": None, "bucket_mb": 25},
        {"units": [], "bucket_mb": 0},
        {"units": [torch.nn.Linear, torch.nn.LayerNorm]},
    ],
    ids=str,
)
@pytest.mark.slow
def test_settings_do_not_change_the_result(options, device, ranks):
    size = ranks(2 if device == "simulated" else 3)
    stages = (3,) if {"prefetch", "reshard_after_forward"} & options.keys() else STAGES
    Recipe(loop=BRIEF, optimizers=(sgd,), stages=stages, options=options).check(size, device)


@pytest.mark.parametrize(
    ("size", "shard_size", "collectives"),
    [
        (4, 2, "native"),
        pytest.param(6, 3, "ring", marks=pytest.mark.not_simulated),
        pytest.param(3, 1, "ring", marks=pytest.mark.not_simulated),
    ],
)
@pytest.mark.slow
def test_hybrid_sharding(size, shard_size, collectives, device, ranks):
    def loop(job):
        job.backward(lambda rank: job.loss(rank))
        job.seen.append(job.clip(0.1))
        BRIEF(job)

    options = {"shard_size": shard_size, "collectives": collectives}
    Recipe(loop=loop, optimizers=(sgd,), options=options).check(ranks(size, exactly=True), device)


@pytest.mark.slow
def test_headers_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("DPCOURSE_CHECKS", "0")
    Recipe(loop=BRIEF, optimizers=(sgd,)).check()


@pytest.mark.parametrize("name", ["Adafactor", "LBFGS", "Muon"])
@pytest.mark.slow
def test_ddp_works_with_optimizers_that_need_whole_tensors(name):
    def make(params):
        if name == "LBFGS":
            return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")
        return getattr(torch.optim, name)([p for p in params if p.dim() == 2])

    def train(job):
        def closure():
            job.model.zero_grad()
            losses = [job.loss(rank) for rank in job.ranks]
            loss = sum(losses) / len(losses)
            loss.backward()
            return loss

        for _ in range(2):
            job.optimizer.step(closure)
        return job.model.state_dict()

    def on_a_rank():
        model, _ = Recipe(Net).start(sgd, seed=dp.rank())
        model = dp.DDP(model, bucket_mb=0.001)
        return train(Training(model, make(model.parameters()), 3, stage=0))

    expected = train(Training(*Recipe(Net).start(make, seed=0), 3))
    for state in dp.run(on_a_rank, world_size=3, device="cpu"):
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-9)
