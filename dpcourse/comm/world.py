"""What all the communicators of one process share: settings, the queue and the control line."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from dpcourse.comm.activity import Activity
from dpcourse.comm.control import ControlLine
from dpcourse.comm.link import Link
from dpcourse.comm.queue import Queue, StreamQueue, ThreadQueue
from dpcourse.comm.strict import StrictQueue, restrict_raw_calls

if TYPE_CHECKING:
    from dpcourse.comm.communicator import Communicator


class World:
    """Lives as long as torch's default process group, whoever made that."""

    def __init__(self) -> None:
        self.group = dist.group.WORLD
        assert self.group is not None
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        self.timeout: timedelta = self.group._get_backend(self.device).options._timeout
        self.link: Link | None = None
        strict = _switch("DPCOURSE_STRICT", default=False) and not on_gpu
        self.checks = _switch("DPCOURSE_CHECKS", default=True) or strict
        self.activity = Activity()
        self.queue: Queue = (StreamQueue if on_gpu else StrictQueue if strict else ThreadQueue)(
            self.device
        )
        self.communicators: dict[dist.ProcessGroup, Communicator] = {}
        self.subgroups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self.models_wrapped = 0
        self._common_line: ControlLine | None = None
        if strict:
            restrict_raw_calls()

    def control_line(self, members: Sequence[int]) -> ControlLine:
        """One line for all groups if possible: then it also checks the order across groups."""
        line = self._common_line or ControlLine(members, self.timeout, self.activity)
        if len(members) == dist.get_world_size():
            self._common_line = line
        if self.device.type == "cpu":
            _calm_gloo_threads()  # the line, or the group that asks for it, has just started one
        return line


_current: list[World] = []
atexit.register(_current.clear)  # gloo's threads must end before the interpreter does


def world() -> World:
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group here: call this inside a function given to dp.run, "
            "or after dp.init() in a script started by torchrun"
        )
    if not _current or _current[0].group is not dist.group.WORLD:
        _current[:] = [World()]
    return _current[0]


def drain() -> None:
    """Order what comes next after all submitted jobs. Outside a process group there are none."""
    if dist.is_initialized():
        world().queue.drain()


def rank() -> int:
    """This process's number, from 0. Outside a process group it is 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """How many ranks there are. Outside a process group it is 1."""
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    """Where this rank's tensors belong: its GPU under NCCL, otherwise the CPU."""
    return world().device if dist.is_initialized() else torch.device("cpu")


def _calm_gloo_threads() -> None:
    """On Linux, stop gloo's socket threads from preempting the thread whose write woke them.

    The writer holds a lock that they spin on. With no core to spare they spin until the
    scheduler's next tick, and a hop of microseconds takes milliseconds.
    """
    if sys.platform != "linux":
        return
    names = {}
    for file in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names[int(file.parent.name)] = file.read_bytes()
    named = {thread for thread, name in names.items() if name == b"gloo_tcp_loop\n"}
    # torch 2.11 does not name them, so there it is every thread that Python did not start.
    pythons = {os.getpid(), *(thread.native_id for thread in threading.enumerate())}
    for thread in named or names.keys() - pythons:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def _switch(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1" if value else default
