"""What `.grad` is from stage 1 on, when no rank has a parameter's whole mean gradient.

Leaving `.grad` as None would make stock code clip, unscale and clear nothing, in silence. This
stand-in does what makes sense shard by shard, and refuses the rest by name.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dpcourse.comm.collectives import Collectives
from dpcourse.errors import Unsupported
from dpcourse.parallel.layout import Slot

if TYPE_CHECKING:
    from dpcourse.parallel.zero1 import Zero1Bucket

_LINEAR = {"zero_", "mul_", "div_", "neg_"}  # these commute with the mean over ranks
_ELEMENTWISE = _LINEAR | {"clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "fill_"}


class ShardedGrad(Tensor):
    """Has the parameter's shape and no memory. Its values are in the bucket."""

    # Weak, because Python's collector cannot see a cycle that runs through `.grad`.
    _bucket: weakref.ref[Zero1Bucket]
    _slot: weakref.ref[Slot]
    _generation: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, bucket: Zero1Bucket, slot: Slot) -> ShardedGrad:
        grad = Tensor._make_wrapper_subclass(
            cls, slot.shape, slot.strides, dtype=bucket.grad_dtype, device=bucket.comm.device
        )
        grad._bucket, grad._slot = weakref.ref(bucket), weakref.ref(slot)
        grad._generation = slot.generation
        return grad

    def stands_for(self, slot: Slot) -> bool:
        return self._slot() is slot and self._generation == slot.generation

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGrad(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def _place(self) -> tuple[Zero1Bucket, Slot]:
        bucket, slot = self._bucket(), self._slot()
        if bucket is None or slot is None or not self.stands_for(slot):
            raise Unsupported(
                "from stage 1 on, a gradient cannot be kept once it is cleared: use stage 0"
            )
        return bucket, slot

    def _parts(self, linear: bool = False) -> list[Tensor]:
        """The tensors on this rank that make up the gradient."""
        bucket, slot = self._place()
        parts = [bucket.gradient(slot)] if slot.reduced else []
        if slot.unreduced:
            if not linear or bucket.grads is None:
                raise Unsupported(
                    f"the gradient of {slot.name} is not reduced yet: "
                    "use it after a backward() outside no_sync() has returned"
                )
            parts.append(slot.view(bucket.grads))
        return parts

    def _refusal(self, operation: str) -> Unsupported:
        return Unsupported(
            f"from stage 1 on, the gradient of {self._place()[1].name} is sharded, so "
            f"`{operation}` cannot use it. It can be cleared, scaled or clamped in place, and all "
            "ranks together can take its norm; for anything else use stage 0"
        )

    def tolist(self) -> Any:
        raise self._refusal("tolist")

    def numpy(self, *, force: bool = False) -> Any:
        raise self._refusal("numpy")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._refusal("pickle")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, (first, *rest), kwargs = func.overloadpacket.__name__, args, kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, first, *rest)
        if name.startswith("_foreach_"):
            return _one_at_a_time(name.removeprefix("_foreach_"), first, rest, kwargs)
        if isinstance(first, cls):
            if name in ("detach", "alias"):
                return cls(*first._place())
            if name == "zeros_like":
                return torch.zeros_like(
                    torch.empty(first.shape, dtype=first.dtype, device=first.device), **kwargs
                )
            if name == "linalg_vector_norm" and (len(rest) < 2 or rest[1] is None):
                bucket, slot = first._place()
                order, label = rest[0] if rest else 2, f"the norm of {slot.name}.grad"
                norm = sharded_norm(first._parts(), order, bucket.topology.shards, label)
                return norm.to(kwargs.get("dtype") or first.dtype)
            scalars = all(not isinstance(arg, Tensor) or arg.dim() == 0 for arg in rest)
            if name in _ELEMENTWISE and scalars:
                for part in first._parts(linear=name in _LINEAR or (name, rest) == ("fill_", [0])):
                    func(part, *rest, **kwargs)
                return first
        raise next(g for g in tree_leaves((args, kwargs)) if isinstance(g, cls))._refusal(name)


def sharded_norm(pieces: Sequence[Tensor], order: float, shards: Collectives, label: str) -> Tensor:
    """The norm of all ranks' pieces together, which is the norm of the ranks' norms."""
    if not order > 0:
        raise ValueError(f"the order of a norm must be positive, not {order!r}")
    norms = torch.zeros(shards.size, dtype=torch.float64, device=shards.comm.device)
    own = [
        torch.linalg.vector_norm(p, order, dtype=torch.promote_types(p.dtype, torch.float32))
        for p in pieces
        if p.numel()
    ]
    if own:
        norms[shards.rank] = torch.linalg.vector_norm(torch.stack(own).double(), order)
    shards.all_gather(norms, label)
    norm: Tensor = torch.linalg.vector_norm(norms, order)
    return norm


def _unscale(func: Any, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's check, agreed between ranks so that all skip the step or none does."""
    parts = [p for g in grads for p in (g._parts() if isinstance(g, ShardedGrad) else [g])]
    func(parts, found_inf, inverse_scale)
    comm = next(g for g in grads if isinstance(g, ShardedGrad))._place()[0].comm
    found_inf.fill_(comm.agree([int(found_inf)], "GradScaler's overflow check")[0])


def _one_at_a_time(name: str, tensors: list[Tensor], rest: list[Any], kwargs: Any) -> Any:
    operator = getattr(torch.ops.aten, "linalg_vector_norm" if name == "norm" else name)
    results = [
        operator(tensor, *(arg[i] if isinstance(arg, list) else arg for arg in rest), **kwargs)
        for i, tensor in enumerate(tensors)
    ]
    return None if name.endswith("_") else results
