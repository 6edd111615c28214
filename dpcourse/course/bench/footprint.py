"""A rank's peak memory in a step, as the kernel or a GPU's allocator sees it."""

from __future__ import annotations

import gc
from dataclasses import replace

from dpcourse.comm.world import accelerator
from dpcourse.course.bench import process
from dpcourse.course.bench.contenders import Workload


def peak_bytes(workload: Workload, contender: str, stage: int, eager_free: bool) -> int | None:
    """The peak of two steps after a first, above a baseline. Each call needs fresh ranks."""
    meter = accelerator().allocator or process
    if meter is process and not process.AVAILABLE:
        return None
    if meter is process and eager_free:
        process.return_freed_memory_at_once()
    tiny = replace(workload, blocks=2, width=32).step(contender, stage)
    for _ in range(2):  # pages in the code
        tiny()
    gc.collect()
    baseline = meter.resident_bytes()

    step = workload.step(contender, stage)
    step()
    gc.collect()
    meter.reset_peak()
    step()
    step()
    return meter.peak_resident_bytes() - baseline


def formula(stage: int, ranks: int) -> float:
    """Bytes a parameter for FP32 Adam: 4 of weight, 4 of gradient and 8 of state."""
    sharded = (0, 8, 12, 16)[stage]
    return 16 - sharded + sharded / ranks
