"""Keep gloo's socket threads from spinning on a machine with no core to spare."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path


def calm_gloo_threads() -> None:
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
