"""A wrapped model's whole weights: read them, edit them, and check that replicas agree."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

from torch import Tensor, nn

from dpcourse.comm.communicator import communicator
from dpcourse.parallel.agreement import checksum, disagreements
from dpcourse.parallel.ddp import Bucket
from dpcourse.parallel.engine import Engine, engine_of, find_engine
from dpcourse.parallel.layout import Slot


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy, on the CPU, of the plain model's state dict. Every rank calls it and gets it.

    Weights are the masters, at full precision. Buffers are rank 0's.
    """
    engine = engine_of(model)
    state = getattr(model, "_orig_mod", model).state_dict(keep_vars=True)
    copies: dict[Tensor, Tensor] = {}
    for bucket in _buckets_of(model):
        for slot, whole in zip(bucket.slots, bucket.full_weights(), strict=True):
            copies[slot.param] = whole.to("cpu", copy=True)
    for name, value in state.items():
        if isinstance(value, Tensor):
            if value not in copies:
                copies[value] = engine.from_first_rank(value.to(engine.comm.device), name).cpu()
            state[name] = copies[value]
    return dict(state)


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Make the whole weights of a model, or of a module in it, ordinary tensors for a while.

    Every rank enters. Inside, forward sends nothing, so ranks may generate or evaluate at their
    own pace. On leaving, every rank takes rank 0's edits.
    """
    engine, buckets = engine_of(module), _buckets_of(module)
    with ExitStack() as stack:
        for bucket in buckets:
            bucket.pin()
            stack.callback(bucket.unpin)
        if engine.schedule is not None:
            stack.enter_context(engine.schedule.saving_weights())
        loaded = stack.enter_context(engine.loads.held_back(buckets))
        yield
        for bucket in buckets:
            _take_first_ranks_edits(engine, bucket, loaded)


def _take_first_ranks_edits(engine: Engine, bucket: Bucket, loaded: dict[Slot, Tensor]) -> None:
    params = [slot.param.data for slot in bucket.slots]
    first = bucket.pack(params, bucket.layout.compute_dtype)
    bucket.topology.everyone.broadcast(first, bucket.label)
    if bucket.layout.master_dtype != bucket.layout.compute_dtype:
        # What load_state_dict brought has more digits than the parameters could take.
        exact = engine.comm.agree([engine.comm.rank == 0 and s in loaded for s in bucket.slots])
        for slot in compress(bucket.slots, exact):
            whole = loaded.get(slot, slot.param).to(engine.comm.device, bucket.layout.master_dtype)
            bucket.load(slot, engine.from_first_rank(whole, slot.name))
    for slot, param in zip(bucket.slots, params, strict=True):
        param.copy_(slot.view(first))
    bucket.adopt_edits()


def check_replicas(model: nn.Module) -> None:
    """Raise on every rank unless all copies of each weight are identical, bit for bit.

    The model need not be wrapped. Buffers are each rank's own, and are not compared.
    """
    engine, comm = find_engine(model), communicator()
    copies: dict[str, Tensor] = dict(model.named_parameters())
    holders = comm
    if engine is not None and engine.settings.stage == 3:
        if engine.topology.replicas.size == 1:
            return  # each element exists once
        holders = engine.topology.replicas.comm
        places = {name: engine.place_of(param) for name, param in copies.items()}
        copies = {name: bucket.master(slot) for name, (bucket, slot) in places.items()}
    differing = set(disagreements(map(checksum, copies.values()), holders, "check_replicas"))
    anywhere = comm.agree([index in differing for index in range(len(copies))], "check_replicas")
    if names := [name for name, differs in zip(copies, anywhere, strict=True) if differs]:
        others = f" and {len(names) - 1} more of {len(copies)} parameters" if names[1:] else ""
        raise RuntimeError(
            f"replicas have drifted apart: ranks hold different values of {names[0]}{others}"
        )


def _buckets_of(module: nn.Module) -> list[Bucket]:
    engine = engine_of(module)
    return list(dict.fromkeys(engine.place_of(param)[0] for param in module.parameters()))
