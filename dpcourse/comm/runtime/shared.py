"""What all the communicators of one process share: the device, the queue and the control line."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist

from dpcourse import _torch
from dpcourse.accelerator.choice import accelerator_of_group
from dpcourse.comm.link import Link
from dpcourse.comm.runtime.activity import Activity
from dpcourse.comm.runtime.checker import Checker
from dpcourse.comm.runtime.control import ControlLine
from dpcourse.comm.runtime.gloo_threads import calm_gloo_threads
from dpcourse.comm.runtime.queue import Queue, StreamQueue, ThreadQueue
from dpcourse.environment import switch


class Runtime:
    """Lives as long as torch's default process group, whoever made that."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.link: Link | None = None
        self.checks = switch("DPCOURSE_CHECKS", default=True) or switch("DPCOURSE_STRICT")
        self.activity = Activity()
        self.checker = Checker(self.activity.beside())
        self.accelerator = accelerator = accelerator_of_group(self.checker.all_passed)
        self.timeout = _torch.timeout_of(group, accelerator.device)
        stream = accelerator.side_stream()
        self.queue: Queue = StreamQueue(accelerator, stream) if stream else ThreadQueue(accelerator)
        self._subgroups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._common_line: ControlLine | None = None

    @property
    def foremost_activity(self) -> Activity:
        """The checker's while it waits, since the host has only run ahead of that."""
        behind = self.checker.activity
        return self.activity if behind.operation is None else behind

    def catch_up(self, operation: str) -> None:
        """Hold the host until all ranks are known to have made the same calls so far."""
        if self.checker.unconfirmed is not None:
            self.accelerator.waits_for_peers(operation)
            self.checker.catch_up()

    def finish(self) -> None:
        """Hold the host until all is checked and done. A hung device must not hide a mismatch."""
        self.queue.drain()
        self.catch_up("finishing")
        self.accelerator.synchronize()

    def subgroup(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        """Every rank asks for every one, in the same order."""
        if ranks not in self._subgroups:
            self.finish()  # NCCL can deadlock if it splits a group with work outstanding
            self._subgroups[ranks] = dist.new_group(list(ranks), timeout=self.timeout)
        return self._subgroups[ranks]

    def control_line(self, members: Sequence[int]) -> ControlLine:
        """One line for all groups if possible: then it also checks the order across groups."""
        line = self._common_line or ControlLine(members, self.timeout, self.activity)
        if len(members) == self.group.size():
            self._common_line = line
        if self.accelerator.payload_in_sockets:
            calm_gloo_threads()  # the line, or the group that asks for it, has just started one
        return line
