"""A short check of each collective and each stage against one process, for `dpcourse doctor`.

Every check runs on all ranks, and returns this rank's largest error.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import dpcourse as dp
from dpcourse.course.gpt import GPT, Block, next_token_loss

TOLERANCE = 1e-9  # in float64


def _every_ranks_numbers() -> Tensor:
    """A row for each rank, of a length that the ranks divide."""
    size = (dp.world_size(), 101 * dp.world_size())
    numbers = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return numbers.to(dp.device())


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().nan_to_num(nan=torch.inf).max())


def _exchange() -> float:
    rows, rank, size = _every_ranks_numbers(), dp.rank(), dp.world_size()
    arrived = torch.zeros_like(rows[0])
    dp.communicator().exchange(
        send=rows[rank], to=(rank + 1) % size, recv=arrived, source=(rank - 1) % size
    )
    return _error(arrived, rows[rank - 1])


def _reduce_scatter() -> float:
    rows = _every_ranks_numbers()
    expected = rows.sum(0).chunk(dp.world_size())[dp.rank()]
    dp.ring_reduce_scatter(chunk := torch.zeros_like(expected), rows[dp.rank()])
    return _error(chunk, expected)


def _all_gather() -> float:
    rows = _every_ranks_numbers()
    dp.ring_all_gather(whole := rows.new_zeros(rows.numel()), rows[dp.rank()])
    return _error(whole, rows.flatten())


def _all_reduce(algorithm: Callable[[Tensor], None]) -> float:
    rows = _every_ranks_numbers()
    algorithm(total := rows[dp.rank()].clone())
    return _error(total, rows.sum(0))


def _two_levels(tensor: Tensor) -> None:
    dp.hierarchical_all_reduce(tensor, node_size=1 if dp.world_size() % 2 else 2)


def _training(stage: int, collectives: Literal["ring", "native"]) -> float:
    shape, generator = (2, dp.world_size(), 9), torch.Generator().manual_seed(0)
    batches = torch.randint(16, shape, generator=generator).to(dp.device())
    weights = []
    for parallel in (False, True):
        torch.manual_seed(dp.rank() if parallel else 0)
        model = GPT(vocab=16, width=8, blocks=2, heads=2, context=8).to(dp.device(), torch.float64)
        # Not Adam, which would hide a gradient of the wrong scale.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if parallel:
            dp.parallelize(model, optimizer, stage, units=[Block], collectives=collectives)
        for batch in batches[:, dp.rank(), None] if parallel else batches:
            next_token_loss(model(batch[:, :-1]), batch[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights.append(dp.full_state_dict(model) if parallel else model.cpu().state_dict())
    alone, together = weights
    return max(_error(together[name], value) for name, value in alone.items())


CHECKS: dict[str, Callable[[], float]] = {
    "send and receive": _exchange,
    "ring reduce-scatter": _reduce_scatter,
    "ring all-gather": _all_gather,
    "ring all-reduce": partial(_all_reduce, dp.ring_all_reduce),
    "tree all-reduce": partial(_all_reduce, dp.tree_all_reduce),
    "two-level all-reduce": partial(_all_reduce, _two_levels),
    **{f"stage {stage}, our ring": partial(_training, stage, "ring") for stage in range(4)},
    **{f"stage {n}, backend's collectives": partial(_training, n, "native") for n in range(4)},
}
