"""Which parameters compute in a narrower dtype, and how their inputs get there."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from dpcourse.parallel.wrapping import around_forward


def compute_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[nn.Parameter, torch.dtype]:
    """Buffers are never cast, and so neither are weights that must match running statistics."""
    if dtype is None:
        return {}
    return {
        param: dtype
        for module in model.modules()
        if not (isinstance(module, _NormBase) and module.track_running_stats)
        for param in module.parameters(recurse=False)
        if param.is_floating_point()
    }


def cast_inputs(
    model: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype], device: torch.device
) -> None:
    """Cast where an activation meets a weight, not at the model's door: a position or a time step
    needs its digits until then. Autocast covers matrix products, and a hook the other layers."""
    for dtype in {torch.bfloat16, torch.float16}.intersection(dtypes.values()):
        around_forward(model, partial(_autocast, device.type, dtype))
    for module in model.modules():
        weight = next(module.parameters(recurse=False), None)
        if weight is not None and weight in dtypes and not any(True for _ in module.children()):
            module.register_forward_pre_hook(partial(_cast_first_input, dtypes[weight]))


def _autocast(device_type: str, dtype: torch.dtype, _inputs: object) -> torch.autocast:
    return torch.autocast(device_type, dtype)


def _cast_first_input(dtype: torch.dtype, _module: nn.Module, args: tuple[Any, ...]) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return (args[0].to(dtype), *args[1:])
    return None
