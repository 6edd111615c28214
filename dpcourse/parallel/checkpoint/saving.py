"""`save`, in which each rank writes its own part, and `export`, which makes one plain file."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpcourse.comm.world import rank, world_size
from dpcourse.errors import Unsupported
from dpcourse.parallel.checkpoint import files, optimizer_state
from dpcourse.parallel.checkpoint.holdings import Holdings
from dpcourse.parallel.checkpoint.randomness import random_state
from dpcourse.parallel.checkpoint.together import together
from dpcourse.parallel.checkpoint.values import encode


@torch.no_grad()
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Write all that training needs to go on to the folder `path`. Every rank calls it.

    That is the weights at full precision, buffers, the optimizer's state and settings, random
    state, and `extra`: numbers, strings, tensors and containers of them, such as a scheduler's
    `state_dict()`. A checkpoint already at `path` stays whole until the new one is.
    """
    tensors: dict[str, Tensor] = {}
    with together("save"):
        folder, holdings = Path(path).expanduser(), Holdings(model)
        record = {
            "extra": encode(extra, "extra", tensors),
            "rest": encode(holdings.rest, "the model's state_dict()", tensors),
            "random": encode(random_state(), "the random state", tensors),
        }
        held = {f"weights/{h.name}": (h, h.master) for h in holdings.parameters.values()}
        described = None
        if optimizer is not None:
            described, state = optimizer_state.describe(optimizer, holdings)
            held |= state
        for stream, (holding, tensor) in held.items():
            start, run = holding.share_to_write(tensor)
            if len(run):
                tensors[f"{stream}/{start}"] = run.contiguous()
        if rank() == 0:  # what is the same on all ranks
            record["ranks"] = world_size()
            record["optimizer"] = encode(described, "the optimizer", tensors)
            record["parameters"] = [
                {
                    "names": holding.names,
                    "shape": holding.slot.shape,
                    "strides": holding.slot.strides,
                    "dtype": str(holding.master.dtype),
                }
                for holding in holdings.parameters.values()
            ]
    files.write(folder, tensors, record)


@torch.no_grad()
def export(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write one safetensors file that the plain model loads strictly. Every rank calls it.

    Rank 0 alone holds all the weights, on the CPU. Buffers are rank 0's.
    """
    with together("export"):
        file, holdings = Path(path).expanduser(), Holdings(model)
        for name, value in holdings.rest.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                raise Unsupported(
                    f"{name} is not a dense tensor, so safetensors cannot hold it: use dp.save"
                )
    tensors: dict[str, Tensor] = {}

    def keep(names: list[str], whole: Tensor) -> None:
        for name in names if rank() == 0 else ():  # a copy each: safetensors has no ties
            tensors[name] = whole.to("cpu", memory_format=torch.contiguous_format, copy=True)

    for bucket in holdings.buckets:
        for slot, whole in zip(bucket.slots, bucket.full_weights(), strict=True):
            if slot.param in holdings.parameters:
                keep(holdings.parameters[slot.param].names, whole)
    for holding in holdings.parameters.values():
        if holding.bucket is None:
            keep(holding.names, holding.master)
    for name, value in holdings.rest.items():
        keep([name], value.detach())

    with together("export"), files.naming(file, "write"):
        if rank() == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.parent / f".{file.name}.{secrets.token_hex(4)}"
            try:
                files.write_tensors(unfinished, tensors, {"format": "pt"})  # for transformers
                unfinished.replace(file)
            finally:
                unfinished.unlink(missing_ok=True)
