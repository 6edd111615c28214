"""Gradient accumulation in which every real token, on any rank, counts the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import SupportsFloat, TypeVar

import torch
from torch import Tensor, nn

from dpcourse.parallel.engine import engine_of

Batch = TypeVar("Batch")


def accumulate(
    model: nn.Module,
    micro_batches: Iterable[Batch],
    summed_loss: Callable[[Batch], Tensor],
    *,
    tokens: Callable[[Batch], SupportsFloat],
    scaler: torch.amp.GradScaler | None = None,
) -> float:
    """Add the gradient of the mean loss over all ranks' tokens, and return that loss.

    `summed_loss(batch)` runs the model and returns the loss summed, not averaged, over the batch's
    `tokens(batch)` real tokens. Ranks may have different numbers of micro-batches, at least one.
    """
    engine, batches = engine_of(model), list(micro_batches)
    comm = engine.comm
    counts = comm.share(len(batches), "accumulate")
    if 0 in counts:
        raise ValueError(
            f"rank {counts.index(0)} has no micro-batch, but must join the others' collectives: "
            "give it one with no real tokens"
        )
    total = sum(comm.share(sum(float(tokens(batch)) for batch in batches), "accumulate"))
    weights = [comm.size / total if total else 0.0] * len(batches)  # the reduction divides by d

    # Stages 0 and 1 hold a whole gradient anyway, and reduce it once. The others would lose their
    # saving, so they reduce every micro-batch, and a rank that has run out repeats one for nothing.
    reduce_each = engine.settings.stage >= 2
    if reduce_each:
        missing = int(max(counts)) - len(batches)
        batches, weights = batches + batches[-1:] * missing, weights + [0.0] * missing

    own_share = torch.zeros((), dtype=torch.float64, device=comm.device)
    for number, (batch, weight) in enumerate(zip(batches, weights, strict=True), 1):
        with nullcontext() if reduce_each or number == len(batches) else engine.no_sync():
            loss = summed_loss(batch) * weight
            (scaler.scale(loss) if scaler else loss).backward()
        own_share += loss.detach().reshape(())
    return sum(comm.share(float(own_share), "accumulate")) / comm.size
