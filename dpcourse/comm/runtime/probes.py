"""Where the meters plug in. With no meter running, nothing here costs more than a test."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from dpcourse.accelerator.device import Accelerator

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


transfer_listeners: list[Callable[[Transfer], None]] = []
span_listeners: list[Callable[[Lane, str, Any, Any], None]] = []  # from and to `accelerator.now()`
# Thread-local meters enter these around each queued job.
job_contexts: list[Callable[[], AbstractContextManager[object]]] = []


def record(transfer: Transfer) -> None:
    for listener in transfer_listeners:
        listener(transfer)


@contextmanager
def span(name: str, accelerator: Accelerator, *lanes: Lane) -> Iterator[None]:
    if not span_listeners:
        yield
        return
    start = accelerator.now()
    yield
    end = accelerator.now()
    for listener in span_listeners:
        for lane in lanes:
            listener(lane, name, start, end)
