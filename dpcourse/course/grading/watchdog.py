"""Stop an answer that never returns. dp.run notices a rank that waits for a peer, but not this.

The limit is on CPU time, so a busy machine cannot fail a right answer.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_IDLE_SECONDS = 3


class Stuck(BaseException):
    """Not an Exception, so that an answer's own `except Exception` does not hide it."""


@contextmanager
def watchdog(file: str, cpu_seconds: float) -> Iterator[None]:
    """Raise Stuck if the block computes for too long, or sits idle on a line of `file`."""
    if not hasattr(signal, "setitimer"):
        yield
        return
    used = time.thread_time()

    def still_computing(_signal: int, _frame: FrameType | None) -> None:
        raise Stuck(f"was still running after {cpu_seconds:g} s of CPU time. Is the loop endless?")

    def maybe_idle(_signal: int, frame: FrameType | None) -> None:
        nonlocal used
        before, used = used, time.thread_time()
        if used - before < 0.002 and frame is not None and frame.f_code.co_filename == file:
            raise Stuck("is asleep, or waits for something that is not another rank")

    signal.signal(signal.SIGVTALRM, still_computing)
    signal.signal(signal.SIGALRM, maybe_idle)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, _IDLE_SECONDS, _IDLE_SECONDS)
    # Python's handlers cannot interrupt a loop in C. This signal has none, and ends the process.
    signal.setitimer(signal.ITIMER_PROF, 2 * cpu_seconds)
    try:
        yield
    finally:
        for timer in (signal.ITIMER_VIRTUAL, signal.ITIMER_REAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
