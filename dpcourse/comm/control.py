"""Small fixed headers that ranks compare before any payload moves.

gloo accepts a short message in silence and dies on a long one; NCCL hangs or corrupts. So ranks
first say what they are about to do, on a gloo group of their own that works under any launcher.
"""

from __future__ import annotations

import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from dpcourse.comm import probes
from dpcourse.comm.activity import Activity, Disagreement, Need, Operation
from dpcourse.errors import OutOfStep

_UNITS_ADVICE = (
    ", and at stage 3 the same units. If ranks take different branches, give units= a module "
    "that encloses them"
)
_HEADER = struct.Struct("<I?id111s")


class Header(NamedTuple):
    digest: int  # of all that must agree; the text is for people and may be cut short
    collective: bool
    rank: int
    posted_at: float
    text: str

    @classmethod
    def of(cls, text: str, members: Sequence[int], number: int | None = None) -> Header:
        digest = zlib.crc32(f"{text} {members} {number}".encode())
        if len(members) < dist.get_world_size():
            text += f" among ranks {list(members)}"
        return cls(digest, number is not None, dist.get_rank(), time.monotonic(), text)

    def pack(self) -> bytes:
        return _HEADER.pack(*self[:-1], self.text.encode())

    @classmethod
    def unpack(cls, data: bytes) -> Header:
        digest, collective, rank, posted_at, text = _HEADER.unpack(data)
        return cls(digest, collective, rank, posted_at, text.rstrip(b"\0").decode(errors="ignore"))


class Posted(NamedTuple):
    """A control message on its way."""

    work: dist.Work
    need: Need
    data: bytearray


class ControlLine:
    """A CPU side group. Opening one needs all of `members`, and no other rank."""

    def __init__(self, members: Sequence[int], timeout: timedelta, activity: Activity) -> None:
        self._index = {rank: index for index, rank in enumerate(members)}
        self._timeout = timeout
        self._activity = activity
        store = dist.distributed_c10d._get_default_store()
        # A store can outlive its process group, so each opening takes fresh keys.
        name = f"dpcourse/{zlib.crc32(str(members).encode())}"
        opening = store.add(f"{name}/opened by {dist.get_rank()}", 1)
        self._gloo: Any = dist.ProcessGroupGloo(
            PrefixStore(f"{name}/{opening}", store),
            self._index[dist.get_rank()],
            len(members),
            timeout,
        )

    def announce(self, header: Header, peer: int) -> Posted:
        """Start telling `peer` about a message that it should be expecting."""
        return self._send(header.pack() * 2, peer)

    def expect(self, expected: Header, peer: int) -> Header:
        """Read what `peer` announces, and raise unless it is `expected`."""
        announced, _ = self._headers(self._receive(2 * _HEADER.size, peer))
        if announced.digest != expected.digest:
            verb = "is in" if announced.collective else "sends"
            raise self._out_of_step(
                Disagreement(peer, announced.collective),
                f"{verb} {announced.text}, "
                f"but rank {expected.rank} waits to receive {expected.text}",
            )
        return announced

    def confirm(self, operation: Operation) -> None:
        """Return once every member has entered this same collective; else raise on all of them."""
        own = low = high = Header.of(str(operation), operation.members, operation.number)
        for ahead, behind in _rounds(operation.members):
            incoming = self._receive(2 * _HEADER.size, behind)
            outgoing = self._send(low.pack() + high.pack(), ahead)
            their_low, their_high = self._headers(incoming, outgoing)
            if not their_low.collective:
                raise self._out_of_step(
                    Disagreement(behind, True),
                    f"sends {their_low.text}, but rank {own.rank} is in {own.text}",
                )
            self.wait(outgoing)
            low, high = min(low, their_low), max(high, their_high)
        if low.digest != high.digest:
            other = high if own.digest == low.digest else low
            raise self._out_of_step(
                Disagreement(other.rank, True),
                f"is in {other.text}, but rank {own.rank} is in {own.text}. "
                "Every rank must call the same collectives in the same order"
                + (_UNITS_ADVICE if " of unit " in own.text + other.text else ""),
            )

    def maximum(self, values: Tensor, members: Sequence[int]) -> Tensor:
        """The elementwise maximum of a small CPU tensor, once its shape has been confirmed."""
        for ahead, behind in _rounds(members):
            incoming = self._receive(values.nbytes, behind)
            self.wait(self._send(values.numpy().tobytes(), ahead), incoming)
            values = torch.maximum(values, torch.frombuffer(incoming.data, dtype=values.dtype))
        return values

    def wait(self, *messages: Posted) -> None:
        with self._activity.waiting(tuple(message.need for message in messages)):
            for message in messages:
                message.work.wait(self._timeout)

    def _out_of_step(self, disagreement: Disagreement, difference: str) -> OutOfStep:
        self._activity.disagreement = disagreement
        return OutOfStep(f"rank {disagreement.peer} {difference}")

    def _headers(self, incoming: Posted, *also_pending: Posted) -> tuple[Header, Header]:
        with self._activity.waiting(tuple(m.need for m in (incoming, *also_pending))):
            incoming.work.wait(self._timeout)
        data = bytes(incoming.data)
        return Header.unpack(data[: _HEADER.size]), Header.unpack(data[_HEADER.size :])

    def _send(self, message: bytes, peer: int) -> Posted:
        self._activity.headers_sent[peer] += 1
        need, data = Need(peer, "receive", self._activity.headers_sent[peer]), bytearray(message)
        probes.record(probes.Transfer("control", {peer: len(data)}, {}, hops=0, kind="control"))
        with self._activity.waiting((Need(peer, "receive"),)):
            work = self._gloo.send([_as_tensor(data)], self._index[peer], 0)
        return Posted(work, need, data)

    def _receive(self, size: int, peer: int) -> Posted:
        self._activity.headers_asked[peer] += 1
        need, data = Need(peer, "send", self._activity.headers_asked[peer]), bytearray(size)
        with self._activity.waiting((Need(peer, "send"),)):
            work = self._gloo.recv([_as_tensor(data)], self._index[peer], 0)
        return Posted(work, need, data)


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _rounds(members: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Peers at distances 1, 2, 4, …: after these rounds every rank has heard from all, in part
    at second hand. Some news arrives twice, which a minimum or a maximum does not mind."""
    own, size = members.index(dist.get_rank()), len(members)
    for round_ in range((size - 1).bit_length()):
        yield members[(own + 2**round_) % size], members[(own - 2**round_) % size]
