"""Find out, once, whether NCCL lets two ranks share a GPU. It promises no such thing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from dpcourse.comm.direct import ring_all_reduce
from dpcourse.comm.world import device
from dpcourse.launch.report import RankError


@cache
def refusal_to_share(run: Callable[..., list[float]], backend: str, gpus: int) -> str | None:
    """Why one rank more than there are GPUs could not sum a number; None if they could."""
    try:
        sums = run(_sum_of_ones, world_size=gpus + 1, device=backend, timeout=30)
    except RankError as error:
        return error.summary
    return None if set(sums) == {gpus + 1} else f"{gpus + 1} ones were summed to {sums}"


def _sum_of_ones() -> float:
    ring_all_reduce(ones := torch.ones(64, device=device()))
    return float(ones.mean())
