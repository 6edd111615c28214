"""All-reduce up and down a binomial tree: few hops, but each carries the whole tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from dpcourse.comm.communicator import Communicator


def tree_distances(size: int) -> list[int]:
    """1, 2, 4, …: how far apart partners are in each of the ⌈log₂ d⌉ rounds."""
    return [2**round_ for round_ in range((size - 1).bit_length())]


class Tree:
    """A rank's parent is its number with the lowest set bit cleared. Rank 0 is the root."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._parent = comm.rank & (comm.rank - 1) if comm.rank else None
        self._children = [
            comm.rank + distance
            for distance in tree_distances(comm.size)
            if comm.rank % (2 * distance) == 0 and comm.rank + distance < comm.size
        ]

    def reduce(self, flat: Tensor) -> None:
        """Leave the sum over all ranks in the root's `flat`, and partial sums in the others'."""
        if self._children:
            incoming = torch.empty_like(flat)
            for child in self._children:
                self.comm.exchange(recv=incoming, source=child)
                flat.add_(incoming)
        if self._parent is not None:
            self.comm.exchange(send=flat, to=self._parent)

    def broadcast(self, flat: Tensor) -> None:
        """Give every rank the root's `flat`."""
        if self._parent is not None:
            self.comm.exchange(recv=flat, source=self._parent)
        for child in reversed(self._children):  # the farthest has the most ranks waiting on it
            self.comm.exchange(send=flat, to=child)

    def all_reduce(self, flat: Tensor) -> None:
        """Sum `flat` over all ranks in place, in 2⌈log₂ d⌉ hops at the root."""
        self.reduce(flat)
        self.broadcast(flat)
