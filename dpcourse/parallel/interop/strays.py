"""Parameters that `param.data = ...` has pointed away from their place in the flat buffer."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from dpcourse import _torch
from dpcourse.accelerator.census import live_tensors
from dpcourse.errors import Unsupported
from dpcourse.parallel.layout import Slot


def find(slots: Iterable[Slot], whole: Tensor) -> list[Slot]:
    strays = [slot for slot in slots if not slot.lies_at(slot.param, whole)]
    for slot in strays:
        param = slot.param
        if (param.shape, param.dtype) != (slot.shape, whole.dtype):
            raise Unsupported(
                f"{slot.name} changed shape or dtype after the model was wrapped: "
                "change it first, then call dp.parallelize"
            )
        if param.untyped_storage() is whole.untyped_storage() and not _within(param, slot, whole):
            raise Unsupported(
                f"{slot.name} was pointed at another parameter's memory: "
                "tie weights before wrapping, by giving both modules the same parameter"
            )
    return strays


def copy_home(strays: list[Slot], whole: Tensor, ours: list[Tensor]) -> None:
    """`ours` are all the other tensors that lie in `whole` by design.

    Any more are the user's. They may have kept a stray's old values, to point it back at later, so
    those are moved to memory of their own first.
    """
    if _torch.other_views(whole) > len(ours):
        known, storage = {id(whole), *map(id, ours)}, whole.untyped_storage()
        with _torch.as_plain_tensors():
            views = [t for t in live_tensors() if id(t) not in known and _is_in(t, storage)]
            for slot in strays:
                old = whole[slot.offset : slot.offset + slot.numel].clone()
                for view in (view for view in views if _within(view, slot, whole)):
                    offset = view.storage_offset() - whole.storage_offset() - slot.offset
                    view.data = old.as_strided(view.shape, view.stride(), offset)
    for slot in strays:
        slot.view(whole).copy_(slot.param.data)


def _is_in(tensor: Tensor, storage: object) -> bool:
    return _torch.has_storage(tensor) and tensor.untyped_storage() is storage


def _within(view: Tensor, slot: Slot, whole: Tensor) -> bool:
    first = (view.data_ptr() - whole.data_ptr()) // whole.itemsize - slot.offset
    return view.dtype == whole.dtype and 0 <= first <= slot.numel - view.numel()
