"""Fit an engine to the user's model and optimizer, which keep their classes and names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpcourse import _torch
from dpcourse.errors import Unsupported
from dpcourse.parallel import optimizer as update
from dpcourse.parallel.engine import Engine
from dpcourse.parallel.interop import any_step, meta, optimizer_state, precision, wrapped
from dpcourse.parallel.interop.loads import Loads
from dpcourse.parallel.interop.passes import Passes
from dpcourse.parallel.interop.sharded_parameter import ShardedParameter, refuse_copy
from dpcourse.parallel.interop.weights import from_first_rank


def to_model(
    engine: Engine,
    optimizer: Optimizer | None,
    compute_dtypes: Mapping[nn.Parameter, torch.dtype],
    built_on_meta: set[str],
) -> None:
    model = engine.model
    for name, buffer in model.named_buffers():
        first = from_first_rank(engine.mesh, buffer, name)
        if first is not buffer and not torch.equal(first, buffer):
            buffer.data.copy_(first)
    passes = Passes(engine) if engine.stage.shards_parameters else None
    wrapped.register(wrapped.Wrapped(engine, optimizer, Loads(model, engine.places), passes))
    precision.cast_inputs(model, compute_dtypes, engine.comm.device)
    for module in model.modules():
        vars(module)["__reduce_ex__"] = refuse_copy
    vars(model)["no_sync"] = engine.no_sync
    any_step.install_hook()
    if built_on_meta:

        def before_first_forward(*_: object) -> None:
            _require_values(engine, built_on_meta)
            hook.remove()

        hook = model.register_forward_pre_hook(before_first_forward)
    if optimizer is not None:
        _to_optimizer(engine, optimizer)


def _to_optimizer(engine: Engine, optimizer: Optimizer) -> None:
    """It starts from rank 0's state, if it has any."""
    for param, (_, slot) in engine.places.items():
        for key, value in optimizer.state.get(param, {}).items():
            if isinstance(value, Tensor) and not value.is_meta:
                own = value.to(engine.comm.device)
                value.copy_(from_first_rank(engine.mesh, own, f"{key} of {slot.name}"))
    if engine.settings.has_masters:
        optimizer_state.shard_state(optimizer, engine.places)
        _torch.replace_step(optimizer, partial(update.step, optimizer, engine.places))


def _require_values(engine: Engine, names: set[str]) -> None:
    named = (*engine.model.named_parameters(), *engine.model.named_buffers())
    tensors = {name: tensor for name, tensor in named if name in names}
    sharded = [name for name, tensor in tensors.items() if isinstance(tensor, ShardedParameter)]
    for name in sharded:
        bucket, slot = wrapped.place_of(engine, tensors[name])
        tensors[name] = bucket.sharding.piece(slot, bucket.unit.shard)
    blank = [int(meta.is_blank(tensor)) for tensor in tensors.values()]
    if sharded:  # a rank may hold none of the blank elements
        blank = engine.comm.agree(blank, "the first forward")
    if any(blank):
        raise Unsupported(
            f"{list(tensors)[blank.index(1)]} was built on the meta device and has no values "
            "yet: load them with dp.load, or set them in the init= function of dp.parallelize"
        )
