"""A wrapped model's whole weights: read them, edit them, and check that replicas agree."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from dpcourse.comm.communicator import as_bytes, communicator
from dpcourse.parallel.ddp import Bucket
from dpcourse.parallel.engine import engine_of, find_engine
from dpcourse.parallel.refusals import disagreements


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
    buckets = _buckets_of(module)
    with ExitStack() as pins:
        for bucket in buckets:
            bucket.pin()
            pins.callback(bucket.unpin)
        yield
        for bucket in buckets:
            params = [slot.param.data for slot in bucket.slots]
            first = bucket.pack(params, bucket.layout.compute_dtype)
            bucket.topology.everyone.broadcast(first, bucket.label)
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
    differing = set(disagreements(map(_bytes, copies.values()), holders, "check_replicas"))
    anywhere = comm.agree([index in differing for index in range(len(copies))], "check_replicas")
    if names := [name for name, differs in zip(copies, anywhere, strict=True) if differs]:
        others = f" and {len(names) - 1} more of {len(copies)} parameters" if names[1:] else ""
        raise RuntimeError(
            f"replicas have drifted apart: ranks hold different values of {names[0]}{others}"
        )


def _buckets_of(module: nn.Module) -> list[Bucket]:
    engine = engine_of(module)
    return list(dict.fromkeys(engine.place_of(param)[0] for param in module.parameters()))


def _bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor.detach().cpu().contiguous()).numpy().data
