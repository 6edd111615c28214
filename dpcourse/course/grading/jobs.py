"""Overlap without a clock: which jobs have been submitted, and not yet waited for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

from dpcourse.comm.queue import Handle, Job, Queue
from dpcourse.comm.strict import StrictQueue
from dpcourse.comm.world import world
from dpcourse.measure import Traffic, traffic

T = TypeVar("T")


class Jobs:
    """Jobs are numbered from 1. They end in order, so waiting for one waits for all before it."""

    def __init__(self, queue: Queue, sent: Traffic) -> None:
        self.traffic = sent
        self._queue = queue
        self._submit, self._drain = queue.submit, queue.drain
        self._bytes: list[int] = []
        self._waited = 0

    @property
    def running(self) -> int | None:
        """The job that the caller is part of, if any."""
        return len(self._bytes) if self._queue.in_job else None

    @property
    def in_flight(self) -> range:
        return range(self._waited + 1, len(self._bytes) + 1)

    @property
    def bytes_in_flight(self) -> int:
        """What compute could hide, were it to run now."""
        return sum(self._bytes[self._waited :])

    def submit(self, fn: Callable[..., T], *args: Any) -> Handle[T]:
        if self._queue.in_job:
            return self._submit(fn, *args)
        self._bytes.append(0)
        number, first = len(self._bytes), len(self.traffic.transfers)
        handle = self._submit(fn, *args)
        self._bytes[-1] = Traffic(self.traffic.transfers[first:]).sent

        def finish() -> T:
            if not self._queue.in_job:
                self._waited = max(self._waited, number)
            return handle.wait()

        return Handle(finish, self._queue)

    def drain(self) -> None:
        if not self._queue.in_job:
            self._waited = len(self._bytes)
        self._drain()


class _InlineQueue(Queue):
    """Runs each job at once, so that peak memory does not depend on a race between threads."""

    def _start(self, job: Job[T]) -> Callable[[], T]:
        result = self._run(job)

        def finish(_keep_alive: Job[T] = job) -> T:
            return result

        return finish

    def _join(self) -> None:
        pass


@contextmanager
def recording(*, strict: bool) -> Iterator[Jobs]:
    """Follow the block's jobs. A strict queue catches races, but its copies would count as memory.

    Both of these queues, like CUDA's, issue a job's transfers before `submit` returns.
    """
    shared = world()
    with ExitStack() as stack:
        if shared.device.type == "cpu":
            queue = (StrictQueue if strict else _InlineQueue)(shared.device)
            stack.enter_context(mock.patch.object(shared, "queue", queue))
        jobs = Jobs(shared.queue, stack.enter_context(traffic()))
        stack.enter_context(mock.patch.multiple(shared.queue, submit=jobs.submit, drain=jobs.drain))
        yield jobs
