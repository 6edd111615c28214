"""Stage 3: a bucket's whole weights exist only while its unit computes.

This file gathers and releases one bucket; `schedule.py` decides when. Releasing drops a reference
and never resizes a storage, so a view that someone still holds stays valid.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_leaves, tree_map_only

from dpcourse.comm.queue import Handle
from dpcourse.errors import Unsupported
from dpcourse.parallel.backward import accumulating_node, in_backward
from dpcourse.parallel.layout import Slot
from dpcourse.parallel.refusals import refuse_copy
from dpcourse.parallel.zero2 import Zero2Bucket


class Zero3Bucket(Zero2Bucket):
    # Gathers this bucket if a forward or backward pass is running, and says whether it did.
    demand: Callable[[Zero3Bucket], bool] | None = None
    _arriving: tuple[Tensor, Handle[None]] | None = None
    _pins = 0
    attached = False  # the parameters are views of `weights`

    def _own_weights(self, weights: Tensor) -> Tensor:
        return super()._own_weights(weights).clone()

    def _keep_weights(self, flat: Tensor) -> None:
        super()._keep_weights(flat)
        # Autograd still needs each parameter's shape. One element, expanded, has any shape.
        hollow = self.weight_shard.new_full((), torch.nan if flat.is_floating_point() else 0)
        self._hollow = [hollow.expand(slot.shape) for slot in self.slots]
        self._hollow_out()
        self.weights = None

    def start_gather(self, spent: Tensor | None = None) -> bool:
        """Set the weights on their way unless they are, and say whether they will land in `spent`.

        Jobs run in order, so that may be a buffer which an earlier job still uses.
        """
        if self.weights is not None or self._arriving is not None:
            return False
        dtype, numel = self.weight_shard.dtype, self.numel
        if spent is not None and not (spent.dtype == dtype and numel <= len(spent) < 2 * numel):
            spent = None
        flat = self.allocate(dtype) if spent is None else spent[:numel].data
        self._arriving = flat, self.comm.submit(self._gather, self.weight_shard, flat)
        return spent is not None

    def gather(self) -> Tensor:
        """Wait for the whole weights, and point the parameters at them."""
        if self.weights is None:
            self.start_gather()
            self.weights = self._arrived()
        if not self.attached:
            self.attached = True
            with torch.inference_mode(False):
                for slot in self.slots:
                    slot.param.__class__ = nn.Parameter
                    slot.param.data = slot.view(self.weights)
                    del vars(slot.param)["_home"]
        return self.weights

    def detach(self) -> None:
        """Point the parameters away from the whole weights, but keep those for later."""
        if self.attached and not self._pins:
            if not in_backward():
                self._collect_weights()  # forward may have edited them
            self._hollow_out()

    def release(self) -> None:
        if self._arriving is not None:
            self._arrived()  # a buffer in flight must not be freed
        elif not self._pins:
            self.detach()
            self.weights = None

    def pin(self) -> None:
        self.gather()
        self._pins += 1

    def unpin(self) -> None:
        self._pins -= 1
        self.release()

    def load(self, slot: Slot, whole: Tensor) -> None:
        if self._arriving is not None:
            self.release()  # those weights are about to be stale
        super().load(slot, whole)

    def publish(self) -> Handle[None] | None:
        """The next forward gathers the weights anyway, so the step need not."""
        if self.master_shard is not self.weight_shard:
            self.weight_shard.copy_(self.master_shard)
        return super().publish() if self._pins else None

    def _collect_weights(self) -> None:
        if self.attached and self.weights is not None:
            super()._collect_weights()
            self.weight_shard.copy_(self.topology.shards.own_chunk(self.weights))

    def _arrived(self) -> Tensor:
        assert self._arriving is not None
        (flat, handle), self._arriving = self._arriving, None
        handle.wait()
        return flat

    def _hollow_out(self) -> None:
        self.attached = False
        for index, slot in enumerate(self.slots):
            slot.param.data = self._hollow[index]
            slot.param.__class__ = ShardedParameter
            vars(slot.param)["_home"] = weakref.ref(self), index


# What can be asked of a parameter without its values.
_METADATA = frozenset(
    """shape dtype device layout ndim dim ndimension size numel nelement element_size itemsize
    nbytes names get_device __len__ __hash__ __dir__ _version _base _cdata _is_view retains_grad
    _has_compatible_shallow_copy_type
    grad _grad grad_dtype grad_fn requires_grad requires_grad_ output_nr register_hook
    register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    empty_like zeros_like ones_like full_like rand_like randn_like
    new_empty new_zeros new_ones new_full new_tensor""".split()  # noqa: SIM905
)


def _changes_nothing(name: str, func: Any, args: Any, kwargs: Any) -> bool:
    """The calls that `model.to(...)` makes when the model is there already."""
    if name == "data":
        return len(args) == 2 and args[0] is args[1]
    if name not in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16"):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs) is args[0]


def _gradient_edge(param: Tensor) -> GradientEdge:
    return GradientEdge(accumulating_node(param), 0)


class ShardedParameter(nn.Parameter):
    """What a parameter's class is while its values are spread over the ranks.

    A pass that uses it outside its own unit gathers it on the spot. Other uses get an error.
    """

    _home: tuple[weakref.ref[Zero3Bucket], int]

    def _place(self) -> tuple[Zero3Bucket, Slot]:
        reference, index = self._home
        if (bucket := reference()) is None:
            raise Unsupported("this stage-3 parameter has outlived the model that held its shard")
        return bucket, bucket.slots[index]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedParameter(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    __deepcopy__ = __reduce_ex__ = refuse_copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = func.__self__.__name__
        if name in _METADATA or (name.startswith("is_") and name != "is_nonzero"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if _changes_nothing(name, func, args, kwargs):
            return args[0] if name != "data" else None
        if func in (torch.autograd.grad, torch.autograd.backward):  # they need only the nodes
            args, kwargs = tree_map_only(cls, _gradient_edge, (args, kwargs))
            return func(*args, **kwargs)
        if name == "copy_" and isinstance(args[0], cls) and not isinstance(args[1], cls):
            bucket, slot = args[0]._place()  # how load_state_dict writes
            bucket.load(slot, args[1].expand(slot.shape))
            return args[0]
        for param in tree_leaves((args, kwargs)):
            if isinstance(param, cls):
                bucket, slot = param._place()
                if bucket.demand is None or not bucket.demand(bucket):
                    raise Unsupported(
                        f"at stage 3, {slot.name} is sharded outside the model's forward, so "
                        f"`{name}` cannot use it. For a state dict call dp.full_state_dict(model); "
                        "to read or edit weights, do it inside `with dp.gathered(model):`"
                    )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
