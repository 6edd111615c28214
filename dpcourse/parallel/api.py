"""The way in: build the core's engine for a model, and put the layers on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from dpcourse.accelerator import heap
from dpcourse.comm.groups import Group, communicator_of
from dpcourse.comm.mesh import Mesh
from dpcourse.core.ddp import DDP
from dpcourse.core.hooks import Hooks
from dpcourse.core.zero1 import Zero1
from dpcourse.core.zero2 import Zero2
from dpcourse.core.zero3 import Zero3
from dpcourse.parallel import bucketing, groups, meta, plain, precision, registry, returned
from dpcourse.parallel.autograd.calls import Calls
from dpcourse.parallel.autograd.gradients import Gradients
from dpcourse.parallel.autograd.passes import Passes
from dpcourse.parallel.autograd.reentrant import Reentrant
from dpcourse.parallel.autograd.unfreezing import Unfreezing
from dpcourse.parallel.autograd.unused import Unused
from dpcourse.parallel.buffers import Buffers
from dpcourse.parallel.checks import refusals, second_wrapper
from dpcourse.parallel.checks.parameters import SameParameters
from dpcourse.parallel.checks.replicas import Replicas
from dpcourse.parallel.gradient_buffers import free_buffers_if_accumulating
from dpcourse.parallel.loads import Loads
from dpcourse.parallel.meta import Initializer
from dpcourse.parallel.optimizers.attach import attach_all
from dpcourse.parallel.overlap import OverlappedRefresh
from dpcourse.parallel.registry import Parallel
from dpcourse.parallel.settings import Settings
from dpcourse.parallel.sharded.grad import ShardedGrads
from dpcourse.parallel.sharded.parameter import Parameters, refuse_copy, shard_parameters
from dpcourse.parallel.sharded.recycling import Recycling
from dpcourse.parallel.sharded.refresh import Refresh
from dpcourse.parallel.weights import copy_first_ranks_buffers

M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer | Sequence[Optimizer])


@overload
def parallelize(model: M, optimizer: None = None, stage: int = 3, **options: Any) -> M: ...
@overload
def parallelize(model: M, optimizer: Opt, stage: int = 3, **options: Any) -> tuple[M, Opt]: ...
def parallelize(  # type: ignore[misc]
    model: M,
    optimizer: Opt | None = None,
    stage: int = 3,
    *,
    units: Sequence[type[nn.Module]] | None = None,
    bucket_mb: float | None = None,
    prefetch: int = 1,
    reshard_after_forward: bool = True,
    shard_size: int | None = None,
    compute_dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    collectives: Literal["auto", "ring", "native"] = "auto",
    init: Initializer | None = None,
    group: Group = None,
    overlap_step: bool = False,
    broadcast_buffers: bool = True,
) -> M | tuple[M, Opt]:
    """Make an ordinary model and optimizer data-parallel, in place, and return them.

    Args:
        optimizer: one, or a list. Or none: then build it afterwards on the returned model.
            At stages 1 and 2 a list is best, since each optimizer then gets its own buckets.
        stage: 0 is DDP. 1 shards the optimizer's state, 2 also gradients, 3 also weights.
        units: classes of the modules that stage 3 gathers as one; by default, repeated blocks.
            Parameters in no unit, or tied across units, stay gathered until backward ends.
        bucket_mb: the most MiB of parameters that travel together. By default 25 or, below stage 3,
            a 32nd of a model under 800 MiB, and at least 5.
        prefetch: how many units ahead stage 3 gathers, in both passes.
        reshard_after_forward: False keeps stage 3's gathered weights until backward.
        shard_size: shard within this many consecutive ranks, and replicate across the rest.
        compute_dtype: the weights' dtype in forward and backward. Masters stay FP32. Buffers, and
            layers with running statistics, are not cast. Nor, below stage 3, is a frozen model.
        grad_dtype: the dtype in which gradients are summed and sent; by default, the masters'.
        collectives: our ring or the backend's own. "auto" is the ring on gloo, NCCL's on GPUs.
        init: for a model on the meta device, sets each module's values, as in `model.apply`.
            By default that is the module's `reset_parameters`. It may touch only its own unit.
        group: the ranks that train this model, as a process group or a DeviceMesh. By default, all.
            A mesh of two dimensions is replicas by shards, and takes the place of `shard_size`.
        overlap_step: let reductions run on into the update, and its gathers into the next forward.
            Torch's operations on a parameter wait for it. An older alias or a C++ extension does
            not, and may read old values. Ranks whose settings differ raise after the update.
        broadcast_buffers: give every rank rank 0's buffers as each backward ends. A buffer whose
            shape differs between ranks is left alone.
    """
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
        overlap_step=overlap_step,
        broadcast_buffers=broadcast_buffers,
    )
    given: Any = [] if optimizer is None else optimizer
    wrap(model, given if isinstance(given, list | tuple) else [given], group, settings, init)
    return model if optimizer is None else (model, optimizer)


def wrap(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    group: Group,
    settings: Settings,
    init: Initializer | None = None,
) -> Parallel:
    registry.refuse_if_wrapped(model)
    refusals.check_before_wrapping(model, optimizers, settings, communicator_of(group))
    dtypes = precision.compute_dtypes(model, settings, bool(optimizers))
    on_meta, mesh = meta.names_on_meta(model), groups.mesh_over(group, settings)
    with plain.noting_additions(model):
        engine = build_engine(model, optimizers, dtypes, mesh, settings, init)
        copy_first_ranks_buffers(mesh, model)
        parallel = put_on_layers(Parallel(model, engine, settings), dtypes)
        meta.require_values_before_forward(model, parallel.slots, on_meta)
        registry.register(parallel)
        plain.add_attributes(model, engine.no_sync, refuse_copy)
    attach_all(parallel, optimizers)
    returned.from_now_on()
    second_wrapper.refuse_from_now_on()
    if settings.stage:
        heap.give_back_holes()
    return parallel


def build_engine(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    dtypes: Mapping[nn.Parameter, torch.dtype],
    mesh: Mesh,
    settings: Settings,
    init: Initializer | None,
) -> DDP:
    """One of the classes that notebooks 04 to 08 build."""
    if settings.stage == 3:
        units = bucketing.plan_units(model, dtypes, settings)
        owned = {unit.module: unit.buckets for unit in units}
    else:
        owned = {model: bucketing.plan_buckets(model, optimizers, dtypes, settings)}
    suffix = registry.label_suffix(mesh.comm)
    for bucket in (bucket for buckets in owned.values() for bucket in buckets):
        bucket.label += suffix
    device, shards = mesh.comm.device, mesh.size if settings.has_masters else None
    hooks = Hooks(materialize=lambda _: meta.with_memory(model, owned, init, device, shards))
    hooks.post_init.append(precision.tell_autograd)
    if settings.stage < 3:
        unsharded = precision.MixedDDP if settings.has_masters else DDP
        return (unsharded, Zero1, Zero2)[settings.stage](owned[model], mesh, hooks)
    hooks.post_init.append(shard_parameters)
    hooks.watch_forward = lambda *_: None  # `Calls` does, and survives errors and compiling
    engine = Zero3(units, mesh, hooks)
    engine.prefetch = settings.prefetch
    engine.reshard_after_forward = settings.reshard_after_forward
    return engine


def put_on_layers(parallel: Parallel, dtypes: Mapping[nn.Parameter, torch.dtype]) -> Parallel:
    """Each appends itself to some of the engine's hooks, so they also run in this order."""
    model, engine, settings = parallel.model, parallel.engine, parallel.settings

    # Backward
    passes = Passes(engine)
    parallel.unfreezing = Unfreezing(engine, settings)
    parallel.same_parameters = SameParameters(engine, model)
    unused = Unused(engine)
    Reentrant(engine, passes, unused)
    parallel.gradients = gradients = (ShardedGrads if settings.stage else Gradients)(engine, unused)
    passes.failed.append(gradients.backward_failed)
    engine.hooks.pre_backward.append(partial(free_buffers_if_accumulating, engine))
    parallel.buffers = Buffers(engine, model)
    if settings.broadcast_buffers:
        parallel.buffers.after_each_backward()

    # The step
    parallel.pre_step += [
        parallel.unfreezing.notice,
        partial(gradients.require_means, "optimizer.step()"),
        unused.before_step,
    ]
    parallel.loads = Loads(model, parallel.slots, parallel.comm)
    parallel.replicas = Replicas(engine)
    if isinstance(engine, Zero1):
        overlaps = settings.overlap_step
        parallel.refresh = OverlappedRefresh(engine, gradients) if overlaps else Refresh(engine)

    # Forward
    if isinstance(engine, Zero3):
        parallel.calls = Calls(engine, model)
        passes.abandoned.append(parallel.calls.release_demanded)
        Parameters(engine, parallel.calls.demand)
        Recycling(engine)
    parallel.autocast = precision.cast_inputs(model, dtypes, settings, parallel.comm.device)
    return parallel
