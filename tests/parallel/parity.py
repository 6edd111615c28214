"""Run one training recipe on real ranks and in one ordinary process, and compare the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import nn

import dpcourse as dp

WIDTH = 6
STAGES = (0, 1, 2, 3)


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, block=Block, depth=3, width=WIDTH):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.last = nn.Linear(width, width)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, eps=1e-4)


def batch(*key, rows=4, width=WIDTH):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(rows, width, generator=generator, dtype=torch.float64).to(dp.device())


class Training:
    """What a recipe trains with. In one process it plays every rank in turn."""

    def __init__(self, model, optimizer, size, stage=None):
        self.model, self.optimizer, self.size, self.stage = model, optimizer, size, stage
        self.alone = stage is None
        self.ranks = range(size) if self.alone else [dp.rank()]
        self.seen = []  # values that must match too

    def loss(self, *key):
        return self.model(batch(*key)).square().mean()

    def backward(self, loss_of_rank):
        for rank in self.ranks:
            (loss_of_rank(rank) / len(self.ranks)).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=range(3)):
        for step in steps:
            self.backward(lambda rank: self.loss(step, rank))
            self.step()

    def no_sync(self):
        return nullcontext() if self.alone else self.model.no_sync()

    def gathered(self):
        return nullcontext() if self.alone else dp.gathered(self.model)

    def clip(self, *args):
        if self.alone:
            return nn.utils.clip_grad_norm_(self.model.parameters(), *args)
        return dp.clip_grad_norm_(self.model, *args)


@dataclass
class Recipe:
    build: Callable = Net
    loop: Callable = Training.train
    groups: Callable = nn.Module.parameters
    optimizers: tuple = (sgd, adamw)
    stages: tuple = STAGES
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-9
    left_out: frozenset = frozenset()  # pairs of a stage and an optimizer's index

    def start(self, make_optimizer, seed):
        torch.manual_seed(seed)
        torch.set_default_dtype(torch.float64)
        try:
            model = self.build().to(dp.device())
        finally:
            torch.set_default_dtype(torch.float32)
        return model, make_optimizer(self.groups(model))

    def in_one_process(self, make_optimizer, size):
        job = Training(*self.start(make_optimizer, seed=0), size)
        self.loop(job)
        return dict(job.model.state_dict()), job.seen

    def on_a_rank(self):
        results = {}
        for stage in self.stages:
            for index, make_optimizer in enumerate(self.optimizers):
                if (stage, index) in self.left_out:
                    continue
                model, optimizer = self.start(make_optimizer, seed=dp.rank())
                units = [Block] if any(isinstance(m, Block) for m in model.modules()) else None
                options = {"units": units, "bucket_mb": 0.001} | self.options
                model, optimizer = dp.parallelize(model, optimizer, stage=stage, **options)
                job = Training(model, optimizer, dp.world_size(), stage)
                self.loop(job)
                dp.check_replicas(model)
                results[stage, index] = dp.full_state_dict(model), job.seen
        return results

    def pairwise(self, number):
        """Every stage and every optimizer, in half of their pairs. The next recipe has the rest."""
        if len(self.stages) == 1 or len(self.optimizers) == 1:
            return self
        pairs = product(enumerate(self.stages), range(len(self.optimizers)))
        left_out = {(stage, index) for (turn, stage), index in pairs if (turn + index + number) % 2}
        return replace(self, left_out=frozenset(left_out))

    def with_each_kind_of_collectives(self):
        """Half the work for each: our ring with the first optimizer, NCCL's with the last."""
        return [
            replace(self, optimizers=(optimizer,), options=self.options | {"collectives": kind})
            for kind, optimizer in (("ring", self.optimizers[0]), ("native", self.optimizers[-1]))
        ]

    def in_turn(self, number):
        """For the slow simulation: its last stage, and others that the recipes take in turn."""
        *earlier, last = self.stages
        stages = (earlier[number % len(earlier)], last) if earlier else (last,)
        return replace(self.with_each_kind_of_collectives()[number % 2], stages=stages)

    def check_in_turn(self, number, device, ranks):
        """As one of several recipes, which share the combinations between them."""
        if device == "simulated":  # test_stages simulates a third rank
            self.in_turn(number).check(2, device)
        else:
            self.pairwise(number).check(ranks(3), device)

    def check(self, size=3, device="cpu", **launch):
        expected = [self.in_one_process(make, size) for make in self.optimizers]
        for rank, results in enumerate(
            dp.run(self.on_a_rank, world_size=size, device=device, **launch)
        ):
            for (stage, index), result in results.items():
                assert list(result[0]) == list(expected[index][0])
                torch.testing.assert_close(
                    result,
                    expected[index],
                    rtol=0,
                    atol=self.tolerance,
                    equal_nan=False,
                    msg=f"rank {rank}, stage {stage}, optimizer {index}: {{}}".format,
                )


def wrapped(stage, build=Net, make_optimizer=sgd, **options):
    """A float64 model and its optimizer, parallelized. Call it on a rank."""
    model, optimizer = Recipe(build).start(make_optimizer, seed=dp.rank())
    return Training(
        *dp.parallelize(model, optimizer, stage=stage, **options), dp.world_size(), stage
    )
