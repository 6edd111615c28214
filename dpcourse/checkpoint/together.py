"""Steps that every rank takes alone, but that must fail on all of them or on none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from dpcourse.comm.world import communicator, world_size
from dpcourse.errors import Unsupported

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or cannot be loaded. The message names the file."""


@contextmanager
def naming(file: Path, action: str) -> Iterator[None]:
    """Say which file the system's or safetensors' complaint is about."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, FileExistsError):
            cause = "a file is in the way, and a checkpoint is a folder"
        raise CheckpointError(f"cannot {action} {file}: {cause}") from error


@contextmanager
def together(step: str) -> Iterator[None]:
    """Wait for all ranks at the end of the block. If it raised on any of them, raise on all."""
    try:
        yield
    except Exception as error:
        from_each_rank(f"{type(error).__name__}: {error}"[:2000], step)
        raise
    for other, failure in enumerate(from_each_rank("", step)):
        if failure:
            kind = Unsupported if failure.startswith("Unsupported") else CheckpointError
            raise kind(f"rank {other} failed in {step}. {failure}")


def from_each_rank(value: T, step: str) -> list[T]:
    """Every rank's small value, by rank."""
    values = [value] * world_size()
    if len(values) > 1:
        # The collective names a rank that never comes. gloo cannot fill inference tensors.
        with communicator().collective(step, ""), torch.inference_mode(False):
            dist.all_gather_object(values, value)
    return values
