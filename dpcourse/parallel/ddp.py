"""`dp.DDP`: stage 0, with the arguments and attributes of torch's DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpcourse import _torch
from dpcourse.comm.groups import Group, communicator_of
from dpcourse.errors import Unsupported
from dpcourse.parallel import comm_hooks, plain
from dpcourse.parallel.api import wrap
from dpcourse.parallel.registry import Parallel
from dpcourse.parallel.settings import Settings

M = TypeVar("M", bound=nn.Module)

# Unused parameters are always found, and gradients are always views of their bucket.
_ANY_VALUE = """find_unused_parameters gradient_as_bucket_view static_graph check_reduction dim
    batched_grad_copy""".split()  # noqa: SIM905
_ONLY_THE_DEFAULT = {
    "init_sync": (True, "every rank always starts from the first one's weights"),
    "mixed_precision": (None, "pass compute_dtype to dp.parallelize"),
    "delay_all_reduce_named_params": (None, "buckets are reduced as they fill"),
    "param_to_hook_all_reduce": (None, "buckets are reduced as they fill"),
    "skip_all_reduce_unused_params": (False, "every bucket is reduced in every backward"),
    "bucket_cap_mb_list": (None, "pass one bucket_cap_mb"),
}


class _MadeByDDP(type):
    def __instancecheck__(cls, model: object) -> bool:
        has_it = isinstance(model, nn.Module) and "register_comm_hook" in vars(model)
        return has_it and not isinstance(model, plain.Inner)


class DDP(metaclass=_MadeByDDP):
    """Start `model` from rank 0's weights, and average its gradients during each backward.

    It returns the same model, which gains `no_sync()`, `register_comm_hook()` and `module`. Use it
    with any optimizer. The other arguments are torch's, and those not listed here are refused.

    Args:
        process_group, device_mesh, bucket_cap_mb: as in torch.
        device_ids, output_device: None, or this rank's device. With `device_ids`, inputs are moved.
        broadcast_buffers, forward_sync_buffers: left out, rank 0's buffers are sent as backward
            ends, so that one rank can evaluate alone. True sends them before forward, as torch
            does, which matters if several forwards share a backward. False sends none.
        find_unused_parameters, gradient_as_bucket_view, static_graph: any value. Unused parameters
            are always found, and gradients always lie in their bucket.

    Communication hooks, such as torch's for PowerSGD, run one at a time and are not metered.
    """

    def __new__(  # type: ignore[misc]
        cls,
        model: M | None = None,
        bucket_mb: Any = None,
        *,
        module: M | None = None,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        process_group: Group = None,
        device_mesh: Group = None,
        bucket_cap_mb: float | None = None,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        **others: Any,
    ) -> M:
        if (model := module if model is None else model) is None:
            raise TypeError("dp.DDP needs a model")
        if isinstance(bucket_mb, list | tuple):  # torch's second argument
            device_ids, bucket_mb = bucket_mb, None
        group = device_mesh if process_group is None else process_group
        _check_arguments(communicator_of(group).device, device_ids, output_device, others)
        size = bucket_mb if bucket_cap_mb is None else bucket_cap_mb
        syncs = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        # Unless asked for torch's timing, take the one that lets a rank evaluate alone.
        parallel = wrap(model, [], group, Settings(0, size, broadcast_buffers=syncs is None))
        with plain.noting_additions(model):
            before_forward = _BeforeForward(parallel, bool(device_ids), bool(syncs))
            model.register_forward_pre_hook(before_forward, with_kwargs=True)
            vars(model)["register_comm_hook"] = partial(comm_hooks.register, parallel.engine)
            vars(_torch.uncompiled(model))["require_backward_grad_sync"] = True
            plain.allow_copies_of_parts(model)
        return model


def _check_arguments(
    device: torch.device, device_ids: Sequence[Any] | None, output: Any, others: dict[str, Any]
) -> None:
    outputs = [] if output is None else [output]
    for name, named in (("device_ids", device_ids or []), ("output_device", outputs)):
        for each in named:
            if each != device.index and (isinstance(each, int) or torch.device(each) != device):
                raise Unsupported(
                    f"{name} names device {each}, but this rank works on {device} alone: "
                    f"pass {name}=None"
                )
    for name, value in others.items():
        if name in _ONLY_THE_DEFAULT and value is not _ONLY_THE_DEFAULT[name][0]:
            raise Unsupported(f"dp.DDP cannot honour {name}: {_ONLY_THE_DEFAULT[name][1]}")
        if name not in _ONLY_THE_DEFAULT and name not in _ANY_VALUE:
            raise TypeError(f"dp.DDP got an unexpected keyword argument {name!r}")


class _BeforeForward:
    """What torch's wrapper does around the model's forward, and `model.module(x)` goes without."""

    def __init__(self, parallel: Parallel, moves_inputs: bool, broadcasts_buffers: bool) -> None:
        self._parallel, self._moves_inputs = parallel, moves_inputs
        self._broadcasts = self._buffers_are_due = broadcasts_buffers
        self._was_to_sync = True

    def __call__(self, model: nn.Module, *inputs: Any) -> Any:
        parallel, engine = self._parallel, self._parallel.engine
        if model is not parallel.model:
            return None
        if model.require_backward_grad_sync != self._was_to_sync:  # no_sync, as nanoGPT spells it
            self._was_to_sync = bool(model.require_backward_grad_sync)
            engine.requires_gradient_sync = self._was_to_sync
        if self._broadcasts:
            if self._buffers_are_due:
                self._broadcast_buffers()
            self._buffers_are_due = torch.is_grad_enabled() and engine.requires_gradient_sync
        if self._moves_inputs:
            return _torch.tree_map_only(Tensor, lambda each: each.to(parallel.comm.device), inputs)
        return None

    @_torch.outside_graphs
    def _broadcast_buffers(self) -> None:
        self._parallel.buffers.broadcast()
