"""Reduce each bucket as soon as backward has filled it, in the same order on every rank.

A pass asks autograd which parameters it will reach, so an unused one stalls nothing. Ranks may
reach different ones: every bucket is reduced regardless, with zeros for what is missing, and at the
end the ranks agree on which parameters anyone used.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dpcourse.comm.communicator import Communicator
from dpcourse.comm.queue import Handle
from dpcourse.errors import Unsupported
from dpcourse.parallel.agreement import checksum, disagreements
from dpcourse.parallel.backward import (
    BackwardPass,
    accumulating_node,
    metadata_only,
    will_accumulate,
)
from dpcourse.parallel.ddp import Bucket
from dpcourse.parallel.layout import Slot


class Reducer:
    def __init__(self, buckets: Sequence[Bucket], comm: Communicator) -> None:
        self.syncing = True  # False under no_sync
        self.eager = True  # False at stage 3, whose schedule says when to reduce
        self.on_begin: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._comm = comm
        self._buckets = [bucket for bucket in buckets if bucket.layout.trainable]
        self._slots = [(bucket, slot) for bucket in self._buckets for slot in bucket.slots]
        self._order = self._buckets[::-1]  # a guess, corrected after each pass
        self._nodes = [self._watch(index) for index in range(len(self._slots))]
        self._pass: BackwardPass | None = None
        self._missing: dict[Bucket, int] = {}  # gradients still to come, by bucket not yet reduced
        self._filled: list[Bucket] = []
        self._in_flight: deque[Handle[None]] = deque()

    def _watch(self, index: int) -> Node:
        node = accumulating_node(self._slots[index][1].param)
        node.register_prehook(partial(_call, weakref.WeakMethod(self._before_gradient), index))
        node.register_hook(partial(_call, weakref.WeakMethod(self._after_gradient), index))
        return node

    def begin(self) -> bool:
        """Join the current backward pass, unless it will store no gradient of ours."""
        if self._pass is not None and self._pass.is_current:
            return True
        expected = [will_accumulate(node) for node in self._nodes]
        if not any(expected):
            return False
        if self._pass is not None and self._pass.is_running:
            raise Unsupported(
                "a backward pass inside another reached the model's parameters, as reentrant "
                "activation checkpointing does: pass use_reentrant=False to checkpoint()"
            )
        with metadata_only():
            self.on_begin()
            assigned = self._notice_changes()
        for bucket in self._buckets:
            bucket.before_backward()
        self._reset(assigned)
        for (bucket, _), comes in zip(self._slots, expected, strict=True):
            self._missing[bucket] += comes
        self._pass = BackwardPass(self._finish)
        return True

    def reduce_if_full(self, bucket: Bucket) -> bool:
        if not self.syncing or self._missing.get(bucket) != 0:
            return False
        del self._missing[bucket]
        # Wait first, so that a slow link cannot pile up whole gradients: one fills, one flies.
        while bucket.frees_gradients and self._in_flight:
            self._in_flight.popleft().wait()
        with torch.no_grad():
            self._in_flight.append(bucket.start_reduction())
        return True

    def settle(self, action: str) -> None:
        """Make sure that every gradient there is, is a mean over all ranks."""
        if self._pass is not None and self._pass.is_running:
            raise Unsupported(f"{action} ran during backward: call it once backward() has returned")
        assigned = self._notice_changes()
        for _, slot in self._slots:
            if slot.unreduced:
                raise Unsupported(
                    f"{action} would use a gradient of {slot.name} that was never reduced: "
                    "run the last backward() before it outside no_sync()"
                )
        if assigned:  # from torch.autograd.grad, say, and so this rank's alone
            self._check_assigned([slot for _, slot in assigned])
            self._reset(assigned)
            syncing, self.syncing = self.syncing, True
            self._reduce_the_rest()
            self.syncing = syncing

    def _check_assigned(self, slots: list[Slot]) -> None:
        nodes = set(self._nodes)
        for slot in slots:
            if slot.param.requires_grad and accumulating_node(slot.param) not in nodes:
                raise Unsupported(
                    f"{slot.name} was cast or moved after the model was wrapped, which removed "
                    "our hooks: make the change first, then wrap the model"
                )
        grads = [slot.param.grad for slot in slots]
        sums = (checksum(grad) if grad is not None and grad._version else 0 for grad in grads)
        if disagreements([sum(sums) % 2**31], self._comm, "checking assigned gradients"):
            raise Unsupported(
                "gradients that were assigned to .grad were then changed in place, as clipping "
                "does, before they were averaged over ranks: clip with dp.clip_grad_norm_, or "
                "assign clones once you are done with them"
            )

    def _notice_changes(self) -> list[tuple[Bucket, Slot]]:
        """Forget the gradients that the user cleared or replaced, and return the replaced."""
        changed = [(bucket, slot) for bucket, slot in self._slots if not bucket.holds(slot)]
        if self._pass is not None:  # it raised
            self._wait()
            if any(slot.param.grad is not None for _, slot in self._slots):
                raise Unsupported(
                    "the last backward() failed part-way and left half-reduced gradients: "
                    "clear them with model.zero_grad() on every rank"
                )
            self._pass = None
        for _, slot in changed:
            slot.forget_gradient()
        return [(bucket, slot) for bucket, slot in changed if slot.param.grad is not None]

    @torch.no_grad()
    def _reset(self, assigned: list[tuple[Bucket, Slot]]) -> None:
        for bucket, slot in assigned:
            bucket.take_gradient(slot)
        self._missing = dict.fromkeys(self._order, 0)
        self._filled = []

    def _before_gradient(self, index: int, grads: tuple[Tensor | None]) -> None:
        self.begin()
        (bucket, slot), (grad,) = self._slots[index], grads
        if grad is None:
            return
        if grad.layout != torch.strided:
            raise Unsupported(f"{slot.name} has a sparse gradient: build it with sparse=False")
        if torch.is_grad_enabled():
            raise Unsupported(
                "backward(create_graph=True) cannot differentiate through the reduction: "
                "use torch.autograd.grad(..., create_graph=True) for the inner gradient"
            )
        bucket.before_gradient(slot)

    def _after_gradient(self, index: int, _outputs: object, grads: tuple[Tensor | None]) -> None:
        bucket, slot = self._slots[index]
        if grads[0] is not None and slot.param.grad is not None:
            bucket.take_gradient(slot)
        self._missing[bucket] -= 1
        if self._missing[bucket] == 0:
            self._filled.append(bucket)
        while self.eager and self._missing and self.reduce_if_full(next(iter(self._missing))):
            pass

    def _finish(self) -> None:
        self.on_end()
        if self.syncing:
            self._reduce_the_rest()
        self._pass = None

    def _reduce_the_rest(self) -> None:
        for bucket in list(self._missing):
            self._missing[bucket] = 0
            self.reduce_if_full(bucket)
        # One message settles two things: who used a parameter, and how late a bucket filled.
        places = {bucket: place for place, bucket in enumerate(self._filled, 1)}
        used = [int(slot.unreduced) for _, slot in self._slots]
        lateness = [places.get(bucket, 0) for bucket in self._buckets]
        agreement = self._comm.submit(self._comm.agree, used + lateness, "the end of backward")
        self._wait()
        agreed = agreement.wait()
        used, lateness = agreed[: len(used)], agreed[len(used) :]
        for (bucket, slot), anywhere in zip(self._slots, used, strict=True):
            bucket.finish_reduction(slot, bool(anywhere))
        self._learn_order(dict(zip(self._buckets, lateness, strict=True)))

    def _learn_order(self, places: dict[Bucket, int]) -> None:
        """Sort the buckets by when they filled. One that got no gradient keeps its place."""
        filled = iter(sorted(filter(places.get, self._order), key=places.__getitem__))
        self._order = [next(filled) if places[bucket] else bucket for bucket in self._order]

    def _wait(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().wait()


def _call(method: weakref.WeakMethod[Callable[..., None]], *args: object) -> None:
    """Hooks hold the reducer weakly: Python cannot collect a cycle through an autograd node."""
    if (bound := method()) is not None:
        bound(*args)
