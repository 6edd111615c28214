"""The four collectives that training needs, in place on flat buffers: ours, or the backend's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import partial

import torch.distributed as dist
from torch import Tensor

from dpcourse.comm.communicator import Communicator
from dpcourse.comm.ring import Ring, divide
from dpcourse.comm.transport import as_bytes, describe

# torch 2.13 renamed these two.
native_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
native_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives(ABC):
    """`label` says whose data it is, in headers, timelines and failure reports."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size

    def own_chunk(self, flat: Tensor) -> Tensor:
        return flat.tensor_split(self.size)[self.rank]

    def all_reduce(self, flat: Tensor, label: str, divisor: int = 1) -> None:
        """Leave the sum over ranks, over `divisor`, in `flat`."""
        if self.size > 1:
            with self._collective("all_reduce", flat, label):
                self._all_reduce(flat, divisor)
        else:
            divide(flat, divisor)

    def reduce_scatter(
        self, flat: Tensor, label: str, out: Tensor | None = None, divisor: int = 1
    ) -> Tensor:
        """Sum this rank's chunk over ranks into `out`, or in place. Spoils the other chunks."""
        out = self.own_chunk(flat) if out is None else out
        if self.size == 1:
            return divide(out.copy_(flat), divisor)
        with self._collective("reduce_scatter", flat, label):
            self._reduce_scatter(flat, out, divisor)
        return out

    def all_gather(self, flat: Tensor, label: str) -> None:
        """Fill the other ranks' chunks of `flat`. This rank's must be there already."""
        if self.size > 1:
            with self._collective("all_gather", flat, label):
                self._all_gather(flat)

    def broadcast(self, flat: Tensor, label: str) -> None:
        """Give every rank the first rank's `flat`."""
        if self.size > 1 and flat.numel():
            with self._collective("broadcast", flat, label):
                self._broadcast(as_bytes(flat))

    def _collective(self, name: str, flat: Tensor, label: str) -> AbstractContextManager[None]:
        return self.comm.collective(name, f"of {label} ({describe(flat)})")

    @abstractmethod
    def _all_reduce(self, flat: Tensor, divisor: int) -> None: ...
    @abstractmethod
    def _reduce_scatter(self, flat: Tensor, out: Tensor, divisor: int) -> None: ...
    @abstractmethod
    def _all_gather(self, flat: Tensor) -> None: ...
    @abstractmethod
    def _broadcast(self, flat: Tensor) -> None: ...


class RingCollectives(Collectives):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._ring = Ring(comm)

    def _all_reduce(self, flat: Tensor, divisor: int) -> None:
        self._ring.all_reduce(flat, divisor)

    def _reduce_scatter(self, flat: Tensor, out: Tensor, divisor: int) -> None:
        chunks = flat.tensor_split(self.size)
        sums = [*chunks[: self.rank], out, *chunks[self.rank + 1 :]]
        self._ring.reduce_scatter(chunks, sums, divisor)

    def _all_gather(self, flat: Tensor) -> None:
        self._ring.all_gather(flat.tensor_split(self.size))

    def _broadcast(self, flat: Tensor) -> None:
        chunks = flat.tensor_split(self.size)
        if self.rank == 0:
            self.comm.exchange(send=chunks[1:], to=list(range(1, self.size)))
        else:
            self.comm.exchange(recv=chunks[self.rank], source=0)
        self._ring.all_gather(chunks)


class Alone(RingCollectives):
    """A group of one, which has nothing to send."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self.rank, self.size = 0, 1


class NativeCollectives(Collectives):
    """Sums and then divides: NCCL's own average is wrong in the version that torch 2.11 ships."""

    def _all_reduce(self, flat: Tensor, divisor: int) -> None:
        self._run(partial(dist.all_reduce, flat), flat, flat, laps=2)
        divide(flat, divisor)

    def _reduce_scatter(self, flat: Tensor, out: Tensor, divisor: int) -> None:
        laps = 1 if flat.is_cuda else 2  # gloo all-reduces a copy and keeps a slice
        self._run(partial(native_reduce_scatter, out, flat), flat, out, laps=laps)
        divide(out, divisor)

    def _all_gather(self, flat: Tensor) -> None:
        whole, own = as_bytes(flat), as_bytes(self.own_chunk(flat))
        self._run(partial(native_all_gather, whole, own), flat, flat, laps=1)

    def _broadcast(self, flat: Tensor) -> None:
        self._run(partial(dist.broadcast, flat, self.comm.members[0]), flat, flat, laps=1)

    def _run(self, call: partial[object], flat: Tensor, out: Tensor, laps: int) -> None:
        hops = laps * (self.size - 1)
        start = partial(call, group=self.comm.group, async_op=True)
        self.comm.transport.native(
            start, flat, out, sent=hops * flat.nbytes // self.size, hops=hops
        )
