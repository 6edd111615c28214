"""Moving payload through the backend: every hop is counted, and paced if a link is emulated."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from dpcourse.comm import probes
from dpcourse.comm.activity import Need
from dpcourse.comm.control import ControlLine, Header
from dpcourse.comm.strict import StrictQueue
from dpcourse.comm.world import World

# On gloo our worker thread races any raw sends of the user's, and this keeps the two apart.
# NCCL ignores it, and needs none: there one thread issues both.
_TAG = 0xD9C0
_SEGMENT_BYTES = 2**22  # a larger one leaves the cache, and a smaller one costs more in Python


class Message(NamedTuple):
    tensor: Tensor
    peer: int  # in the whole world


class Transport:
    def __init__(self, group: dist.ProcessGroup, shared: World, control: ControlLine) -> None:
        self._group, self._world, self._control = group, shared, control
        self._members = tuple(dist.get_process_group_ranks(group))
        self._own = dist.get_rank()
        self._on_cpu = shared.device.type == "cpu"

    def hop(self, sends: list[Message], receives: list[Message], *, check: bool) -> None:
        """Send and receive at once. With `check`, each receiver first reads a header."""
        sends, receives = _deliver_to_self(self._own, sends, receives)
        if not sends and not receives:
            return
        self._watch([m.tensor for m in sends], [m.tensor for m in receives])
        # Both backends read and write memory in order, whatever the strides say.
        incoming = [Message(m.tensor.contiguous(), m.peer) for m in receives]
        outgoing = [Message(_clear_of(incoming, m.tensor.contiguous()), m.peer) for m in sends]

        started, link = time.monotonic(), self._world.link
        announced, works = [], []
        if check or link is not None:  # a header also says when its sender was ready
            announced = [self._control.announce(self._header(m), m.peer) for m in sends]
            if self._on_cpu:  # gloo blocks the host, and a peer may need ours to go on
                works, outgoing = self._post(outgoing, []), []
            for message in receives:
                header = self._control.expect(self._header(message), message.peer)
                started = max(started, header.posted_at)
        works += self._post(outgoing, incoming)
        self._control.wait(*announced)
        self._wait(works, _needs(sends, receives))
        for wanted, arrived in zip(receives, incoming, strict=True):
            if arrived.tensor is not wanted.tensor:
                wanted.tensor.copy_(arrived.tensor)

        sent, received = _bytes_by_peer(sends), _bytes_by_peer(receives)
        self._record(sent, received)
        if link is not None:
            _sleep_until(started + max(link.seconds(self._own, each) for each in (sent, received)))

    def stream(
        self, send: Message, recv: Message, *, keep: bool, after: Iterable[object] = ()
    ) -> Iterator[tuple[slice, Tensor]]:
        """One hop of flat tensors, which yields each part of the incoming one as it arrives.

        Without `keep`, `recv` only says what to expect, and a part is valid until the next. On gloo
        the parts are segments, two on their way at a time, so that the data stays in the cache from
        the sender's socket to the caller. NCCL does the like inside its own kernels.

        `after` is a stream that is still filling `send`. Each part goes on as soon as it is ready.
        """
        if not self._on_cpu or self._world.link is not None:
            complete(after)
            inbox = recv.tensor if keep else torch.empty_like(recv.tensor)
            self.hop([send], [Message(inbox, recv.peer)], check=False)
            yield slice(None), inbox
            return
        self._watch([send.tensor], [recv.tensor] if keep else [])
        length, step = recv.tensor.numel(), _SEGMENT_BYTES // recv.tensor.itemsize
        spare = recv.tensor if keep else recv.tensor.new_empty(min(length, 2 * step))
        starts = range(0, length, step)
        inboxes = [spare[start % spare.numel() :][: min(step, length - start)] for start in starts]
        to, source = self._members.index(send.peer), self._members.index(recv.peer)
        segments = send.tensor.contiguous().split(step) if send.tensor.numel() else ()
        tag = _TAG + keep  # apart from those of `after`, which are on their way at the same time
        receives = (self._group.recv([inbox], source, tag) for inbox in inboxes)
        sends = (self._group.send([each], to, tag) for each, _ in zip_longest(segments, after))

        with self._world.activity.waiting(_needs([send], [recv])):
            arriving, leaving = deque(islice(receives, 2)), list(islice(sends, 2))
            for start, inbox in zip(starts, inboxes, strict=True):
                arriving.popleft().wait(self._world.timeout)
                yield slice(start, start + step), inbox
                arriving += islice(receives, 1)
                leaving += islice(sends, 1)
            for work in [*leaving, *sends]:
                work.wait(self._world.timeout)
        self._record({send.peer: send.tensor.nbytes}, {recv.peer: recv.tensor.nbytes})

    def native(
        self, start: Callable[[], Any], source: Tensor, target: Tensor, *, sent: int, hops: int
    ) -> None:
        """Run a backend's collective, charged and paced as a ring that sends `sent` bytes."""
        started, link = time.monotonic(), self._world.link
        self._watch([source], [target])
        place = self._members.index(self._own)
        peers = [*self._members[place + 1 :], *self._members[:place]]
        self._wait([start()], tuple(Need(peer, "send") for peer in peers))
        self._record({peers[0]: sent}, {peers[-1]: sent}, hops, "native")
        if link is not None:
            slowest = max(link.seconds(self._own, {peer: sent // hops}) for peer in peers)
            _sleep_until(started + hops * slowest)

    def _header(self, message: Message) -> Header:
        return Header.of(describe(message.tensor), self._members)

    def _post(self, sends: list[Message], receives: list[Message]) -> list[dist.Work]:
        """Start the messages as one batch: apart, NCCL would run them one after another."""
        batch = [
            # As bytes, because NCCL does not know every dtype.
            c10d.P2POp(start, as_bytes(tensor), peer, self._group, _TAG)
            for start, messages in ((c10d.irecv, receives), (c10d.isend, sends))
            for tensor, peer in messages
            if tensor.numel()
        ]
        with self._world.activity.waiting(_needs(sends, receives)):
            return c10d.batch_isend_irecv(batch) if batch else []

    def _wait(self, works: Sequence[dist.Work], needs: tuple[Need, ...]) -> None:
        with self._world.activity.waiting(needs):
            for work in works:
                if self._on_cpu:
                    work.wait(self._world.timeout)  # a subgroup does not inherit the world's
                else:
                    work.wait()  # orders the stream; a timeout would make it block the host

    def _record(self, sent: dict[int, int], received: dict[int, int], *details: Any) -> None:
        operation = self._world.activity.operation
        assert operation is not None
        probes.record(probes.Transfer(operation.name, sent, received, *details))

    def _watch(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if isinstance(queue := self._world.queue, StrictQueue):
            queue.watch(inputs, outputs=False)
            queue.watch(outputs, outputs=True)


def complete(stream: Iterable[object]) -> None:
    for _ in stream:
        pass


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} × {str(tensor.dtype).removeprefix('torch.')}"


def as_bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _clear_of(incoming: list[Message], tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if this hop would overwrite it while it is being sent."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    overlaps = any(t.data_ptr() < end and start < t.data_ptr() + t.nbytes for t, _ in incoming)
    return tensor.clone() if overlaps else tensor


def _deliver_to_self(
    own: int, sends: list[Message], receives: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Copy a rank's messages to itself, so that a ring of one needs no special case."""
    sources = [m.tensor for m in sends if m.peer == own]
    targets = [m.tensor for m in receives if m.peer == own]
    if list(map(describe, sources)) != list(map(describe, targets)):
        raise ValueError(f"what rank {own} sends to itself, it must receive in the same exchange")
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.reshape(target.shape))
    return [m for m in sends if m.peer != own], [m for m in receives if m.peer != own]


def _needs(sends: list[Message], receives: list[Message]) -> tuple[Need, ...]:
    senders, receivers = ({m.peer: None for m in messages} for messages in (receives, sends))
    return (
        *(Need(peer, "send") for peer in senders),
        *(Need(peer, "receive") for peer in receivers),
    )


def _bytes_by_peer(messages: list[Message]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for tensor, peer in messages:
        sizes[peer] += tensor.nbytes
    return sizes


def _sleep_until(deadline: float) -> None:
    time.sleep(max(0.0, deadline - time.monotonic()))
