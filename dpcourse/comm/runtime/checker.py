"""On a GPU, headers are compared by a thread of their own, so that the host can run ahead.

The host issues a collective without knowing that its peers agree. It hears of a difference at its
next collective, and at the latest when it catches up, which it does before any weight changes.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from dpcourse.comm.runtime.activity import Activity, Operation

T = TypeVar("T")

_PATIENCE = 1.0  # seconds, for the host to come and hear of a failure


class Checker:
    """A failure cancels the checks behind it, until the host has been told."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        # A failure that the host has not come for. It may be waiting for a device that hangs.
        self.unheard: BaseException | None = None
        self.unconfirmed: Future[Any] | None = None  # the last check since the host caught up
        self.times_caught_up = 0
        self._checks: SimpleQueue[tuple[Operation, Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._heard = threading.Event()

    def submit(self, operation: Operation, check: Callable[[], T]) -> Future[T]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="dpcourse-checks", daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self.unconfirmed = future
        self._checks.put((operation, check, future))
        return future

    def all_passed(self) -> bool:
        """Wait for the checks so far, and leave any failure to be raised later."""
        if self.unconfirmed is not None:
            wait([self.unconfirmed])
        return self._failure is None

    def catch_up(self) -> None:
        self.all_passed()
        self.unconfirmed = None
        self.times_caught_up += 1
        self.raise_any_failure()

    def raise_any_failure(self) -> None:
        if (failure := self._failure) is not None:
            self._heard.set()
            self.all_passed()
            self._failure = self.unheard = self.unconfirmed = None
            raise failure

    def _work(self) -> None:
        while True:
            operation, check, future = self._checks.get()
            if self._failure is not None:
                future.set_exception(self._failure)
                continue
            try:
                with self.activity.doing(operation):
                    result = check()
            except BaseException as error:
                self._heard = heard = threading.Event()
                self._failure = error
                future.set_exception(error)
                threading.Thread(target=self._tell, args=(error, heard), daemon=True).start()
            else:
                future.set_result(result)

    def _tell(self, failure: BaseException, heard: threading.Event) -> None:
        if not heard.wait(_PATIENCE):
            self.unheard = failure
            print(f"dpcourse: {failure}", file=sys.stderr, flush=True)
