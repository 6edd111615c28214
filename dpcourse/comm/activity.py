"""What this rank is doing and whom it waits for: the raw material of a failure report."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Literal, NamedTuple

import torch

from dpcourse.errors import PeerLost

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
    submitted_at: CallSite | None = None  # a queued job's own stack may hold no line of the user's


thread_context = _ThreadContext()


def call_site() -> CallSite | None:
    """The innermost line of the user's code that led here; failing that, of a library's."""
    library = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            if _INSTALLED not in file:
                return CallSite(file, frame.f_lineno)
            library = library or CallSite(file, frame.f_lineno)
        elif file == _RANK_MAIN:  # what lies beyond is the fork server's
            break
        frame = frame.f_back
    return thread_context.submitted_at or library


@dataclass(frozen=True)
class Operation:
    """A collective or a bare exchange. All ranks here are ranks of the whole world."""

    name: str
    detail: str  # size, dtype and unit
    members: tuple[int, ...]
    number: int | None  # a collective's place in its group's sequence; None for an exchange
    site: CallSite | None

    def __str__(self) -> str:
        return f"{self.name} {self.detail}".strip()


class Need(NamedTuple):
    """Something that a peer must do before this rank can go on."""

    peer: int
    to: Literal["send", "receive"]
    # Which of the pair's headers, counted from 1. It is given only if this rank will post nothing
    # more until the peer has posted its side, so that a cycle of such needs proves a deadlock.
    header: int | None = None


class Disagreement(NamedTuple):
    peer: int  # whose header differed from ours
    over_collective: bool  # and not just over the size or dtype of a message


@dataclass
class Activity:
    """Written by the one thread that communicates; read at any time by a supervisor's thread."""

    operation: Operation | None = None
    needs: tuple[Need, ...] = ()
    failure: BaseException | None = None  # set with `operation` and `needs` left as they were
    disagreement: Disagreement | None = None  # behind the latest `OutOfStep`
    # Headers posted, by peer. A `Need` beyond the peer's own count cannot be met until it moves.
    headers_sent: Counter[int] = field(default_factory=Counter)
    headers_asked: Counter[int] = field(default_factory=Counter)

    @contextmanager
    def doing(self, operation: Operation) -> Iterator[None]:
        self.operation, self.needs, self.failure = operation, (), None
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise
        self.operation = None

    @contextmanager
    def waiting(self, needs: tuple[Need, ...]) -> Iterator[None]:
        """Wrap the backend's calls, so that its errors name the operation and the user's line."""
        started, enclosing = time.monotonic(), self.needs
        self.needs = needs
        try:
            yield
        except RuntimeError as error:
            peers = ", ".join(map(str, sorted({need.peer for need in needs})))
            site = self.operation and self.operation.site
            cause = "timed out" if "timed out" in str(error).lower() else "failed"
            raise PeerLost(
                f"{self.operation} at {site or 'an unknown line'} {cause} after "
                f"{time.monotonic() - started:.1f} s of waiting for rank {peers}"
            ) from error
        self.needs = enclosing
