"""Clip by the norm of the whole mean gradient, which from stage 1 on no single rank holds."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor, nn

from dpcourse.parallel.interop import wrapped
from dpcourse.parallel.interop.reductions import sharded_norm


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradient down to a norm of at most `max_norm`. Every rank gets the norm it had."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be zero or more, not {max_norm!r}")
    engine = wrapped.require(model).engine
    engine.before_using_gradients("clipping")
    places = (wrapped.place_of(engine, param) for param in model.parameters())
    pieces = [bucket.grads.mean(slot) for bucket, slot in places if slot in bucket.grads.reduced]
    # One shard group holds each element exactly once.
    norm = sharded_norm(pieces, float(norm_type), engine.mesh.shards, "the gradient's norm")
    norm = norm.to(reduce(torch.promote_types, (p.dtype for p in pieces), torch.float32))
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as torch.nn.utils computes it
    for piece in pieces:
        piece.mul_(scale)
    return norm
