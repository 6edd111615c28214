"""Where the meters plug in. With no meter running, nothing here costs more than a test."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

Lane = Literal["compute", "comm", "wait"]


@dataclass(frozen=True)
class Transfer:
    """One hop, or one call of a backend's collective. Bytes are keyed by the peer's world rank."""

    operation: str
    sent: Mapping[int, int]
    received: Mapping[int, int]
    hops: int = 1
    # "native": the backend hides its messages, so the figures are computed, not counted.
    kind: Literal["payload", "native", "control"] = "payload"


class Instant:
    """A point in a device's work. CUDA runs behind the host, so there it is an event."""

    def __init__(self, device: torch.device) -> None:
        self._host = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def seconds_since(self, earlier: Instant) -> float:
        if self._event is None or earlier._event is None:
            return self._host - earlier._host
        earlier._event.synchronize()
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


transfer_listeners: list[Callable[[Transfer], None]] = []
span_listeners: list[Callable[[Lane, str, Instant, Instant], None]] = []
# Thread-local meters enter these around each queued job.
job_contexts: list[Callable[[], AbstractContextManager[object]]] = []


def record(transfer: Transfer) -> None:
    for listener in transfer_listeners:
        listener(transfer)


@contextmanager
def span(name: str, device: torch.device, *lanes: Lane) -> Iterator[None]:
    if not span_listeners:
        yield
        return
    start = Instant(device)
    yield
    end = Instant(device)
    for listener in span_listeners:
        for lane in lanes:
            listener(lane, name, start, end)
