"""Run code around a module's forward, leaving its class, names and attributes alone.

Forward hooks would miss a direct `module.forward(x)` and an interrupt, and `torch.compile` would
trace them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import nn

from dpcourse import _torch

_WHY = (
    "dpcourse gathers a unit's weights, or enters its compute dtype, outside any graph, so "
    "fullgraph=True cannot span units: compile each block, or leave out fullgraph"
)


def around_forward(
    module: nn.Module,
    enter: Callable[[Any], Callable[[Any], None]],
    enclosing: Sized = (),
    method: str = "forward",
) -> None:
    """`enter` is given the inputs. What it returns is given the output, or None after an error.

    Neither is called while there is anything in `enclosing`.
    """
    forward, uncompiled = getattr(module, method), _uncompiled_caller()

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if len(enclosing) > 0:  # torch 2.11 cannot trace `bool`
            return forward(*args, **kwargs)
        leave, output = uncompiled(enter, (args, kwargs)), None
        try:
            output = forward(*args, **kwargs)
        finally:
            uncompiled(leave, output)
        return output

    _torch.compile_only_what_it_calls(wrapped)
    setattr(module, method, wrapped)


@functools.cache
def _uncompiled_caller() -> Callable[[Callable[[Any], Any], Any], Any]:
    """Made when first needed, since it imports the compiler, which takes seconds."""
    caller: Callable[..., Any] = torch.compiler.disable(
        lambda function, argument: function(argument), reason=_WHY
    )
    return caller
