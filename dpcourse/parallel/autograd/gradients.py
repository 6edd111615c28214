"""Which gradients are means over the ranks, and what the user has done to `.grad` since."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter, is_

import torch
from torch import Tensor

from dpcourse import _torch
from dpcourse.comm.runtime.queue import Handle
from dpcourse.core.bucket import Bucket, Slot
from dpcourse.core.ddp import DDP
from dpcourse.errors import Unsupported
from dpcourse.parallel.autograd.unused import Unused
from dpcourse.parallel.checks.agreement import checksum, disagreements

_grad_of = attrgetter("grad")


class Gradients:
    """At stage 0, where each `.grad` is a view of its bucket. `sharded/grad.py` has the others."""

    def __init__(self, engine: DDP, unused: Unused) -> None:
        self.engine, self.unused = engine, unused
        self.reduced: set[Slot] = set()  # means over all ranks
        self.unreduced: set[Slot] = set()  # only this rank has seen them
        self.shown: dict[Bucket, list[Tensor | None]] = {}  # what we left in each `.grad`
        self.in_flight: dict[Bucket, Handle[None]] = {}  # beyond backward, with `overlap_step`
        self._addresses: dict[Bucket, list[int]] = {}
        self._after_failure: tuple[Tensor, Tensor] | None = None  # a parameter and its `.grad`
        engine.hooks.pre_backward.append(self._pre_backward)
        engine.hooks.pre_flatten.append(self.wait)
        engine.hooks.post_backward.append(self._post_backward)

    def mean(self, slot: Slot) -> Tensor:
        """This rank's piece of it."""
        assert slot.param.grad is not None
        return slot.param.grad

    def buffer(self, bucket: Bucket) -> Tensor | None:
        """This rank's pieces of all the bucket's means, with zeros between them."""
        return bucket.flat_grad

    def means(self, slots: Iterable[Slot]) -> list[Tensor]:
        """This rank's pieces of these, a bucket's as one tensor if that is all of them."""
        by_bucket, found = defaultdict(list), []
        for slot in slots:
            by_bucket[slot.bucket].append(slot)
        for bucket, own in by_bucket.items():
            is_all = len(own) == len(bucket.slots) == len(set(own))
            whole = self.buffer(bucket) if is_all else None
            found += [self.mean(slot) for slot in own] if whole is None else [whole]
        return found

    def wait(self, bucket: Bucket) -> None:
        if bucket in self.in_flight:
            self.in_flight.pop(bucket).wait()

    def require_means(self, action: str) -> None:
        """Make sure that every gradient there is, is a mean over all ranks."""
        engine = self.engine
        if engine.in_backward:
            raise Unsupported(f"{action} ran during backward: call it once backward() has returned")
        assigned = self._notice()
        if self.unreduced:
            name = next(s.name for b in engine.buckets for s in b.slots if s in self.unreduced)
            raise Unsupported(
                f"{action} would use a gradient of {name} that was never reduced: "
                "run the last backward() before it outside no_sync()"
            )
        if assigned:  # from torch.autograd.grad, say, and so this rank's alone
            self._check_assigned(assigned)
            syncs, engine.requires_gradient_sync = engine.requires_gradient_sync, True
            try:
                engine.pre_backward()
                engine.post_backward()
            finally:
                engine.requires_gradient_sync, engine.in_backward = syncs, False

    # Around a backward pass

    def _pre_backward(self) -> None:
        self._notice()
        with _torch.as_plain_tensors():
            self.before_pass()
        self.unreduced, self.shown = set(), {}

    def _post_backward(self) -> None:
        with _torch.as_plain_tensors():
            self.shown = {bucket: self.after_pass(bucket) for bucket in self.engine.order}

    def before_pass(self) -> None:
        self.reduced = set()  # autograd adds to a mean, and averaging that again keeps it

    def after_pass(self, bucket: Bucket) -> list[Tensor | None]:
        syncs, used = self.engine.requires_gradient_sync, self.unused.used
        for slot in bucket.slots if syncs else ():
            if slot not in used:
                slot.param.grad = None  # so that decay and momentum leave it alone
        grads = [param.grad for param in bucket.params]
        present = [slot for slot, grad in zip(bucket.slots, grads, strict=True) if grad is not None]
        (self.reduced if syncs else self.unreduced).update(present)
        self._addresses[bucket] = _addresses(grads) if syncs else []
        return grads

    def backward_failed(self) -> None:
        """Some buckets were reduced and some not. Only one gradient is left, to be seen cleared."""
        params = [param for bucket in self.engine.order for param in bucket.params]
        with _torch.as_plain_tensors():
            for param in params:
                param.grad = None
            smallest = min(params, key=Tensor.numel)
            smallest.grad = left = torch.zeros_like(smallest, dtype=smallest.grad_dtype)
        self._after_failure = smallest, left

    # What the user has done

    def _notice(self) -> list[Slot]:
        """Forget the gradients that were cleared or replaced. Return those that are now whole
        tensors of this rank's own."""
        assigned = []
        with _torch.as_plain_tensors(), torch.no_grad():
            if self._after_failure is not None:
                self._recover(*self._after_failure)
            for bucket in self.engine.order:
                shown = self.shown.setdefault(bucket, [None] * len(bucket.slots))
                if changed := self._changed(bucket, shown):
                    slots = [bucket.slots[index] for index in changed]
                    for index in changed:
                        shown[index] = None
                    self.forget(bucket, slots)
                    replaced = [s for s in slots if s.param.grad is not None]
                    assigned += [slot for slot in replaced if slot not in self.reduced]
        return assigned

    def _changed(self, bucket: Bucket, shown: list[Tensor | None]) -> list[int]:
        grads = map(_grad_of, bucket.params)
        addresses = self._addresses.get(bucket)
        same = list(map(is_, grads, shown))
        if addresses and any(same) and (now := _addresses(shown)) != addresses:  # `.grad.data = `
            same = [kept and a in (0, b) for kept, a, b in zip(same, now, addresses, strict=True)]
        return [] if all(same) else [index for index, kept in enumerate(same) if not kept]

    def forget(self, bucket: Bucket, slots: list[Slot]) -> None:
        self.reduced.difference_update(slots)
        self.unreduced.difference_update(slots)
        bucket.flat_grad = None  # whoever kept a gradient expects it to stay as it is

    def _recover(self, param: Tensor, left: Tensor) -> None:
        engine = self.engine
        if param.grad is left:
            raise Unsupported(
                "the last backward() failed part-way and left half-reduced gradients, which "
                "zeroing in place does not undo: on every rank, call "
                "model.zero_grad(set_to_none=True)"
            )
        while engine.in_flight:
            engine.in_flight.popleft()[1].wait()
        self._after_failure, self.shown = None, {}
        for bucket in engine.order:
            self.forget(bucket, bucket.slots)

    def _check_assigned(self, assigned: list[Slot]) -> None:
        for slot in assigned:
            nodes = self.engine.nodes[slot.bucket]
            if slot.param.requires_grad and _torch.accumulating_node(slot.param) not in nodes:
                raise Unsupported(
                    f"{slot.name} was cast or moved after the model was wrapped, which removed "
                    "our hooks: make the change first, then wrap the model"
                )
        grads = [slot.param.grad for slot in assigned]
        sums = (checksum(g) if g is not None and _torch.version(g) else 0 for g in grads)
        if disagreements([sum(sums) % 2**31], self.engine.mesh.comm, "checking assigned gradients"):
            raise Unsupported(
                "gradients that were assigned to .grad were then changed in place, as clipping "
                "does, before they were averaged over ranks: clip with dp.clip_grad_norm_, or "
                "assign clones once you are done with them"
            )


def _addresses(grads: list[Tensor | None]) -> list[int]:
    return [0 if grad is None else grad.data_ptr() for grad in grads]
