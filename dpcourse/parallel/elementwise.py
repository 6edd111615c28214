"""Whether an optimizer can be sharded: it must treat each element of a weight on its own."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from dpcourse.errors import Unsupported

_STOCK = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)
_TRIAL_SHAPES = ((160, 130), (5, 4, 3, 3))  # some rules start at a size, or at a rank


def is_stock_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _STOCK


def unhooked_step(optimizer: Optimizer) -> None:
    """The class's own `step`, without the hooks that torch wraps around it."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Try an unknown optimizer on small tensors, whole and in pieces, and compare."""
    if is_stock_elementwise(optimizer):
        return
    problem = None
    try:
        groups = [group for group in optimizer.param_groups if group["params"]]
        if all(_splits(optimizer, g, shape, device) for g in groups for shape in _TRIAL_SHAPES):
            return
    except Exception as error:
        problem = error
    raise Unsupported(
        f"{type(optimizer).__name__} needs whole tensors: in a trial it did not update a matrix in "
        "pieces as it does whole, and stages 1 to 3 give it pieces. Use stage 0, or an optimizer "
        "such as AdamW or SGD"
    ) from problem


def _splits(
    optimizer: Optimizer, group: dict[str, Any], shape: tuple[int, ...], device: torch.device
) -> bool:
    start = torch.arange(math.prod(shape), dtype=torch.float64, device=device).sin()
    (whole,) = _trial(optimizer, group, [start.view(shape).clone()])
    pieces = _trial(optimizer, group, [piece.clone() for piece in start.tensor_split([7, 7])])
    moved = not torch.equal(whole.view(-1), start)
    return moved and torch.allclose(whole.view(-1), torch.cat(pieces))


def _trial(optimizer: Optimizer, group: dict[str, Any], params: list[Tensor]) -> list[Tensor]:
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: copy.copy(value) for name, value in vars(optimizer).items()})
    twin.param_groups = [group | {"params": params, "lr": 0.1}]
    twin.state = defaultdict(dict)
    for param in params:
        vars(param).update(vars(group["params"][0]))
    for step in range(1, 4):
        for param in params:
            param.grad = (param * 5 * step).cos()
        unhooked_step(twin)
    return params
