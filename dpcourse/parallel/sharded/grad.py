"""A `.grad` for every parameter from stage 1 on, when no rank has a whole mean gradient.

The core leaves `.grad` as None, and stock code would clip, unscale and clear nothing, in silence.
So between passes each holds a stand-in, which is made once.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpcourse import _torch
from dpcourse.core.bucket import Bucket, Slot
from dpcourse.core.ddp import DDP
from dpcourse.errors import Unsupported
from dpcourse.parallel.autograd.gradients import Gradients
from dpcourse.parallel.autograd.unused import Unused
from dpcourse.parallel.sharded import pieces
from dpcourse.parallel.sharded.reductions import from_each_rank, norms_of
from dpcourse.parallel.sharded.tensor import ShardedTensor, is_number, piece_for


class ShardedGrad(ShardedTensor):
    # Weak, because Python's collector cannot see a cycle that runs through `.grad`.
    layer: weakref.ref[ShardedGrads]
    weak_slot: weakref.ref[Slot]
    origin: ShardedGrad | None = None  # of an alias, such as `.data`
    is_gone = False

    @property
    def slot(self) -> Slot:
        if (slot := self.weak_slot()) is None or self.source.is_gone:
            raise Unsupported(
                "from stage 1 on, a gradient is gone once it is cleared or replaced: "
                "keep a `.clone()` of it"
            )
        return slot

    @slot.setter
    def slot(self, slot: Slot) -> None:
        self.weak_slot = weakref.ref(slot)

    def with_piece(self, piece: Tensor | None) -> ShardedGrad:
        made = self.shaped_like(self.slot, self.dtype if piece is None else piece.dtype, piece)
        made.layer, made.origin = self.layer, self.source if piece is None else None
        return made

    @property
    def source(self) -> ShardedGrad:
        return self if self.origin is None else self.origin

    def describe(self) -> str:
        return f"the gradient of {self.slot.name}"

    def parts(self, linear: bool = False) -> list[Tensor]:
        slot, layer = self.slot, self.layer()
        assert layer is not None
        return layer.parts(slot, linear) if self.piece is None else [self.piece]

    def changed(self, parts: list[Tensor]) -> None:
        layer = self.layer()
        if self.piece is None and layer is not None and self.slot in layer.reduced:
            self.note_edit()

    def assign_data(self, value: Tensor) -> None:
        if isinstance(value, ShardedGrad):
            super().assign_data(value)
        elif self.slot.param.grad is self:
            self.slot.param.grad = value.detach()
        else:
            raise self.refusal(".data = ")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, (first, *rest) = func.overloadpacket.__name__, args
        if name == "add_" and type(first) is cls and _torch.is_accumulating(first.slot.param):
            return _before_first_gradient(first, rest[0])
        is_by_number = len(rest) == 1 and is_number(rest[0]) and not kwargs
        if name == "_foreach_norm" and (found := _means(first)):
            layer, slots = found
            return layer.norms(slots, *rest, **kwargs or {})
        if name == "_foreach_mul_" and is_by_number and (found := _means(first)):
            layer, slots = found
            return func(layer.means(slots), *rest)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _before_first_gradient(stand_in: ShardedGrad, gradient: Tensor) -> Tensor:
    """The engine hears of a backward pass only after its first gradient has been added."""
    slot = stand_in.slot
    slot.bucket.engine.pre_backward()
    with _torch.as_plain_tensors():
        local = slot.param.grad
        slot.param.grad = gradient.clone() if local is None else local.add_(gradient)
    return stand_in


def _means(grads: Sequence[Any]) -> tuple[ShardedGrads, list[Slot]] | None:
    """Stock clipping passes all of a model's gradients in a list. Is this such a one?"""
    if {*map(type, grads)} != {ShardedGrad} or (layer := grads[0].layer()) is None:
        return None
    slots = [grad.weak_slot() for grad in grads]
    is_plain = [layer.stand_ins.get(slot) is grad for slot, grad in zip(slots, grads, strict=True)]
    is_mean = layer.reduced.issuperset(slots) and layer.unreduced.isdisjoint(slots)
    return (layer, slots) if all(is_plain) and is_mean else None


class ShardedGrads(Gradients):
    def __init__(self, engine: DDP, unused: Unused) -> None:
        super().__init__(engine, unused)
        self.stand_ins: dict[Slot, ShardedGrad] = {}
        self._local: dict[Slot, Tensor] = {}  # this rank's own, from under `no_sync`
        _torch.allow_in_foreach(ShardedGrad)

    def mean(self, slot: Slot) -> Tensor:
        self.wait(slot.bucket)
        assert slot.bucket.grad_shard is not None
        return pieces.piece(slot, slot.bucket.grad_shard)

    def buffer(self, bucket: Bucket) -> Tensor | None:
        self.wait(bucket)
        return bucket.grad_shard

    def parts(self, slot: Slot, linear: bool) -> list[Tensor]:
        parts = [self.mean(slot)] if slot in self.reduced else []
        if slot in self.unreduced and not linear:
            raise Unsupported(
                f"the gradient of {slot.name} is not reduced yet: "
                "use it after a backward() outside no_sync() has returned"
            )
        return [*parts, self._local[slot]] if slot in self.unreduced else parts

    def norms(self, slots: list[Slot], order: float = 2, dtype: Any = None) -> list[Tensor]:
        """Each one's norm, in one collective for all."""
        piece_of: dict[Slot, Tensor] = {}
        for bucket in {slot.bucket for slot in slots}:
            shard = self.buffer(bucket)
            assert shard is not None
            piece_of |= pieces.by_slot(bucket, shard)
        own = [piece_of[slot] for slot in slots]
        label = "the gradients, whose norms need every rank"
        mesh = self.engine.mesh
        everyones = from_each_rank(norms_of(own, order, mesh.comm.device), mesh.shards, label)
        norms = torch.linalg.vector_norm(everyones, order, dim=0)
        return list(norms.to(dtype or own[0].dtype).unbind())

    # Around a backward pass

    def before_pass(self) -> None:
        """Autograd must find in `.grad` only what is this rank's own."""
        for bucket, shown in self.shown.items():
            for slot, grad in zip(bucket.slots, shown, strict=True):
                if grad is not None:
                    slot.param.grad = self._local.pop(slot, None)
            if (mean := self.buffer(bucket)) is not None and _torch.base_of(mean) is not None:
                bucket.grad_shard = mean.clone()  # or stage 1 would hold two whole gradients

    def after_pass(self, bucket: Bucket) -> list[Tensor | None]:
        if self.engine.requires_gradient_sync:
            self.reduced.update(self.unused.used.intersection(bucket.slots))
        else:
            own = {slot: slot.param.grad for slot in bucket.slots if slot.param.grad is not None}
            self._local |= own
            self.unreduced.update(own)
        shown: list[Tensor | None] = []
        for slot in bucket.slots:
            if slot in self.reduced or slot in self.unreduced:
                slot.param.grad = (
                    self.stand_ins[slot] if slot in self.stand_ins else self._new(slot)
                )
            shown.append(slot.param.grad)
        return shown

    def _new(self, slot: Slot) -> ShardedGrad:
        self.stand_ins[slot] = grad = ShardedGrad.shaped_like(slot, slot.bucket.grad_dtype, None)
        grad.layer = weakref.ref(self)
        return grad

    # What the user has done

    def forget(self, bucket: Bucket, slots: list[Slot]) -> None:
        computed = [  # from other sharded tensors, whose values are about to go
            (slot, grad, piece_for(slot, grad).clone())
            for slot in slots
            if isinstance(grad := slot.param.grad, ShardedTensor)
        ]
        super().forget(bucket, slots)
        if self.buffer(bucket) is not None and self.reduced.isdisjoint(bucket.slots):
            bucket.grad_shard = None
        for slot in slots:
            self._local.pop(slot, None)
            if bucket.grad_shard is not None:
                self.mean(slot).zero_()
            # One that the user has kept must not come to stand for the next gradient.
            if slot in self.stand_ins and sys.getrefcount(self.stand_ins[slot]) > 2:
                self.stand_ins.pop(slot).is_gone = True
        for slot, grad, value in computed:
            self._become_mean(slot, grad, value)

    def _become_mean(self, slot: Slot, grad: ShardedTensor, value: Tensor) -> None:
        """What was computed from sharded tensors is the same on all ranks, and needs no mean."""
        bucket = slot.bucket
        if bucket.grad_shard is None:
            bucket.grad_shard = torch.zeros_like(bucket.param_shard, dtype=bucket.grad_dtype)
        self.mean(slot).copy_(value)
        self.reduced.add(slot)
        if isinstance(grad, ShardedGrad) and grad.weak_slot() is slot:
            grad.piece, grad.origin, grad.is_gone, self.stand_ins[slot] = None, None, False, grad
        else:
            slot.param.grad = self._new(slot)
        self.shown[bucket][bucket.slots.index(slot)] = slot.param.grad
