"""The two ways in: `DDP` and `parallelize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from dpcourse.comm.communicator import communicator
from dpcourse.errors import Unsupported
from dpcourse.parallel import refusals
from dpcourse.parallel.engine import Engine, find_engine
from dpcourse.parallel.meta import Initializer
from dpcourse.parallel.settings import Settings
from dpcourse.parallel.step_guard import engines_of

M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)


def DDP(model: M, bucket_mb: float = 25) -> M:
    """Start `model` from rank 0's weights, and average its gradients during each backward.

    It returns the same model, which gains `no_sync()`. Use it with any optimizer.
    """
    _wrap(model, None, Settings(stage=0, bucket_mb=bucket_mb))
    return model


def parallelize(
    model: M,
    optimizer: Opt,
    stage: int = 3,
    *,
    units: Sequence[type[nn.Module]] | None = None,
    bucket_mb: float = 25,
    prefetch: int = 1,
    reshard_after_forward: bool = True,
    shard_size: int | None = None,
    compute_dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    collectives: Literal["auto", "ring", "native"] = "auto",
    init: Initializer | None = None,
) -> tuple[M, Opt]:
    """Make an ordinary model and optimizer data-parallel, in place, and return them.

    Args:
        stage: 0 is DDP. 1 shards the optimizer's state, 2 also gradients, 3 also weights.
        units: classes of the modules that stage 3 gathers as one; by default, repeated blocks.
            At any stage, no bucket spans two of the units named here.
        bucket_mb: the most MiB of parameters that travel together.
        prefetch: how many units ahead stage 3 gathers, in both passes.
        reshard_after_forward: False keeps stage 3's gathered weights until backward.
        shard_size: shard within this many consecutive ranks, and replicate across the rest.
        compute_dtype: the weights' dtype in forward and backward. Masters stay FP32.
        grad_dtype: the dtype in which gradients are summed and sent; by default, the masters'.
        collectives: our ring or the backend's own. "auto" is the ring on gloo, NCCL's on GPUs.
        init: for a model on the meta device, sets each module's values, as in `model.apply`.
            By default that is the module's `reset_parameters`.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if units is not None and not isinstance(units, list | tuple | set):
        raise ValueError(f"units must be a list of module classes, such as [Block], not {units!r}")
    settings = Settings(
        stage=stage,
        bucket_mb=bucket_mb,
        units=None if units is None else tuple(sorted(units, key=repr)),
        prefetch=prefetch,
        reshard_after_forward=reshard_after_forward,
        shard_size=shard_size,
        compute_dtype=compute_dtype,
        grad_dtype=grad_dtype,
        collectives=collectives,
    )
    _wrap(model, optimizer, settings, init).adopt(optimizer)
    return model, optimizer


def _wrap(
    model: nn.Module,
    optimizer: Optimizer | None,
    settings: Settings,
    init: Initializer | None = None,
) -> Engine:
    if find_engine(model) or engines_of(list(model.parameters())):
        raise Unsupported("this model, or a part of it, is already wrapped: wrap it once, whole")
    comm = communicator()
    refusals.check_model(model, settings, comm.device)
    if optimizer is not None:
        refusals.check_optimizer(model, optimizer, settings, comm.device)
    refusals.check_same_everywhere(model, optimizer, settings, comm)
    return Engine(model, settings, init)
