"""Small fixed headers that ranks compare before any payload moves.

gloo accepts a short message in silence and dies on a long one; NCCL hangs or corrupts. So ranks
first say what they are about to do, on a gloo group of their own that works under any launcher.
"""

from __future__ import annotations

import copy
import os
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dpcourse import _torch
from dpcourse.comm.runtime import network, probes
from dpcourse.comm.runtime.activity import Activity, Disagreement, Need, Operation
from dpcourse.comm.runtime.advice import advice_for
from dpcourse.errors import OutOfStep

_HEADER = struct.Struct("<I?id111s")
_SIDES: tuple[Literal["send", "receive"], ...] = ("send", "receive")

N = TypeVar("N", int, float)


class Header(NamedTuple):
    digest: int  # of all that must agree; the text is for people and may be cut short
    collective: bool
    rank: int
    posted_at: float
    text: str

    @classmethod
    def unpack(cls, data: bytes | bytearray, offset: int = 0) -> Header:
        digest, collective, rank, posted_at, text = _HEADER.unpack_from(data, offset)
        return cls(digest, collective, rank, posted_at, text.rstrip(b"\0").decode(errors="ignore"))

    def pack(self) -> bytes:
        return _HEADER.pack(*self[:-1], self.text.encode())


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
        self._unnumbered = {(peer, to): (Need(peer, to),) for peer in members for to in _SIDES}
        self._activity = activity
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        # A store can outlive its process group, so each opening takes fresh keys.
        name = f"dpcourse/{zlib.crc32(str(members).encode())}"
        opening = _torch.own_store(name).add(f"opened by {self._rank}", 1)
        store = _torch.own_store(f"{name}/{opening}")
        address = network.own_address(store, self._rank, members)
        if os.environ.get("GLOO_SOCKET_IFNAME"):
            address = None
        self._gloo = _torch.gloo_group(
            store, self._index[self._rank], len(members), timeout, address
        )

    def reporting_to(self, activity: Activity) -> ControlLine:
        """The same line, for another thread. The two must take turns."""
        line = copy.copy(self)
        vars(line)["_activity"] = activity
        return line

    def header(self, text: str, members: Sequence[int], number: int | None = None) -> Header:
        digest = zlib.crc32(f"{text} {members} {number}".encode())
        if len(members) < self._world_size:
            text += f" among ranks {list(members)}"
        return Header(digest, number is not None, self._rank, time.monotonic(), text)

    def announce(self, header: Header, peer: int) -> Posted:
        """Start telling `peer` about a message that it should be expecting."""
        return self._send(header.pack() * 2, peer)

    def expect(self, expected: Header, peer: int) -> Header:
        """Read what `peer` announces, and raise unless it is `expected`."""
        self.wait(incoming := self._receive(2 * _HEADER.size, peer))
        announced = Header.unpack(incoming.data)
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
        for _ in self.confirming(operation):
            pass

    def confirming(self, operation: Operation) -> Iterator[int]:
        """`confirm` in parts. It yields the header's digest each time before it would wait."""
        own = low = high = self.header(str(operation), operation.members, operation.number)
        message = own.pack() * 2
        for ahead, behind in _rounds(operation.members, self._rank):
            incoming, outgoing = self._receive(len(message), behind), self._send(message, ahead)
            yield own.digest
            self._activity.needs = (incoming.need, outgoing.need)
            incoming.work.wait(self._timeout)
            digest = own.digest.to_bytes(4, "little")
            if not incoming.data[:4] == incoming.data[_HEADER.size :][:4] == digest:
                their_low, their_high = _unpack_pair(incoming.data)
                if not their_low.collective:
                    raise self._out_of_step(
                        Disagreement(behind, True),
                        f"sends {their_low.text}, but rank {own.rank} is in {own.text}",
                    )
                low, high = min(low, their_low), max(high, their_high)
                message = low.pack() + high.pack()
            self._activity.needs = (outgoing.need,)
            outgoing.work.wait(self._timeout)
        self._activity.needs = ()
        if low.digest != high.digest:
            other = high if own.digest == low.digest else low
            raise self._out_of_step(
                Disagreement(other.rank, True),
                f"is in {other.text}, but rank {own.rank} is in {own.text}. "
                + advice_for(own.text, other.text),
            )

    def maximum(
        self,
        values: array[N],
        members: tuple[int, ...],
        tag: int = 0,
        finish_check: Callable[[Posted, Posted], object] = lambda *_: None,
    ) -> list[N]:
        """The elementwise maximum of a few numbers, whose count a header confirms.

        With a `tag` they travel beside that header, as payload does, and save a round trip.
        """
        for ahead, behind in _rounds(members, self._rank) if values else ():
            incoming = self._receive(len(values) * values.itemsize, behind, tag)
            outgoing = self._send(values.tobytes(), ahead, tag)
            finish_check(incoming, outgoing)
            self.wait(outgoing, incoming)
            theirs: array[N] = array(values.typecode, incoming.data)
            values = array(values.typecode, np.maximum(values, theirs).tobytes())
        return values.tolist()

    def wait(self, *messages: Posted) -> None:
        self._activity.needs = tuple(message.need for message in messages)
        for message in messages:
            message.work.wait(self._timeout)
        self._activity.needs = ()

    def _out_of_step(self, disagreement: Disagreement, difference: str) -> OutOfStep:
        self._activity.disagreement = disagreement
        return OutOfStep(f"rank {disagreement.peer} {difference}")

    def _send(self, message: bytes, peer: int, tag: int = 0) -> Posted:
        """Only untagged messages are matched by their order, so only those are numbered."""
        sent, data = self._activity.headers_sent, bytearray(message)
        sent[peer] += not tag
        if probes.transfer_listeners:
            probes.record(probes.Transfer("control", {peer: len(data)}, {}, 0, "control"))
        self._activity.needs = self._unnumbered[peer, "receive"]
        work = self._gloo.send([torch.frombuffer(data, dtype=torch.uint8)], self._index[peer], tag)
        return Posted(work, Need(peer, "receive", None if tag else sent[peer]), data)

    def _receive(self, size: int, peer: int, tag: int = 0) -> Posted:
        asked, data = self._activity.headers_asked, bytearray(size)
        asked[peer] += not tag
        self._activity.needs = self._unnumbered[peer, "send"]
        work = self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], self._index[peer], tag)
        return Posted(work, Need(peer, "send", None if tag else asked[peer]), data)


def _unpack_pair(pair: bytearray) -> tuple[Header, Header]:
    return Header.unpack(pair), Header.unpack(pair, _HEADER.size)


@cache
def _rounds(members: tuple[int, ...], rank: int) -> list[tuple[int, int]]:
    """Peers at distances 1, 2, 4, …: after these rounds every rank has heard from all, in part
    at second hand. Some news arrives twice, which a minimum or a maximum does not mind."""
    own, size = members.index(rank), len(members)
    distances = [2**round_ for round_ in range((size - 1).bit_length())]
    return [(members[(own + far) % size], members[(own - far) % size]) for far in distances]
