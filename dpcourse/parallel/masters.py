"""Master weights: the copy that the optimizer updates, apart from the copy that computes.

Mixed precision needs them because a 16-bit weight loses small updates. ZeRO needs them because a
rank updates only its own chunk of the flat buffer. With stage 0's shard group of one, the chunk
is the whole buffer.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dpcourse.comm.queue import Handle
from dpcourse.errors import Unsupported
from dpcourse.parallel.ddp import Bucket
from dpcourse.parallel.layout import Slot


class MasterBucket(Bucket):
    weights: Tensor | None  # whole and in the compute dtype; the parameters are views of it
    weight_shard: Tensor  # this rank's chunk of `weights`
    master_shard: Tensor  # the same tensor, unless the two dtypes differ

    def _keep_weights(self, flat: Tensor) -> None:
        layout, shards = self.layout, self.topology.shards
        self.start = shards.rank * self.numel // shards.size
        self.weights = flat.to(layout.compute_dtype)
        self.weight_shard = self.master_shard = self._own_weights(self.weights)
        if layout.master_dtype != layout.compute_dtype:
            self.master_shard = shards.own_chunk(flat).to(layout.master_dtype, copy=True)
        self._masters = {slot: self.piece(slot, self.master_shard).data for slot in self.slots}
        for slot in self.slots:
            vars(self._masters[slot]).update(vars(slot.param))  # an optimizer may read these
            slot.param.grad = None
            slot.param.data = slot.view(self.weights)
            if layout.trainable and self.grad_dtype != layout.compute_dtype:
                slot.param.grad_dtype = self.grad_dtype

    def _own_weights(self, weights: Tensor) -> Tensor:
        return self.topology.shards.own_chunk(weights)

    def own_range(self, slot: Slot) -> range:
        """Which elements of `slot.flatten(parameter)` are this rank's. It may be none."""
        first, end = self.start - slot.offset, self.start + self.weight_shard.numel() - slot.offset
        return range(slot.numel)[max(first, 0) : max(end, 0)]

    def piece(self, slot: Slot, shard: Tensor) -> Tensor:
        """The parameter's part of a shard: a run of elements, or at stage 0 all, in its shape."""
        return slot.view(shard)

    def piece_of(self, slot: Slot, whole: Tensor) -> Tensor:
        """This rank's part of a tensor shaped like the parameter."""
        return whole

    def master(self, slot: Slot) -> Tensor:
        return self._masters[slot]

    def load(self, slot: Slot, whole: Tensor) -> None:
        whole = whole.detach().to(self.master_shard.dtype)
        piece = self.piece_of(slot, whole)
        self.master(slot).copy_(piece)
        self.piece(slot, self.weight_shard).copy_(piece)
        if self.weights is not None:
            slot.view(self.weights).copy_(whole)

    def full_weights(self) -> list[Tensor]:
        self.adopt_edits()
        flat = self.allocate(self.master_shard.dtype)
        self._gather(self.master_shard, flat)
        return [slot.view(flat) for slot in self.slots]

    def adopt_edits(self) -> None:
        self._collect_weights()
        if self.master_shard is not self.weight_shard:
            # A weight that is no longer its master, rounded, was set by the user.
            untouched = self.master_shard.to(self.weight_shard.dtype) == self.weight_shard
            torch.where(untouched, self.master_shard, self.weight_shard, out=self.master_shard)

    def _collect_weights(self) -> None:
        """Bring back any parameter that `param.data = ...` has pointed elsewhere."""
        assert self.weights is not None
        for slot in self.slots:
            if not slot.lies_at(slot.param, self.weights):
                param, home = slot.param, slot.view(self.weights)
                if (param.shape, param.dtype) != (home.shape, home.dtype):
                    raise Unsupported(
                        f"{slot.name} changed shape or dtype after the model was wrapped: "
                        "change it first, then call dp.parallelize"
                    )
                param.data = home.copy_(param.detach())

    def publish(self) -> Handle[None] | None:
        """Start turning every rank's updated masters into this rank's weights."""
        return self.comm.submit(self._gather, self.master_shard, self.weights)

    def _gather(self, shard: Tensor, flat: Tensor) -> None:
        own = self.topology.shards.own_chunk(flat)
        if own.data_ptr() != shard.data_ptr():
            own.copy_(shard)
        self.topology.shards.all_gather(flat, self.label)
