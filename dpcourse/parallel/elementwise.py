"""Whether an optimizer can be sharded: it must treat each element of a weight on its own."""

from __future__ import annotations

import copy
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


def is_stock_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _STOCK


def unhooked_step(optimizer: Optimizer) -> None:
    """The class's own `step`, without the hooks that torch wraps around it."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Try an unknown optimizer on a small matrix, whole and in pieces, and compare."""
    if is_stock_elementwise(optimizer):
        return
    start = torch.arange(24.0, device=device).sin().view(4, 6)
    problem = None
    try:
        for group in optimizer.param_groups:
            (whole,) = _trial(optimizer, group, [start.clone()])
            pieces = _trial(optimizer, group, [p.clone() for p in start.view(-1).split([7, 0, 17])])
            if torch.equal(whole, start) or not torch.allclose(whole.view(-1), torch.cat(pieces)):
                break
        else:
            return
    except Exception as error:
        problem = error
    raise Unsupported(
        f"{type(optimizer).__name__} needs whole tensors: in a trial it did not update a matrix in "
        "pieces as it does whole, and stages 1 to 3 give it pieces. Use stage 0, or an optimizer "
        "such as AdamW or SGD"
    ) from problem


def _trial(optimizer: Optimizer, group: dict[str, Any], params: list[Tensor]) -> list[Tensor]:
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: copy.copy(value) for name, value in vars(optimizer).items()})
    twin.param_groups = [group | {"params": params, "lr": 0.1}]
    twin.state = defaultdict(dict)
    for step in range(1, 4):
        for param in params:
            param.grad = (param * 5 * step).cos()
        unhooked_step(twin)
    return params
