"""Which line of the user's code a piece of work comes from."""

from __future__ import annotations

import gc
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep, "<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = "-packages" + os.sep  # site-packages or dist-packages
_RANK_MAIN = os.path.join(_PACKAGE, "launch", "rank.py")


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{short_path(self.file)}, line {self.line}"


def short_path(file: str) -> str:
    """A source file as a reader would name it: from its library's root, or from here."""
    _, installed, inside = file.rpartition(_INSTALLED)
    if installed:
        return inside
    if file.startswith(_PACKAGE):
        return os.path.join("dpcourse", file.removeprefix(_PACKAGE))
    if file.startswith(_STANDARD_LIBRARY) or not os.path.isabs(file):
        return file.removeprefix(_STANDARD_LIBRARY)
    try:
        nearby = os.path.relpath(file)
    except (OSError, ValueError):  # the working directory is gone, or on another drive
        return file
    return file if nearby.startswith(os.path.join(os.pardir, os.pardir)) else nearby


@cache
def is_users(file: str) -> bool:
    """Whether a source file belongs to the user, and not to us, torch or Python."""
    standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return not standard and not file.startswith(_LIBRARIES)


class _ThreadContext(threading.local):
    in_job = False
    submitted_at: CallSite | None = None  # a queued job's own stack may hold no line of the user's


thread_context = _ThreadContext()


def call_site() -> CallSite | None:
    """The innermost line of the user's code that led here; failing that, of a library's."""
    own, library = _innermost(inspect.currentframe())
    may_be_autograds = own is None and not thread_context.in_job
    if may_be_autograds and (main := threading.main_thread().ident) != threading.get_ident():
        # On a GPU, hooks run on autograd's thread while the main one waits in `backward()`.
        with reading_other_threads():
            own, _ = _innermost(frame_of(main))
    return own or thread_context.submitted_at or library


@contextmanager
def reading_other_threads() -> Iterator[None]:
    """Python 3.11 may collect garbage while it makes a frame's object. If that lets go of the GIL,
    as freeing a tensor does, the frame's thread moves on and the process crashes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def frame_of(thread: int | None) -> FrameType | None:
    """Where another thread is now. Call it, and walk from there, in `reading_other_threads`."""
    return sys._current_frames().get(thread or 0)


def threads_not_started_by_python() -> list[int]:
    """Those that are running Python code now, as autograd's does in a hook."""
    ours = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")}
    return [thread for thread in sys._current_frames() if thread not in ours]


def _innermost(frame: FrameType | None) -> tuple[CallSite | None, CallSite | None]:
    """The user's line on a stack, and a library's that lies inside it."""
    library = None
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            if _INSTALLED not in file:
                return CallSite(file, frame.f_lineno), library
            library = library or CallSite(file, frame.f_lineno)
        elif file == _RANK_MAIN:  # what lies beyond is the fork server's
            break
        frame = frame.f_back
    return None, library
