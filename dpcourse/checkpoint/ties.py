"""A tensor that the model knows by several names can take only one value."""

from __future__ import annotations

import torch
from torch import Tensor

from dpcourse.checkpoint.model_state import ModelState
from dpcourse.checkpoint.sources import Checkpoint, Weights
from dpcourse.checkpoint.together import CheckpointError


def check_ties(source: Checkpoint | Weights, local: ModelState) -> None:
    buffers: dict[Tensor, list[str]] = {}
    for name, value in local.rest.items():
        if isinstance(value, Tensor):
            buffers.setdefault(value, []).append(name)
    for names in (*(entry.names for entry in local.parameters.values()), *buffers.values()):
        stored = list(dict.fromkeys(source.stored_as(n) for n in names if n in source.shapes))
        for name in stored[1:]:
            if not _same(source.other(stored[0]), source.other(name)):
                raise CheckpointError(
                    f"{source.path} does not fit the model: it has different values for "
                    f"{stored[0]} and {name}, which the model ties. Load it before tying them"
                )


def _same(one: Tensor, other: Tensor) -> bool:
    other = other.to(one)
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
