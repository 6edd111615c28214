"""What `.grad` is from stage 1 on, when no rank has a parameter's whole mean gradient.

Leaving `.grad` as None would make stock code clip, unscale and clear nothing, in silence. This
stand-in does element-wise operations piece by piece and whole-tensor reductions with the other
ranks, and refuses the rest by name.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, Protocol

import torch
from torch import Tensor

from dpcourse import _torch
from dpcourse.errors import Unsupported
from dpcourse.parallel.interop.reductions import REDUCTIONS, reduce_pieces
from dpcourse.parallel.layout import Sharding, Slot
from dpcourse.parallel.mesh import Mesh

_LINEAR = {"zero_", "mul_", "div_", "neg_"}  # by a number, these commute with the mean over ranks
# Element-wise, though torch does not tag them so.
_POINTWISE = {"zero", "fill", "copy", "clone", "_to_copy", "masked_fill", "where", "floor_divide"}


class Home(Protocol):
    """The bucket that holds the values."""

    sharding: Sharding
    mesh: Mesh
    dtype: torch.dtype
    whole: Tensor | None
    reduced: set[Slot]
    unreduced: set[Slot]
    times_cleared: Counter[Slot]

    def mean(self, slot: Slot) -> Tensor: ...


class ShardedGrad(Tensor):
    """Has the parameter's shape and no memory. Its values are in the bucket or, if it is the
    result of an operation, in a `piece` of its own."""

    # Weak, because Python's collector cannot see a cycle that runs through `.grad`.
    home: weakref.ref[Home]
    slot: weakref.ref[Slot]
    times_cleared: int
    piece: Tensor | None

    __torch_function__ = _torch.DISPATCH_ONLY

    def __new__(cls, home: Home, slot: Slot, piece: Tensor | None = None) -> ShardedGrad:
        dtype, device = home.dtype if piece is None else piece.dtype, home.sharding.device
        grad = _torch.without_memory(cls, slot.shape, slot.strides, dtype=dtype, device=device)
        grad.home, grad.slot, grad.piece = weakref.ref(home), weakref.ref(slot), piece
        grad.times_cleared = home.times_cleared[slot]
        return grad

    def stands_for(self, slot: Slot) -> bool:
        home = self.home()
        is_current = home is not None and self.times_cleared == home.times_cleared[slot]
        return self.piece is None and self.slot() is slot and is_current

    def become_the_mean(self, of: Slot) -> None:
        """It has been assigned to `.grad`."""
        home, slot = self.place()
        if slot is not of:
            raise self.refusal(f"{of.name}.grad = ")
        home.mean(slot).copy_(self.parts()[0])
        home.reduced.add(slot)
        self.piece, self.times_cleared = None, home.times_cleared[slot]

    def place(self) -> tuple[Home, Slot]:
        home, slot = self.home(), self.slot()
        if home is None or slot is None or (self.piece is None and not self.stands_for(slot)):
            raise Unsupported(
                "from stage 1 on, a gradient is gone once it is cleared or replaced: "
                "keep a `.clone()` of it"
            )
        return home, slot

    def parts(self, linear: bool = False) -> list[Tensor]:
        """The tensors on this rank that make it up. Unless `linear`, that is one: its piece."""
        home, slot = self.place()
        if self.piece is not None:
            return [self.piece]
        parts = [home.mean(slot)] if slot in home.reduced else []
        if slot in home.unreduced and linear:
            return parts if home.whole is None else [*parts, slot.view(home.whole)]
        if slot in home.unreduced:
            raise Unsupported(
                f"the gradient of {slot.name} is not reduced yet: "
                "use it after a backward() outside no_sync() has returned"
            )
        return parts

    def refusal(self, operation: str) -> Unsupported:
        return Unsupported(
            f"from stage 1 on, the gradient of {self.place()[1].name} is sharded, so "
            f"`{operation}` cannot use it. Element-wise operations work, and all ranks together "
            "can reduce it to one number; for anything else use stage 0"
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value) if isinstance(value, ShardedGrad) else self._replace_with(value)

    def _replace_with(self, value: Tensor) -> None:
        _, slot = self.place()
        if slot.param.grad is not self:
            raise self.refusal(".data = ")
        slot.param.grad = value.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGrad(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def tolist(self) -> Any:
        raise self.refusal("tolist")

    def numpy(self, *, force: bool = False) -> Any:
        raise self.refusal("numpy")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()  # torch's would copy our attributes, and so stand for the same values

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self.refusal("pickle")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, (first, *rest), kwargs = func.overloadpacket.__name__, args, kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, first, *rest)
        if name.startswith("_foreach_"):
            return _one_at_a_time(name.removeprefix("_foreach_"), first, rest, kwargs)
        grad = next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        home, slot = grad.place()
        if name in ("detach", "alias"):
            return cls(home, slot, grad.piece)
        if name.endswith("_like"):
            return func(
                torch.empty(grad.shape, dtype=grad.dtype, device=grad.device), *rest, **kwargs
            )
        if torch.Tag.pointwise in func.tags or name.removesuffix("_") in _POINTWISE:
            return _elementwise(func, name, grad, args, kwargs)
        options = dict(zip(_torch.argument_names(func)[1:], rest, strict=False)) | kwargs
        dims = options.get("dim")
        over_all = dims in (None, []) or (isinstance(dims, list) and len(dims) == grad.dim())
        if name in REDUCTIONS and over_all and not options.get("keepdim") and grad is first:
            label = f"{slot.name}.grad, whose `{name}` needs every rank"
            return reduce_pieces(
                name, grad.parts()[0], slot.numel, options, home.mesh.shards, label
            )
        raise grad.refusal(name)


def _elementwise(func: Any, name: str, grad: ShardedGrad, args: Any, kwargs: Any) -> Any:
    (home, slot), (first, *rest) = grad.place(), args
    in_place = name.endswith("_")
    leaves_device = kwargs.get("device") not in (None, grad.device)
    if leaves_device or "out" in kwargs or (in_place and first is not grad):
        raise grad.refusal(name)
    by_numbers = all(not isinstance(arg, Tensor) or _is_number(arg) for arg in rest)
    if (name in _LINEAR and by_numbers and not kwargs) or (name, rest) == ("fill_", [0]):
        for part in grad.parts(linear=True):
            func(part, *rest)
        return grad

    def own_piece(operand: Tensor) -> Tensor:
        if isinstance(operand, ShardedGrad) and operand.place()[1] is slot:
            return operand.parts()[0]
        fits = torch.broadcast_shapes(operand.shape, slot.shape) == slot.shape
        if isinstance(operand, ShardedGrad) or not fits:
            raise grad.refusal(name)
        is_scalar = _is_number(operand) and slot.shape  # which promotes as a number does
        return operand if is_scalar else home.sharding.piece_of(slot, operand.expand(slot.shape))

    pieces, options = _torch.tree_map_only(Tensor, own_piece, (args, kwargs))
    options.pop("memory_format", None)
    result = func(*pieces, **options)
    if in_place:
        return grad
    return _torch.tree_map_only(Tensor, lambda piece: ShardedGrad(home, slot, piece), result)


def _is_number(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and not isinstance(tensor, ShardedGrad)


def _unscale(func: Any, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's check, agreed between ranks so that all skip the step or none does."""
    parts = [p for g in grads for p in (g.parts() if isinstance(g, ShardedGrad) else [g])]
    func(parts, found_inf, inverse_scale)
    comm = next(g for g in grads if isinstance(g, ShardedGrad)).place()[0].mesh.comm
    comm.sum_on_device(found_inf, "GradScaler's overflow check")
    found_inf.clamp_(max=1)


def _one_at_a_time(name: str, tensors: list[Tensor], rest: list[Any], kwargs: Any) -> Any:
    operator = getattr(torch.ops.aten, "linalg_vector_norm" if name == "norm" else name)
    results = [
        operator(tensor, *(arg[i] if isinstance(arg, list) else arg for arg in rest), **kwargs)
        for i, tensor in enumerate(tensors)
    ]
    return None if name.endswith("_") else results
