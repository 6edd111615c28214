"""Stage 0: every rank holds everything, and gradients are averaged a bucket at a time.

A bucket's gradients live end to end in one flat buffer, and each `.grad` is a view of it. The
later stages are subclasses that change where the gradients and the weights are kept.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dpcourse.comm.queue import Handle
from dpcourse.parallel.backward import other_views
from dpcourse.parallel.layout import Layout, Slot, round_up
from dpcourse.parallel.topology import Topology


class Bucket:
    frees_gradients = False

    def __init__(self, layout: Layout, topology: Topology, grad_dtype: torch.dtype) -> None:
        self.layout, self.topology, self.grad_dtype = layout, topology, grad_dtype
        self.slots, self.label = layout.slots, layout.label
        self.comm = topology.everyone.comm
        self.numel = round_up(layout.numel, topology.shards.size)
        self.grads: Tensor | None = None
        first = self.pack([slot.param.detach() for slot in self.slots], layout.dtype)
        topology.everyone.broadcast(first, self.label)
        self._keep_weights(first)

    def allocate(self, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # it may outlive an evaluation
            return torch.empty(self.numel, dtype=dtype, device=self.comm.device)

    def pack(self, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        flat = self.allocate(dtype).zero_()
        for slot, tensor in zip(self.slots, tensors, strict=True):
            slot.view(flat).copy_(tensor)
        return flat

    # Weights

    def _keep_weights(self, flat: Tensor) -> None:
        for slot in self.slots:
            self.load(slot, slot.view(flat))

    def load(self, slot: Slot, whole: Tensor) -> None:
        """Set a parameter from its whole value, which must be the same on every rank."""
        slot.param.data.copy_(whole)

    def full_weights(self) -> list[Tensor]:
        """Each parameter's whole value at full precision, to be read at once. Collective."""
        return [slot.param.detach() for slot in self.slots]

    def master(self, slot: Slot) -> Tensor:
        """What this rank's optimizer updates for the parameter."""
        return slot.param.detach()

    def adopt_edits(self) -> None:
        """Carry changes made to the model's parameters over to the masters."""

    def pin(self) -> None:
        """Keep the whole weights in the model's parameters until `unpin`."""

    def unpin(self) -> None:
        """Undo one `pin`."""

    # Gradients

    def gradient(self, slot: Slot) -> Tensor:
        """The reduced gradient of `master(slot)`."""
        assert self.grads is not None
        return slot.view(self.grads)

    def holds(self, slot: Slot) -> bool:
        """Whether `.grad` is still ours, and was neither cleared nor replaced."""
        grad = slot.param.grad
        if grad is None or self.grads is None:
            return False
        return slot.lies_at(grad, self.grads)

    def before_backward(self) -> None:
        # Whoever kept a gradient and then cleared `.grad` expects their tensor to stay as it is.
        if self.grads is not None and other_views(self.grads) > sum(map(self.holds, self.slots)):
            self.grads = None

    def before_gradient(self, slot: Slot) -> None:
        """Autograd is about to add to `.grad`."""

    def take_gradient(self, slot: Slot) -> None:
        """Move `.grad` into the flat buffer, unless autograd has added to it there."""
        if not self.holds(slot):
            assert slot.param.grad is not None
            slot.view(self._open_gradients()).copy_(slot.param.grad)
            self._show_gradient(slot)
        slot.unreduced = True

    def _open_gradients(self) -> Tensor:
        if self.grads is None:
            self.grads = self.allocate(self.grad_dtype)
        return self.grads

    def start_reduction(self) -> Handle[None]:
        grads = self._open_gradients()
        for slot in self.slots:
            if slot.param.grad is None:
                slot.view(grads).zero_()
            elif (
                not slot.unreduced
            ):  # an earlier mean is the same on all ranks, so averaging it again keeps it
                self.take_gradient(slot)
        return self.comm.submit(self._reduce, grads)

    def _reduce(self, grads: Tensor) -> None:
        self.topology.everyone.all_reduce(grads, self.label, self._divide_early(grads))

    def _divide_early(self, grads: Tensor) -> int:
        """What is left to divide the sum by. That is cheaper, but in FP16 the sum may overflow."""
        if grads.dtype != torch.float16:
            return self.comm.size
        grads.div_(self.comm.size)
        return 1

    def finish_reduction(self, slot: Slot, used_anywhere: bool) -> None:
        slot.unreduced = False
        slot.reduced |= used_anywhere
        if slot.reduced and slot.param.grad is None:
            self._show_gradient(slot)

    def _show_gradient(self, slot: Slot) -> None:
        slot.param.grad = self.gradient(slot).data  # `detach_` refuses an autograd view
