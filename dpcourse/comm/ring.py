"""Reduce-scatter, all-gather and all-reduce around a ring, from sends and receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dpcourse.comm.communicator import Communicator


class Ring:
    """Some of a communicator's ranks (all, by default), each sending to the next."""

    def __init__(self, comm: Communicator, members: Sequence[int] | None = None) -> None:
        members = range(comm.size) if members is None else members
        self.comm, self.size, self.rank = comm, len(members), members.index(comm.rank)
        self.next, self.previous = members[(self.rank + 1) % self.size], members[self.rank - 1]

    def exchange(self, send: Tensor, recv: Tensor) -> None:
        self.comm.exchange(send=send, to=self.next, recv=recv, source=self.previous)

    def reduce_scatter(self, chunks: Sequence[Tensor], out: Tensor) -> None:
        """Sum chunk r over all ranks into rank r's `out`. Sends (d-1)/d of the chunks."""
        running = chunks[self.rank - 1]
        for hop in range(self.size - 1):
            own = chunks[(self.rank - hop - 2) % self.size]
            incoming = torch.empty_like(own)
            self.exchange(send=running, recv=incoming)
            running = incoming.add_(own)
        out.copy_(running)

    def all_gather(self, chunks: Sequence[Tensor]) -> None:
        """Fill every chunk r from rank r. Sends (d-1)/d of the chunks."""
        for hop in range(self.size - 1):
            self.exchange(send=chunks[self.rank - hop], recv=chunks[self.rank - hop - 1])

    def all_reduce(self, flat: Tensor) -> None:
        """Sum `flat` over all ranks in place. Sends 2(d-1)/d of it, in 2(d-1) hops."""
        chunks = flat.tensor_split(self.size)
        self.reduce_scatter(chunks, out=chunks[self.rank])
        self.all_gather(chunks)
