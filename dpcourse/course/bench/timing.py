"""Contenders timed in turns within one run, so that a machine's moods fall on all alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dpcourse import measure
from dpcourse.comm.collectives import native_all_gather, native_reduce_scatter
from dpcourse.comm.direct import ring_all_gather, ring_all_reduce, ring_reduce_scatter
from dpcourse.comm.world import communicator
from dpcourse.course.bench import process
from dpcourse.course.bench.contenders import CONTENDERS, Step, Workload

Row = dict[str, Any]
_REPEATS = 3  # consecutive calls in a turn, so that work left in flight is counted


def in_turns(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Row]:
    """The median and quartiles of each call's seconds, on whichever rank was slowest."""
    comm = communicator()
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            comm.barrier()
            with measure.timer() as timer:
                for _ in range(_REPEATS):
                    call()
            seconds[name].append(max(comm.gather_numbers(timer.seconds)[0]) / _REPEATS)
    summaries = {}
    for name, (_warm_up, *times) in seconds.items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        summaries[name] = {"seconds": median, "quartiles": [low, high]}
    return summaries


def time_steps(workload: Workload, stage: int, rounds: int) -> list[Row]:
    steps = {name: workload.step(name, stage) for name in CONTENDERS}
    times = in_turns(steps, rounds)
    return [
        {"stage": stage, "contender": name, **times[name], "bytes_sent": _bytes_sent(step)}
        for name, step in steps.items()
    ]


def _bytes_sent(step: Step) -> float | None:
    """The mean over ranks, as the kernel counts it. NCCL's bytes pass no such counter."""
    comm = communicator()
    if not comm.accelerator.payload_in_sockets or not process.AVAILABLE:
        return None
    before = process.bytes_written()
    step()
    return statistics.mean(comm.gather_numbers(process.bytes_written() - before)[0])


def time_collectives(sizes: Sequence[int], rounds: int) -> list[Row]:
    """Bus bandwidth is the bytes that a ring must send from each rank, over the time."""
    comm, rows = communicator(), []
    for size in sizes:
        part = torch.zeros(max(size // 4 // comm.size, 1), device=comm.device)
        whole = part.repeat(comm.size)
        contests: dict[str, tuple[Any, Any, tuple[torch.Tensor, ...], int]] = {
            "all-reduce": (ring_all_reduce, dist.all_reduce, (whole,), 2),
            "reduce-scatter": (ring_reduce_scatter, native_reduce_scatter, (part, whole), 1),
            "all-gather": (ring_all_gather, native_all_gather, (whole, part), 1),
        }
        for collective, (ours, theirs, tensors, laps) in contests.items():
            calls = {"ring": partial(ours, *tensors), "backend": partial(theirs, *tensors)}
            on_the_bus = laps * (comm.size - 1) * part.nbytes
            rows += [
                {"collective": collective, "bytes": whole.nbytes, "contender": name, **times}
                | {"bus_bytes_per_second": on_the_bus / times["seconds"]}
                for name, times in in_turns(calls, rounds).items()
            ]
    return rows


def time_growth(workload: Workload, stage: int, rounds: int) -> list[Row]:
    """Set-up and step time of a model and of one ten times as deep."""
    depths = {str(n): replace(workload, blocks=n) for n in (workload.blocks, 10 * workload.blocks)}
    builds = {name: partial(each.step, "dpcourse", stage) for name, each in depths.items()}
    set_up = in_turns(builds, min(rounds, 3))
    steps = in_turns({name: build() for name, build in builds.items()}, rounds)
    return [
        {"stage": stage, "blocks": int(name), "set_up_seconds": set_up[name]["seconds"]}
        | steps[name]
        for name in depths
    ]
