"""Steps that every rank takes alone, but that must fail on all of them or on none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dpcourse.comm.world import communicator, rank, world_size
from dpcourse.errors import Unsupported


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or cannot be loaded. The message names the file."""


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


def from_each_rank(text: str, step: str) -> list[str]:
    """Every rank's short text, as control traffic: each fills its own row of a table of zeros."""
    if world_size() == 1:
        return [text]
    comm, own = communicator(), text.encode(errors="backslashreplace")
    (width,) = comm.agree([len(own)], step)
    if not width:
        return [""] * comm.size
    mine = (bytes(rank() * width) + own).ljust(comm.size * width, b"\0")
    table = bytes(comm.agree(list(mine), step))
    return [table[at : at + width].rstrip(b"\0").decode() for at in range(0, len(table), width)]
