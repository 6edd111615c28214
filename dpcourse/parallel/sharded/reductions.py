"""Reduce a tensor whose pieces lie on different ranks: each reduces its own, then the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpcourse.comm.collectives import Collectives

_EXTREMES = {"max": -torch.inf, "amax": -torch.inf, "min": torch.inf, "amin": torch.inf}
_NORMS = ("linalg_vector_norm", "norm")
_COUNTS = ("all", "any", "count_nonzero")
_SUMS = ("sum", "nansum", "mean", "_local_scalar_dense")
REDUCTIONS = {*_EXTREMES, *_NORMS, *_COUNTS, *_SUMS, "var", "std"}


def norms_of(pieces: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """Each one's, in float64. An empty piece's is zero."""
    if not order > 0:
        raise ValueError(f"the order of a norm must be positive, not {order!r}")
    filled = [piece for piece in pieces if piece.numel()]
    wide = torch.float64 if torch.float64 in {each.dtype for each in filled} else torch.float32
    zero = torch.zeros((), dtype=wide, device=device)
    norms = iter(torch._foreach_norm(filled, order, dtype=wide) if filled else ())
    return torch.stack(
        [next(norms) if each.numel() else zero for each in pieces] or [zero]
    ).double()


def sharded_norm(pieces: Sequence[Tensor], order: float, shards: Collectives, label: str) -> Tensor:
    """The norm of all ranks' pieces together, which is the norm of the ranks' norms."""
    own = torch.linalg.vector_norm(norms_of(pieces, order, shards.comm.device), order)
    norm: Tensor = torch.linalg.vector_norm(from_each_rank(own, shards, label), order)
    return norm


def reduce_pieces(
    name: str, piece: Tensor, numel: int, options: dict[str, Any], shards: Collectives, label: str
) -> Any:
    """torch's reduction `name`, over all `numel` elements. Every rank gets the result."""
    dtype = options.get("dtype") or piece.dtype

    def total(values: Tensor) -> Tensor:
        return from_each_rank(values.sum(dtype=torch.float64), shards, label).sum()

    if name in _NORMS:
        order = options.get("ord", options.get("p"))
        return sharded_norm([piece], 2 if order is None else order, shards, label).to(dtype)
    if name in _EXTREMES:
        extreme = getattr(torch, name)
        own = (
            extreme(piece)
            if piece.numel()
            else piece.new_full((), _EXTREMES[name], dtype=torch.float64)
        )
        return extreme(from_each_rank(own, shards, label)).to(dtype)
    if name in _COUNTS:
        count = total(piece != 0).long()
        return {"all": count == numel, "any": count > 0}.get(name, count)
    if name in ("var", "std"):
        correction = 1 if options.get("correction") is None else options["correction"]
        variance = total((piece.double() - total(piece) / numel).square()) / (numel - correction)
        return (variance.sqrt() if name == "std" else variance).to(dtype)
    result = total(piece.where(piece == piece, 0) if name == "nansum" else piece)
    if name == "_local_scalar_dense":
        return result.to(dtype).item()
    if not dtype.is_floating_point and not options.get("dtype"):
        dtype = torch.int64
    return (result / numel if name == "mean" else result).to(dtype)


def from_each_rank(own: Tensor, shards: Collectives, label: str) -> Tensor:
    """A row for each. As a queued job, so that the host need not wait for the ranks' headers."""
    rows = own.new_empty((shards.size, *own.shape), dtype=torch.float64)
    rows[shards.rank] = own
    shards.comm.submit(shards.all_gather, rows[shards.rank].view(-1), rows.view(-1), label).wait()
    return rows
