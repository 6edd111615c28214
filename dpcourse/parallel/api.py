"""The two ways in: `DDP` and `parallelize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from dpcourse.comm.communicator import Communicator
from dpcourse.comm.world import communicator, subgroup
from dpcourse.parallel.bucket import Bucket
from dpcourse.parallel.bucketing import assign_buckets, units_of
from dpcourse.parallel.checks import refusals
from dpcourse.parallel.checks.settings import Settings
from dpcourse.parallel.engine import Engine
from dpcourse.parallel.interop import attach, meta, precision, wrapped
from dpcourse.parallel.interop.meta import Initializer
from dpcourse.parallel.mesh import Mesh
from dpcourse.parallel.stages import STAGES

M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)


def DDP(model: M, bucket_mb: float = 25) -> M:
    """Start `model` from rank 0's weights, and average its gradients during each backward.

    It returns the same model, which gains `no_sync()`. Use it with any optimizer.
    """
    _wrap(model, None, communicator(), Settings(stage=0, bucket_mb=bucket_mb))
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
    settings = Settings(
        stage=stage,
        bucket_mb=bucket_mb,
        units=units,
        prefetch=prefetch,
        reshard_after_forward=reshard_after_forward,
        shard_size=shard_size,
        compute_dtype=compute_dtype,
        grad_dtype=grad_dtype,
        collectives=collectives,
    )
    _wrap(model, optimizer, communicator(), settings, init)
    return model, optimizer


def _wrap(
    model: nn.Module,
    optimizer: Optimizer | None,
    comm: Communicator,
    settings: Settings,
    init: Initializer | None = None,
) -> None:
    wrapped.refuse_if_wrapped(model)
    refusals.check_before_wrapping(model, optimizer, settings, comm)
    stage, dtypes = STAGES[settings.stage], precision.compute_dtypes(model, settings.compute_dtype)
    row_size = settings.shard_size or comm.size if stage.shards_optimizer else 1
    mesh = Mesh.build(comm, row_size, settings.collectives, subgroup)
    layouts = assign_buckets(
        model,
        units_of(model, settings.units, stage.shards_parameters),
        settings.bucket_mb * 2**20,
        dtypes,
        wrapped.label_suffix(comm),
        sharded_weights=stage.shards_parameters,
    )
    blank = meta.names_on_meta(model)
    buckets = {
        layout: Bucket(layout, stage, mesh, settings.grad_dtype, settings.has_masters)
        for layout in meta.with_memory(model, layouts, init, comm.device, stage.shards_parameters)
    }
    engine = Engine(model, [buckets[layout] for layout in layouts], mesh, settings)
    attach.to_model(engine, optimizer, dtypes, blank)
