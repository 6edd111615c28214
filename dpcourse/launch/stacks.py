"""Stacks and tracebacks as a learner should see them: short paths, and none of the launcher."""

from __future__ import annotations

import linecache
import os
import traceback
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from dpcourse import _torch
from dpcourse.accelerator import simulation
from dpcourse.callsite import (
    CallSite,
    frame_of,
    is_users,
    reading_other_threads,
    short_path,
    threads_not_started_by_python,
)

_LAUNCHER = os.path.dirname(__file__) + os.sep
_SIMULATION = os.path.dirname(simulation.__file__) + os.sep
_PLUMBING = (
    _torch.__file__,
    "contextlib.py",
    "c10d_logger.py",
    os.path.join("futures", "_base.py"),
)
_AUTOGRAD = os.path.join("torch", "autograd", "")
_DISTRIBUTED = os.path.join("torch", "distributed", "")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @classmethod
    def of(cls, frame: FrameType, line: int | None = None) -> Frame:
        return cls(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)

    @property
    def site(self) -> CallSite:
        return CallSite(self.file, self.line)


@reading_other_threads()
def stack_through_backward(thread: int) -> tuple[Frame, ...]:
    """A live stack, outermost first. On a GPU, it goes on in the thread that runs the hooks."""
    stack = _frames_of(frame_of(thread))
    if any(frame.function in ("backward", "grad") and _AUTOGRAD in frame.file for frame in stack):
        for other in threads_not_started_by_python():
            stack += _frames_of(frame_of(other))
    return stack


def _frames_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """It reads no file, so it holds nobody's locals for long."""
    frames = []
    while frame is not None:
        frames.append(Frame.of(frame))
        frame = frame.f_back
    return trimmed(reversed(frames))


def frames_of_error(error: BaseException) -> tuple[Frame, ...]:
    return trimmed(Frame.of(*entry) for entry in traceback.walk_tb(error.__traceback__))


def users_line(stack: Iterable[Frame]) -> CallSite | None:
    """The innermost line that the user wrote; failing that, one of a library that they call."""
    sites = [frame.site for frame in stack if is_users(frame.file)]
    own = [site for site in sites if f"-packages{os.sep}" not in site.file]
    return next(reversed(own or sites), None)


def raw_call(stack: tuple[Frame, ...]) -> str | None:
    """The `torch.distributed` function in which a stack ends, if it does."""
    name = None
    for frame in reversed(stack):
        if _DISTRIBUTED not in frame.file:
            break
        name = frame.function
    return name and f"torch.distributed.{name}"


def source_at(site: CallSite, cells: Mapping[str, list[str]]) -> str:
    linecache.checkcache(site.file)
    lines = cells.get(site.file) or linecache.getlines(site.file)
    return lines[site.line - 1].strip() if 0 < site.line <= len(lines) else ""


def format_frame(frame: Frame, source: str) -> str:
    return f"  {frame.site}, in {frame.function}\n" + (f"    {source}\n" if source else "")


def format_error(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    pending = [described]
    while pending:
        link = pending.pop()
        link.stack = _ShortStack(entry for entry in link.stack if _shown(entry.filename))
        if getattr(link, "filename", None):  # a SyntaxError's
            link.filename = short_path(link.filename)
        pending += filter(None, [link.__cause__, link.__context__, *(link.exceptions or [])])
    return "".join(described.format()).rstrip()


class _ShortStack(traceback.StackSummary):
    def format_frame_summary(self, frame_summary: traceback.FrameSummary, **_: Any) -> str:
        frame = Frame(frame_summary.filename, frame_summary.lineno or 0, frame_summary.name)
        return format_frame(frame, frame_summary.line or "")


def _shown(file: str) -> bool:
    return not file.startswith((_LAUNCHER, _SIMULATION)) and not file.endswith(_PLUMBING)


def trimmed(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    kept: list[Frame] = []
    for frame in frames:
        if frame.file == _LAUNCHER + "rank.py":
            kept.clear()  # all so far belongs to the fork server
        elif _shown(frame.file):
            kept.append(frame)
    return tuple(kept)
