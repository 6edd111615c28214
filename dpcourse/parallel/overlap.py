"""`overlap_step=True`: the update waits for no communication that it does not need.

Backward returns with its last reductions in flight, and the update starts with the buckets that are
done. At stages 1 and 2 the step then returns with its all-gathers in flight, and forward starts on
the buckets that have come. Whatever reads a gradient or a weight waits for that one's bucket.
"""

from __future__ import annotations

import atexit
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from dpcourse import _torch
from dpcourse.comm.runtime.queue import Handle
from dpcourse.core.bucket import Bucket
from dpcourse.core.zero1 import Zero1
from dpcourse.core.zero3 import Zero3
from dpcourse.parallel.autograd.gradients import Gradients
from dpcourse.parallel.sharded.parameter import needs_no_values
from dpcourse.parallel.sharded.refresh import Refresh


class OverlappedRefresh(Refresh):
    def __init__(self, engine: Zero1, gradients: Gradients) -> None:
        self._gradients = gradients
        self._gathers: dict[Bucket, _Gather] = {}
        engine.hooks.all_flushed.append(self._leave_reductions_in_flight)
        engine.hooks.pre_update.append(self._wait_for_bucket)
        super().__init__(engine)
        _finish_at_exit()

    def order(self) -> list[Bucket]:
        return self.engine.order

    def start(self, bucket: Bucket) -> Handle[None] | None:
        if isinstance(self.engine, Zero3) or self.following:
            return super().start(bucket)
        self._gathers[bucket] = _Gather(bucket)
        return None

    def after_step(self) -> None:
        """In the order of forward, which is that of backward reversed."""
        for bucket in reversed(self.engine.order):
            if bucket in self._gathers:
                self._gathers[bucket].start()

    def _leave_reductions_in_flight(self) -> None:
        self._gradients.in_flight.update(self.engine.in_flight)
        self.engine.in_flight.clear()

    def _wait_for_bucket(self, bucket: Bucket) -> None:
        self._gradients.wait(bucket)
        if bucket in self._gathers:
            self._gathers.pop(bucket).wait()


class _Gather:
    """A bucket's new weights, from the update until their first use."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._handle: Handle[None] | None = None
        self._is_done = False
        for param in bucket.params:
            param.__class__, _arriving[id(param)] = ArrivingParameter, self

    def start(self) -> None:
        self._handle = self._handle or self._bucket.engine.refresh_weights(self._bucket)

    def wait(self) -> None:
        if not self._is_done:
            self.start()
            assert self._handle is not None
            self._handle.wait()
            self._is_done = True
            for param in self._bucket.params:
                param.__class__ = nn.Parameter


_arriving: WeakValueDictionary[int, _Gather] = WeakValueDictionary()  # by the parameter's id


class ArrivingParameter(nn.Parameter):
    """What a parameter's class is from the step until its first use, which waits for its values."""

    @classmethod
    @_torch.outside_graphs
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not needs_no_values(func):
            for leaf in _torch.tree_leaves((args, kwargs)):
                if isinstance(leaf, cls) and (gather := _arriving.get(id(leaf))) is not None:
                    gather.wait()
        with _torch.as_plain_tensors():
            return func(*args, **(kwargs or {}))


@cache
def _finish_at_exit() -> None:
    """A rank that left after its last step would take its shards with it."""

    @atexit.register
    def finish() -> None:
        for gather in list(_arriving.values()):
            gather.wait()
