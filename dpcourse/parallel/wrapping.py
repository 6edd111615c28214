"""Run a context around a module's forward, leaving its class, names and attributes alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn


def around_forward(
    module: nn.Module, context: Callable[[Any], AbstractContextManager[object]]
) -> None:
    """`context` is given the call's inputs. Unlike a pair of hooks, it always gets to clean up."""
    forward = module.forward

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context((args, kwargs)):
            return forward(*args, **kwargs)

    module.forward = wrapped
