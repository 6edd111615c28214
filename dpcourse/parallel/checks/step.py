"""What the ranks compare before any weight changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from dpcourse.comm.communicator import Communicator
from dpcourse.errors import Unsupported
from dpcourse.parallel.checks.agreement import checksum, disagreements
from dpcourse.parallel.checks.same_edits import SameEdits
from dpcourse.parallel.registry import Parallel


class Comparison(Protocol):
    def facts(self) -> Sequence[int | None]:
        """As many on every rank, each of 31 bits."""

    def hear(self, agree: Sequence[bool]) -> None:
        """For each of them, whether all ranks had the same."""


class _SameSettings:
    """Equal gradients keep replicas equal only if every rank does the same with them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def facts(self) -> list[int]:
        settings = [
            (key, value.tolist() if isinstance(value, Tensor) else value)
            for group in self._optimizer.param_groups
            for key, value in group.items()
            if isinstance(value, float | int | Tensor) or key == "betas"
        ]
        return [checksum(str(settings))]

    def hear(self, agree: Sequence[bool]) -> None:
        if not all(agree):
            raise Unsupported(
                "ranks are about to step with different settings, such as the learning rate: step "
                "the scheduler on every rank, and give it a metric that is averaged over the ranks"
            )


def compare_ranks(optimizer: Optimizer, models: Sequence[Parallel]) -> None:
    """A step's one wait for its peers, and so also where all earlier headers are confirmed."""
    comparisons: list[Comparison] = [_SameSettings(optimizer)]
    for model in models:
        model.same_parameters.before_step()
        comparisons += [model.loads, SameEdits(model.engine), model.buffers, model.replicas]
    compare(comparisons, models[0].comm, "optimizer.step")


def compare(comparisons: Sequence[Comparison], comm: Communicator, name: str) -> None:
    """All of them, in one message."""
    facts = [comparison.facts() for comparison in comparisons]
    differing, first = set(disagreements([f for each in facts for f in each], comm, name)), 0
    for comparison, own in zip(comparisons, facts, strict=True):
        comparison.hear([first + index not in differing for index in range(len(own))])
        first += len(own)
