"""Stop an answer that never returns. dp.run notices a rank that waits for a peer, but not this.

The limit is on CPU time, so a busy machine cannot fail a right answer.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from dpcourse.course.grading.rules import made_by

_IDLE_TICKS = 3  # of a second each, in a row. A suspended process gets only one when it wakes


class Stuck(BaseException):
    """Not an Exception, so that an answer's own `except Exception` does not hide it."""


@contextmanager
def watchdog(file: str, cpu_seconds: float) -> Iterator[None]:
    """Raise Stuck if the block computes for too long, or `file`'s own code sits idle."""
    if not hasattr(signal, "setitimer"):
        yield
        return
    used, idle = time.thread_time(), 0

    def still_computing(_signal: int, _frame: FrameType | None) -> None:
        raise Stuck(f"was still running after {cpu_seconds:g} s of CPU time. Is the loop endless?")

    def maybe_idle(_signal: int, frame: FrameType | None) -> None:
        nonlocal used, idle
        before, used = used, time.thread_time()
        idle = idle + 1 if used - before < 0.005 and made_by(file, frame) else 0
        if idle >= _IDLE_TICKS:
            raise Stuck("is asleep, or waits for something that is not another rank")

    signal.signal(signal.SIGVTALRM, still_computing)
    signal.signal(signal.SIGALRM, maybe_idle)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    # Python's handlers cannot interrupt a loop in C. This signal has none, and ends the process.
    signal.setitimer(signal.ITIMER_PROF, 2 * cpu_seconds)
    try:
        yield
    finally:
        for timer in (signal.ITIMER_VIRTUAL, signal.ITIMER_REAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
