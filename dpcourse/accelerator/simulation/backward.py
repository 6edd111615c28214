"""On CUDA, backward runs on a thread of autograd's own, with its own stack and node numbers."""

from __future__ import annotations

import _thread
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import torch

from dpcourse import _torch
from dpcourse.accelerator.simulation.streams import Streams


class AutogradThread:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._passes: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        # Like the real one, it is unknown to `threading`, and a forked process has none.
        self._thread, self._process = _thread.start_new_thread(self._serve, ()), os.getpid()

    def run(self, backward: Callable[[], Any]) -> Any:
        stays = threading.get_ident() == self._thread or os.getpid() != self._process
        if stays or not torch.autograd.is_multithreading_enabled():
            return backward()
        state, stream = _torch.thread_state(), self._streams.current

        def in_callers_state() -> Any:
            with state(), self._streams.using(stream):
                return backward()

        future: Future[Any] = Future()
        self._passes.put((in_callers_state, future))
        return future.result()

    def _serve(self) -> None:
        while True:
            backward, future = self._passes.get()
            try:
                result = backward()
            except BaseException as error:
                future.set_exception(error)
            else:
                del backward  # which holds the loss
                future.set_result(result)
                del result
            del future
