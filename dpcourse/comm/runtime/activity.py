"""What this rank is doing and whom it waits for: the raw material of a failure report."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dpcourse.callsite import CallSite
from dpcourse.errors import PeerLost, Unsupported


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

    def beside(self) -> Activity:
        """For a second thread that takes turns with this one on the same control line."""
        return Activity(headers_sent=self.headers_sent, headers_asked=self.headers_asked)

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
        except (Unsupported, PeerLost):
            raise
        except RuntimeError as error:
            peers = ", ".join(map(str, sorted({need.peer for need in needs})))
            site = self.operation and self.operation.site
            cause = "timed out" if "timed out" in str(error).lower() else "failed"
            raise PeerLost(
                f"{self.operation} at {site or 'an unknown line'} {cause} after "
                f"{time.monotonic() - started:.1f} s of waiting for rank {peers}"
            ) from error
        self.needs = enclosing
