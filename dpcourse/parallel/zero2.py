"""Stage 2: a bucket's whole gradient lives only until its reduce-scatter has finished."""

from __future__ import annotations

from torch import Tensor

from dpcourse.comm.queue import Handle
from dpcourse.parallel.layout import Slot
from dpcourse.parallel.zero1 import Zero1Bucket


class Zero2Bucket(Zero1Bucket):
    frees_gradients = True
    grad_shard: Tensor | None = None

    def gradient(self, slot: Slot) -> Tensor:
        assert self.grad_shard is not None
        return self.piece(slot, self.grad_shard)

    def start_reduction(self) -> Handle[None]:
        # From here only the handle holds the whole gradient, so waiting for it frees the memory.
        grads, self.grads = self._complete_gradients(), None
        if self.grad_shard is None:
            self.grad_shard = grads.new_empty(len(self.weight_shard))
        if not any(slot.reduced for slot in self.slots):
            return self.comm.submit(self._reduce, grads, self.grad_shard)
        for slot in self.slots:
            if not slot.reduced:
                self.gradient(slot).zero_()
        return self.comm.submit(self._reduce_and_add, grads, self.grad_shard)

    def _reduce_and_add(self, grads: Tensor, earlier: Tensor) -> None:
        self._reduce(grads)
        earlier.add_(self.topology.shards.own_chunk(grads))
