"""A rank's peak memory in a step, as the kernel or CUDA's allocator sees it."""

from __future__ import annotations

import gc
from dataclasses import replace

import torch

from dpcourse.comm.world import device
from dpcourse.course.bench import process
from dpcourse.course.bench.contenders import Workload


def peak_bytes(workload: Workload, contender: str, stage: int, eager_free: bool) -> int | None:
    """The peak of two steps after a first, above a baseline. Each call needs fresh ranks."""
    on_gpu = device().type == "cuda"
    if not on_gpu and not process.AVAILABLE:
        return None
    if eager_free and not on_gpu:
        process.return_freed_memory_at_once()
    tiny = replace(workload, blocks=2, width=32).step(contender, stage)
    for _ in range(2):  # pages in the code
        tiny()
    gc.collect()
    baseline = torch.cuda.memory_allocated() if on_gpu else process.resident_bytes()

    step = workload.step(contender, stage)
    step()
    gc.collect()
    (torch.cuda.reset_peak_memory_stats if on_gpu else process.reset_peak)()
    step()
    step()
    peak = torch.cuda.max_memory_allocated() if on_gpu else process.peak_resident_bytes()
    return peak - baseline


def formula(stage: int, ranks: int) -> float:
    """Bytes a parameter for FP32 Adam: 4 of weight, 4 of gradient and 8 of state."""
    sharded = (0, 8, 12, 16)[stage]
    return 16 - sharded + sharded / ranks
