"""Stage 1: each rank updates one chunk of the weights, so it keeps 1/d of the optimizer's state.

It therefore needs only that chunk of the mean gradient. The all-reduce falls into its two halves:
a reduce-scatter of gradients before the update, and an all-gather of weights after it.
"""

from __future__ import annotations

from torch import Tensor

from dpcourse.comm.queue import Handle
from dpcourse.parallel.layout import Slot
from dpcourse.parallel.masters import MasterBucket
from dpcourse.parallel.sharded_grad import ShardedGrad


class Zero1Bucket(MasterBucket):
    _scattered = False  # only this rank's chunk of `grads` means anything

    def piece(self, slot: Slot, shard: Tensor) -> Tensor:
        first = slot.offset - self.start
        return shard[max(first, 0) : max(first + slot.numel, 0)]

    def piece_of(self, slot: Slot, whole: Tensor) -> Tensor:
        own = self.own_range(slot)
        return slot.flatten(whole)[own.start : own.stop]

    def gradient(self, slot: Slot) -> Tensor:
        assert self.grads is not None
        return self.piece(slot, self.grads[self.start : self.start + self.weight_shard.numel()])

    def holds(self, slot: Slot) -> bool:
        grad = slot.param.grad
        return isinstance(grad, ShardedGrad) and grad.stands_for(slot)

    def before_backward(self) -> None:
        """No view of the buffer is ever handed out, so it can always be used again."""

    def before_gradient(self, slot: Slot) -> None:
        slot.param.grad = None

    def take_gradient(self, slot: Slot) -> None:
        assert slot.param.grad is not None
        total = slot.view(self._open_gradients())
        (total.add_ if slot.unreduced else total.copy_)(slot.param.grad)
        slot.unreduced = True
        self._show_gradient(slot)

    def _show_gradient(self, slot: Slot) -> None:
        slot.param.grad = ShardedGrad(self, slot)

    def _open_gradients(self) -> Tensor:
        grads = super()._open_gradients()
        if self._scattered:
            self._scattered = False
            # Backward is adding to a mean that only its owner has. If the owner contributes it
            # d times over and the others nothing, the next reduction gives the same mean back.
            for slot in self.slots:
                if slot.reduced:
                    mean = self.gradient(slot) * self.topology.shards.size
                    slot.view(grads).zero_()
                    self.gradient(slot).copy_(mean)
                    slot.reduced, slot.unreduced = False, True
        return grads

    def start_reduction(self) -> Handle[None]:
        grads = self._complete_gradients()
        self._scattered = True
        return self.comm.submit(self._reduce, grads)

    def _complete_gradients(self) -> Tensor:
        """The flat gradient, with zeros for the parameters that this rank did not use."""
        grads = self._open_gradients()
        for slot in self.slots:
            if not slot.unreduced:
                slot.view(grads).zero_()
        return grads

    def _reduce(self, grads: Tensor, out: Tensor | None = None) -> None:
        divisor = self._divide_early(grads)
        total = self.topology.shards.reduce_scatter(grads, self.label, out, divisor)
        self.topology.replicas.all_reduce(total, self.label)
