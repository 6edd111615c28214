"""Streams and events, as the order that they impose: each stream has a vector clock."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from dpcourse.callsite import CallSite, call_site


class HostWait(NamedTuple):
    on: Literal["device", "peers"]
    what: str
    site: CallSite | None


class Stream:
    def __init__(self, streams: Streams, name: str) -> None:
        self.name, self._streams = name, streams
        # How far into each stream's work, its own too, this one's next kernel is sure to come.
        self.clock = streams.finished | {self: 1}
        streams.all.append(self)

    def is_after(self, other: Stream, tick: int) -> bool:
        return self.clock.get(other, 0) >= tick

    def record_event(self) -> Event:
        event = Event(self._streams)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        _advance(self.clock, event.clock)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())


class Event:
    def __init__(self, streams: Streams, enable_timing: bool = False) -> None:
        self._streams = streams
        self.clock: dict[Stream, int] = {}
        self.time = 0.0

    def record(self, stream: Stream) -> None:
        self.clock, self.time = dict(stream.clock), time.perf_counter()
        stream.clock[stream] += 1

    def query(self) -> bool:
        """Nothing is done until the host has waited for it."""
        return all(self._streams.finished.get(s, 0) >= tick for s, tick in self.clock.items())

    def synchronize(self) -> None:
        self._streams.host_waits("event.synchronize", self)

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end.time - self.time)


class _PerThread(threading.local):
    stream: Stream | None = None


class Streams:
    """All of one device's."""

    def __init__(self) -> None:
        self.all: list[Stream] = []
        self.finished: dict[Stream, int] = {}  # as far as the host knows
        self.listeners: list[list[HostWait]] = []
        self._default = Stream(self, "compute")
        self._thread = _PerThread()

    @property
    def current(self) -> Stream:
        return self._thread.stream or self._default

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        before, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def count_wait(self, on: Literal["device", "peers"], what: str) -> None:
        for waits in self.listeners:
            waits.append(HostWait(on, what, call_site()))

    def host_waits(self, what: str, *events: Event) -> None:
        """Whatever is queued from now on, on any stream, comes after these events."""
        self.count_wait("device", what)
        for event in events:
            for clock in (self.finished, *(stream.clock for stream in self.all)):
                _advance(clock, event.clock)


def _advance(clock: dict[Stream, int], to: dict[Stream, int]) -> None:
    for stream, tick in to.items():
        clock[stream] = max(clock.get(stream, 0), tick)
