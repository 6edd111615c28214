"""Checks before any optimizer steps a wrapped model's parameters.

The hook is torch's global one: dp.DDP is never shown its optimizer, and a model may meet two.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dpcourse.errors import Unsupported
from dpcourse.parallel.agreement import checksum, disagreements
from dpcourse.parallel.refusals import foreign_parameter

if TYPE_CHECKING:
    from dpcourse.parallel.engine import Engine

_engines: weakref.WeakKeyDictionary[Engine, None] = weakref.WeakKeyDictionary()  # in order


def guard_steps(engine: Engine) -> None:
    _engines[engine] = None
    _install_hook()


def engines_of(params: Sequence[Tensor]) -> list[Engine]:
    return [engine for engine in _engines if any(param in engine.places for param in params)]


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    engines = engines_of(params)
    if not engines:
        return None
    for engine in engines:
        if engine.settings.has_masters and optimizer is not engine.optimizer:
            raise Unsupported(
                f"this {type(optimizer).__name__} is not the optimizer that dp.parallelize was "
                "given, and only that one can update the master weights: use one optimizer with "
                "several parameter groups, or stage 0 without mixed precision"
            )
    for param in params:
        if not any(param in engine.places for engine in engines) and param.grad is not None:
            raise foreign_parameter(param)
    _check_same_step(optimizer, engines)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        for engine in engines:
            engine.before_step()
        return None
    return args[:1], kwargs | {"closure": _agreed_closure(closure, engines)}


def _check_same_step(optimizer: Optimizer, engines: list[Engine]) -> None:
    """Equal gradients keep replicas equal only if every rank does the same with them."""
    settings = [
        (key, value.tolist() if isinstance(value, Tensor) else value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, float | int | Tensor) or key == "betas"
    ]
    facts = [checksum(str(settings)), *(engine.loads.take_checksum() for engine in engines)]
    differing = disagreements(facts, engines[0].comm, "optimizer.step")
    if 0 in differing:
        raise Unsupported(
            "ranks are about to step with different settings, such as the learning rate: step the "
            "scheduler on every rank, and give it a metric that is averaged over the ranks"
        )
    if differing:
        raise Unsupported(
            "load_state_dict gave the ranks different weights: load the same on every rank, or "
            "load on rank 0 inside `with dp.gathered(model):`"
        )


def _agreed_closure(closure: Callable[[], Any], engines: list[Engine]) -> Callable[[], Any]:
    """LBFGS steers by the loss, so every rank must see the same one: the mean."""

    def run() -> Any:
        loss = closure()
        for engine in engines:
            engine.before_step()
        if loss is None:
            return None
        own = loss.detach() if isinstance(loss, Tensor) else loss
        losses = engines[0].comm.share(float(own), "the closure's loss")
        mean = sum(losses) / len(losses)
        return torch.full_like(own, mean) if isinstance(own, Tensor) else mean

    return run
