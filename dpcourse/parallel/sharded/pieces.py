"""A parameter's *piece* is its part of this rank's shard: a run of elements, which may be empty.

At stage 0 nothing is sharded, and the piece is the whole parameter in its own shape.
"""

from __future__ import annotations

from torch import Tensor

from dpcourse.comm.mesh import Mesh
from dpcourse.core.bucket import Bucket, Slot


def mesh_of(slot: Slot) -> Mesh:
    mesh: Mesh = slot.bucket.engine.mesh
    return mesh


def is_sharded(slot: Slot) -> bool:
    return bool(slot.bucket.engine.stage)


def view(slot: Slot, flat: Tensor) -> Tensor:
    return flat.as_strided(slot.shape, slot.strides, int(flat.storage_offset()) + slot.start)


def lies_at(slot: Slot, tensor: Tensor, flat: Tensor) -> bool:
    """Whether `tensor` is `view(slot, flat)`. Any empty tensor may as well be."""
    start = flat.data_ptr() + slot.start * flat.itemsize
    is_there = tensor.data_ptr() == start and tensor.stride() == slot.strides
    return tensor.shape == slot.shape and (is_there or not tensor.numel())


def flatten(slot: Slot, whole: Tensor) -> Tensor:
    """The elements of a tensor shaped like the parameter, in the flat buffer's order."""
    slowest_first = sorted(range(len(slot.shape)), key=lambda axis: -slot.strides[axis])
    return whole.permute(slowest_first).reshape(-1)


def ranges(slot: Slot) -> list[range]:
    """Which elements of the flattened parameter each rank has."""
    return [_range(slot, rank) for rank in range(mesh_of(slot).size)]


def own_range(slot: Slot) -> range:
    return _range(slot, mesh_of(slot).rank)


def piece(slot: Slot, shard: Tensor) -> Tensor:
    if not is_sharded(slot):
        return view(slot, shard)
    first = mesh_of(slot).rank * len(shard)
    return shard[max(slot.start - first, 0) : max(slot.stop - first, 0)]


def by_slot(bucket: Bucket, shard: Tensor) -> dict[Slot, Tensor]:
    """Each one's `piece`, from stage 1 on. On many ranks most are empty, and cost nothing."""
    first, length, empty = bucket.engine.mesh.rank * len(shard), len(shard), shard[:0]
    return dict.fromkeys(bucket.slots, empty) | {
        slot: shard[max(slot.start - first, 0) : slot.stop - first]
        for slot in bucket.slots
        if first < slot.stop and slot.start < first + length
    }


def piece_of(slot: Slot, whole: Tensor) -> Tensor:
    """The same elements, of a tensor shaped like the parameter."""
    own = own_range(slot)
    return flatten(slot, whole)[own.start : own.stop] if is_sharded(slot) else whole


def _range(slot: Slot, rank: int) -> range:
    length = slot.bucket.numel // mesh_of(slot).size
    first = rank * length - slot.start
    return range(slot.stop - slot.start)[max(first, 0) : max(first + length, 0)]
