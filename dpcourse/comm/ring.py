"""Reduce-scatter, all-gather and all-reduce around a ring, from sends and receives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from dpcourse.comm.communicator import Communicator, communicator
from dpcourse.comm.transport import Message, complete, describe


class Ring:
    """Some of a communicator's ranks (all, by default), each sending to the next.

    Use it inside `comm.collective`, which has checked that the ranks agree.
    """

    def __init__(self, comm: Communicator, members: Sequence[int] | None = None) -> None:
        members = range(comm.size) if members is None else members
        self.comm = comm
        self.size = len(members)
        self.rank = members.index(comm.rank)
        self._next = members[(self.rank + 1) % self.size]
        self._previous = members[self.rank - 1]

    def exchange(self, send: Tensor, recv: Tensor) -> None:
        self.comm.exchange(send=send, to=self._next, recv=recv, source=self._previous)

    def stream(
        self, send: Tensor, recv: Tensor, keep: bool, after: Iterable[object] = ()
    ) -> Iterator[tuple[slice, Tensor]]:
        """An exchange that hands over what arrives part by part, and stores it only if `keep`."""
        to, source = self.comm.members[self._next], self.comm.members[self._previous]
        return self.comm.transport.stream(
            Message(send, to), Message(recv, source), keep=keep, after=after
        )

    def reduce_scatter(
        self, chunks: Sequence[Tensor], sums: Sequence[Tensor] = (), divisor: int = 1
    ) -> Tensor:
        """Sum chunk r over all ranks onto rank r, and return it. Sends (d-1)/d of the chunks.

        The running sum of chunk i is kept in `sums[i]`, by default the chunk itself.
        """
        sums = sums or chunks
        complete(self._summing(chunks, sums, divisor))
        return sums[self.rank]

    def _summing(
        self, chunks: Sequence[Tensor], sums: Sequence[Tensor], divisor: int
    ) -> Iterator[Tensor]:
        """The reduce-scatter's hops. The last yields each part of this rank's sum as it is done."""
        if self.size == 1:
            yield divide(sums[0].copy_(chunks[0]), divisor)
        running = chunks[self.rank - 1]
        for hop in range(self.size - 1):
            index = (self.rank - hop - 2) % self.size
            for total in self._pass_on(running, chunks[index], sums[index]):
                if index == self.rank:
                    yield divide(total, divisor)
            running = sums[index]

    def _pass_on(self, send: Tensor, own: Tensor, total: Tensor) -> Iterator[Tensor]:
        """Send one running sum, and add `own` to the one that arrives while it is in the cache."""
        for part, incoming in self.stream(send, own, keep=False):
            yield torch.add(own[part], incoming, out=total[part])

    def all_gather(self, chunks: Sequence[Tensor], after: Iterable[object] = ()) -> None:
        """Fill every chunk r from rank r. Sends (d-1)/d of the chunks.

        If `after` is still making this rank's chunk, each part leaves while it is in the cache.
        """
        for hop in range(self.size - 1):
            send, recv = chunks[self.rank - hop], chunks[self.rank - hop - 1]
            complete(self.stream(send, recv, keep=True, after=after))
        complete(after)  # a ring of one has no hop to do it

    def all_reduce(self, flat: Tensor, divisor: int = 1) -> None:
        """Sum `flat` over all ranks in place. Sends 2(d-1)/d of it, in 2(d-1) hops."""
        chunks = flat.tensor_split(self.size)
        self.all_gather(chunks, after=self._summing(chunks, chunks, divisor))


def divide(tensor: Tensor, divisor: int) -> Tensor:
    return tensor if divisor == 1 else tensor.div_(divisor)


@contextmanager
def flattened(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor` as one run of memory. If that takes a copy, changes are written back."""
    dense = tensor.contiguous()
    yield dense.view(-1)
    if dense is not tensor:
        tensor.copy_(dense)


def ring_all_reduce(tensor: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Replace `tensor`, of any shape, stride or length, with its sum over all ranks."""
    comm = communicator(group)
    tensor = comm.check_tensor(tensor, "tensor")
    with comm.collective("ring_all_reduce", f"of {describe(tensor)}"), flattened(tensor) as flat:
        Ring(comm).all_reduce(flat)


def ring_reduce_scatter(
    output: Tensor, input: Tensor, group: dist.ProcessGroup | None = None
) -> None:
    """Sum `input` over all ranks, and leave the r-th of its d equal parts in rank r's `output`."""
    comm = communicator(group)
    output, input = _part_and_whole(comm, output, "output", input, "input")
    with comm.collective("ring_reduce_scatter", f"of {describe(input)}"), flattened(output) as flat:
        # `input` is left as it was. One spare buffer is sent while the other fills.
        spares = [torch.empty_like(flat) for _ in range(min(comm.size - 2, 2))]
        sums = [flat] * comm.size
        for hop in range(comm.size - 2):
            sums[(comm.rank - hop - 2) % comm.size] = spares[hop % 2]
        Ring(comm).reduce_scatter(input.reshape(-1).tensor_split(comm.size), sums)


def ring_all_gather(output: Tensor, input: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Fill `output` with every rank's `input`, in rank order."""
    comm = communicator(group)
    input, output = _part_and_whole(comm, input, "input", output, "output")
    with comm.collective("ring_all_gather", f"of {describe(output)}"), flattened(output) as flat:
        chunks = flat.tensor_split(comm.size)
        chunks[comm.rank].copy_(input.reshape(-1))
        Ring(comm).all_gather(chunks)


def _part_and_whole(
    comm: Communicator, part: Tensor, part_name: str, whole: Tensor, whole_name: str
) -> tuple[Tensor, Tensor]:
    part, whole = comm.check_tensor(part, part_name), comm.check_tensor(whole, whole_name)
    if whole.numel() != comm.size * part.numel() or whole.dtype != part.dtype:
        raise ValueError(
            f"{whole_name} must hold {comm.size} times {part_name}, one for each rank, "
            f"but {whole_name} is {describe(whole)} and {part_name} is {describe(part)}"
        )
    return part, whole
