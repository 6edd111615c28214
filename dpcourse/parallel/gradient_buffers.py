"""At stages 0 and 1, a bucket's gradient goes into the same buffer and views in every step.

Freeing the buffers and allocating them again, among a pass's small tensors, fragments the CPU's
heap: a rank then holds over a third more than its tensors need. And views cost Python time.
"""

from __future__ import annotations

from torch import Tensor

from dpcourse import _torch
from dpcourse.core.ddp import DDP
from dpcourse.parallel.meta import BucketInPlace


class ReusingBucket(BucketInPlace):
    _buffer: Tensor | None = None
    _views: list[Tensor]
    _addresses: list[int]

    def views(self, flat: Tensor) -> list[Tensor]:
        return self._views if flat is self._buffer else super().views(flat)

    def flatten_grads(self) -> None:
        if self.flat_grad is None:
            if self._buffer is not None and self._is_ours_alone(self._buffer):
                self.zero_gaps(self._buffer)  # scaling by a NaN would have reached them too
            else:
                self.free_buffer()
                self._buffer = self.allocate(self.grad_dtype)
                self._views = super().views(self._buffer)
                self._addresses = [*map(Tensor.data_ptr, self._views)]
            self.flat_grad = self._buffer
        super().flatten_grads()

    def free_buffer(self) -> None:
        self._buffer, self._views = None, []

    def _is_ours_alone(self, buffer: Tensor) -> bool:
        """The user may have kept a gradient or an alias of one, or assigned to its `.data`."""
        return (
            _torch.other_views(buffer) == len(self._views)
            and not _torch.are_held_elsewhere(self._views)
            and [*map(Tensor.data_ptr, self._views)] == self._addresses
        )


def free_buffers_if_accumulating(engine: DDP) -> None:
    """Under `no_sync`, `.grad` will hold a whole gradient itself."""
    for bucket in () if engine.requires_gradient_sync else engine.order:
        if isinstance(bucket, ReusingBucket):
            bucket.free_buffer()
