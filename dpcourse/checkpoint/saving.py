"""`save`, in which each rank writes its own part, and `export`, which makes one plain file."""

from __future__ import annotations

import os
import secrets
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpcourse.checkpoint import files, optimizer_state
from dpcourse.checkpoint.model_state import ModelState
from dpcourse.checkpoint.randomness import random_state
from dpcourse.checkpoint.together import naming, together
from dpcourse.checkpoint.values import encode
from dpcourse.comm.world import rank, world_size
from dpcourse.errors import Unsupported
from dpcourse.parallel.interop import edits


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
        folder, local = files.as_path(path), ModelState(model)
        record = {
            "extra": encode(extra, "extra", tensors),
            "rest": encode(local.rest, "the model's state_dict()", tensors),
            "random": encode(random_state(), "the random state", tensors),
        }
        held = {f"weights/{e.name}": (e, e.master) for e in local.parameters.values()}
        described = None
        if optimizer is not None:
            described, state = optimizer_state.describe(optimizer, local)
            held |= state
        for stream, (entry, tensor) in held.items():
            start, run = entry.run_to_write(tensor)
            if len(run):
                tensors[f"{stream}/{start}"] = run.contiguous()
        if rank() == 0:  # what is the same on all ranks
            record["ranks"] = world_size()
            record["optimizer"] = encode(described, "the optimizer", tensors)
            record["parameters"] = [
                {
                    "names": entry.names,
                    "shape": entry.slot.shape,
                    "strides": entry.slot.strides,
                    "dtype": str(entry.master.dtype),
                }
                for entry in local.parameters.values()
            ]
    files.write(folder, tensors, record)


@torch.no_grad()
def export(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write one safetensors file that the plain model loads strictly. Every rank calls it.

    Rank 0 alone holds all the weights, on the CPU. Buffers are rank 0's.
    """
    with together("export"):
        file, local = files.as_path(path), ModelState(model)
        for name, value in local.rest.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                raise Unsupported(
                    f"{name} is not a dense tensor, so safetensors cannot hold it: use dp.save"
                )
    tensors: dict[str, Tensor] = {}

    def keep(names: list[str], whole: Tensor) -> None:
        for name in names if rank() == 0 else ():  # a copy each: safetensors has no ties
            tensors[name] = whole.to("cpu", memory_format=torch.contiguous_format, copy=True)

    for bucket in local.buckets:
        for slot, whole in zip(bucket.slots, edits.full_weights(bucket), strict=True):
            if slot.param in local.parameters:
                keep(local.parameters[slot.param].names, whole)
    for entry in local.parameters.values():
        if entry.bucket is None:
            keep(entry.names, entry.master)
    for name, value in local.rest.items():
        keep([name], value.detach())

    with together("export"), naming(file, "write"):
        if rank() == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.parent / f".{file.name}.{secrets.token_hex(4)}"
            try:
                files.write_tensors(unfinished, tensors, {"format": "pt"})  # for transformers
                unfinished.replace(file)
            finally:
                unfinished.unlink(missing_ok=True)
