"""The stack of a rank that can no longer run Python. `faulthandler` writes it, without the GIL."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dpcourse.launch.stacks import Frame, trimmed

# Linux can signal one thread of a process.
_TGKILL = getattr(ctypes.CDLL(None), "tgkill", None) if sys.platform == "linux" else None
# A rank's outermost frame, or the mark with which a very deep stack is cut short.
_LAST_LINE = re.compile(r'launch/rank\.py", line \d+ in main$|^  \.\.\.$', re.MULTILINE)


def enable(file: Path) -> None:
    """On a rank: dump to `file` on a crash, and on request."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(descriptor)
    faulthandler.register(signal.SIGUSR2, descriptor, all_threads=_TGKILL is None)


def request(files: Mapping[int, Path], seconds: float) -> None:
    """Have these processes dump, and wait up to `seconds` for it. Stopped ones then run on."""
    for pid in files:
        with suppress(ProcessLookupError):
            if _TGKILL is not None:
                # Were another thread to take the signal, the main one would move on meanwhile.
                _TGKILL(pid, pid, int(signal.SIGUSR2))
            else:
                os.kill(pid, signal.SIGUSR2)
            os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + seconds
    for file in files.values():
        while not _LAST_LINE.search(_main_thread(file)) and time.monotonic() < deadline:
            time.sleep(0.01)


def read(file: Path) -> tuple[Frame, ...]:
    """The main thread's stack, outermost first. It is empty if nothing was dumped."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', _main_thread(file))
    return trimmed(Frame(source, int(line), name) for source, line, name in reversed(found))


def _main_thread(file: Path) -> str:
    """A dump of several threads lists it last."""
    dump = file.read_text(errors="replace") if file.exists() else ""
    return re.split(r"^(?:Current thread|Thread|Stack) .*$", dump, flags=re.MULTILINE)[-1]
