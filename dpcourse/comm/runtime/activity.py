"""What this rank is doing and whom it waits for: the raw material of a failure report."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dpcourse.callsite import CallSite
from dpcourse.errors import PeerLost, Unsupported


class Operation(NamedTuple):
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

    def beside(self) -> Activity:
        """For a second thread that takes turns with this one on the same control line."""
        return Activity(headers_sent=self.headers_sent, headers_asked=self.headers_asked)

    def doing(self, operation: Operation) -> _Doing:
        return _Doing(self, operation)

    def waiting(self, needs: tuple[Need, ...]) -> _Waiting:
        """Wrap the backend's calls, so that its errors name the operation and the user's line."""
        return _Waiting(self, needs)


# Classes, because generators as contexts would show in the time of a small collective.


class _Doing:
    def __init__(self, activity: Activity, operation: Operation) -> None:
        self._activity, self._operation = activity, operation

    def __enter__(self) -> None:
        activity = self._activity
        activity.operation, activity.needs, activity.failure = self._operation, (), None

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._activity.failure = error
        if error is None:
            self._activity.operation = None


class _Waiting:
    def __init__(self, activity: Activity, needs: tuple[Need, ...]) -> None:
        self._activity, self._needs, self._enclosing = activity, needs, activity.needs

    def __enter__(self) -> None:
        self._activity.needs, self._started = self._needs, time.monotonic()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._activity.needs = self._enclosing
        elif isinstance(error, RuntimeError) and not isinstance(error, Unsupported | PeerLost):
            operation = self._activity.operation
            peers = ", ".join(map(str, sorted({need.peer for need in self._needs})))
            cause = "timed out" if "timed out" in str(error).lower() else "failed"
            raise PeerLost(
                f"{operation} at {(operation and operation.site) or 'an unknown line'} {cause} "
                f"after {time.monotonic() - self._started:.1f} s of waiting for rank {peers}"
            ) from error
