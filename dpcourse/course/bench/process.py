"""What Linux knows about this process: its resident memory and the bytes it has written."""

from __future__ import annotations

import ctypes
import platform
from pathlib import Path

AVAILABLE = platform.libc_ver()[0] == "glibc" and Path("/proc/self/io").exists()
_M_MMAP_THRESHOLD = -3


def _field(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def resident_bytes() -> int:
    return _field("status", "VmRSS") * 1024


def peak_resident_bytes() -> int:
    return _field("status", "VmHWM") * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def return_freed_memory_at_once() -> None:
    """glibc otherwise keeps what is freed, which hides the difference between stages."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)


def bytes_written() -> int:
    """To files and sockets alike, so it sees what gloo sends for anyone."""
    return _field("io", "wchar")
