"""The one door: every send and receive is checked, counted, timed and paced here."""

from __future__ import annotations

import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from dpcourse.comm import probes
from dpcourse.comm.activity import Need, Operation, call_site
from dpcourse.comm.control import Header
from dpcourse.comm.queue import Handle
from dpcourse.comm.strict import StrictQueue
from dpcourse.comm.world import World, world

T = TypeVar("T")

# On gloo our worker thread races any raw sends of the user's, and this keeps the two apart.
# NCCL ignores it, and needs none: there one thread issues both.
_TAG = 0xD9C0


class _Message(NamedTuple):
    tensor: Tensor
    peer: int  # in the whole world


class Communicator:
    """Sends and receives within one process group. `rank` and `size` are the group's."""

    def __init__(self, group: dist.ProcessGroup, shared: World) -> None:
        self.group = group
        self.members = tuple(dist.get_process_group_ranks(group))
        self.rank = dist.get_rank(group)
        self.size = len(self.members)
        self.device = shared.device
        self._world = shared
        self._control = shared.control_line(self.members)
        self._collectives = 0
        self._enclosing: Operation | None = None
        if self.device.type == "cuda":
            # NCCL needs every member in a group's first operation, which a hop may not have.
            shared.queue.drain()
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def exchange(
        self,
        *,
        send: Tensor | Sequence[Tensor] | None = None,
        to: int | Sequence[int] | None = None,
        recv: Tensor | Sequence[Tensor] | None = None,
        source: int | Sequence[int] | None = None,
    ) -> None:
        """One hop: send to rank `to` while receiving from rank `source` into `recv`.

        Either half may be left out, and either may be a list of tensors with a list of ranks.
        Both start together, so ranks that all send to a neighbour do not deadlock.
        """
        sends = self._messages(send, to, "send", "to")
        receives = self._messages(recv, source, "recv", "source")
        if self._in_collective():  # which has compared its header already
            self._hop(sends, receives, announce=self._world.link is not None)
            return
        parts = [f"sending {describe(m.tensor)} to rank {m.peer}" for m in sends]
        parts += [f"receiving {describe(m.tensor)} from rank {m.peer}" for m in receives]
        with self._operation("exchange", f"({', '.join(parts)})", collective=False):
            self._hop(sends, receives, announce=self._world.checks or self._world.link is not None)

    def submit(self, fn: Callable[..., T], *args: Any) -> Handle[T]:
        """Run `fn(*args)` beside compute, after everything submitted before it."""
        return self._world.queue.submit(fn, *args)

    def barrier(self) -> None:
        """Return once every rank's program has got here. It sends no payload."""
        self.agree([0], "barrier")

    def agree(self, values: Sequence[int], name: str = "agreement") -> list[int]:
        """The elementwise maximum of every rank's few integers, as control traffic."""
        with self.collective(name, f"on {len(values)} values" if len(values) > 1 else ""):
            if not values:
                return []
            own = torch.tensor(values, dtype=torch.int32, device="cpu")
            return self._control.maximum(own, self.members).tolist()

    def share(self, value: float, name: str = "sharing a number") -> list[float]:
        """Every rank's number, by rank, as control traffic."""
        with self.collective(name, ""):
            own = torch.full((self.size,), -torch.inf, dtype=torch.float64, device="cpu")
            own[self.rank] = value
            return self._control.maximum(own, self.members).tolist()

    @contextmanager
    def collective(self, name: str, detail: str) -> Iterator[None]:
        """Enclose the hops of one collective: one header, one span, one row in a report."""
        if self._in_collective():
            yield
            return
        with self._operation(name, detail, collective=True) as operation:
            if self._world.checks:
                self._control.confirm(operation)
            self._enclosing = operation
            try:
                yield
            finally:
                self._enclosing = None

    def native(
        self, start: Callable[[], Any], source: Tensor, target: Tensor, *, sent: int, hops: int
    ) -> None:
        """Run a backend's collective, charged and paced as a ring that sends `sent` bytes."""
        assert self._enclosing is not None
        started, link = time.monotonic(), self._world.link
        self._watch([source], [target])
        peers = [peer for peer in self.members if peer != self.members[self.rank]]
        with self._world.activity.waiting(tuple(Need(peer, "send") for peer in peers)):
            self._wait(start())
        ahead, behind = (self.members[(self.rank + step) % self.size] for step in (1, -1))
        probes.record(
            probes.Transfer(self._enclosing.name, {ahead: sent}, {behind: sent}, hops, "native")
        )
        if link is not None and hops:
            slowest = max(link.seconds(dist.get_rank(), {peer: sent // hops}) for peer in peers)
            _sleep_until(started + hops * slowest)

    def check_tensor(self, tensor: object, name: str) -> Tensor:
        """`tensor`, cut loose from autograd, or an error if this group cannot carry it."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
        if tensor.device != self.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but this rank communicates on {self.device}: "
                "move it with .to(dp.device())"
            )
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError(f"{name} has no memory: its storage was freed")
        return tensor.detach()

    def _in_collective(self) -> bool:
        self._world.queue.drain()  # first, so that a queued job's collective is not taken for ours
        return self._enclosing is not None

    @contextmanager
    def _operation(self, name: str, detail: str, *, collective: bool) -> Iterator[Operation]:
        self._collectives += collective
        number = self._collectives if collective else None
        if collective and self.group is not self._world.group:  # two may have the same members
            detail += f" in group {self.group.group_name}"
        operation = Operation(name, detail, self.members, number, call_site())
        lanes: list[probes.Lane] = ["comm"] if self._world.queue.in_job else ["comm", "wait"]
        with (
            self._world.activity.doing(operation),
            probes.span(str(operation), self.device, *lanes),
        ):
            yield operation

    def _messages(self, tensors: Any, peers: Any, name: str, peer_name: str) -> list[_Message]:
        if tensors is None and peers is None:
            return []
        if tensors is None or peers is None:
            raise ValueError(f"exchange needs {name}= and {peer_name}= together")
        if not isinstance(tensors, list | tuple):
            tensors, peers = [tensors], [peers]
        if not isinstance(peers, list | tuple) or len(peers) != len(tensors):
            raise ValueError(f"a list for {name}= needs a list as long for {peer_name}=")
        for peer in peers:
            if not hasattr(peer, "__index__") or not 0 <= peer < self.size:
                raise ValueError(f"{peer_name}={peer!r} is not a rank from 0 to {self.size - 1}")
        return [
            _Message(self.check_tensor(tensor, name), self.members[operator.index(peer)])
            for tensor, peer in zip(tensors, peers, strict=True)
        ]

    def _hop(self, sends: list[_Message], receives: list[_Message], *, announce: bool) -> None:
        own = self.members[self.rank]
        sends, receives = _deliver_to_self(own, sends, receives)
        if not sends and not receives:
            return
        self._watch([m.tensor for m in sends], [m.tensor for m in receives])
        # Both backends read and write memory in order, whatever the strides say.
        incoming = [_Message(m.tensor.contiguous(), m.peer) for m in receives]
        outgoing = [_Message(_clear_of(incoming, m.tensor.contiguous()), m.peer) for m in sends]

        started, works = time.monotonic(), []
        announced = []
        if announce:
            announced = [self._control.announce(self._header(m), m.peer) for m in sends]
            if self.device.type == "cpu":  # gloo blocks the host: a peer may need ours to go on
                works, outgoing = self._post(outgoing, []), []
            for message in receives:
                header = self._control.expect(self._header(message), message.peer)
                started = max(started, header.posted_at)
        works += self._post(outgoing, incoming)
        self._control.wait(*announced)
        with self._world.activity.waiting(_needs(sends, receives)):
            for work in works:
                self._wait(work)
        for wanted, arrived in zip(receives, incoming, strict=True):
            if arrived.tensor is not wanted.tensor:
                wanted.tensor.copy_(arrived.tensor)

        sent, received = _bytes_by_peer(sends), _bytes_by_peer(receives)
        name = self._enclosing.name if self._enclosing else "exchange"
        probes.record(probes.Transfer(name, sent, received))
        if (link := self._world.link) is not None:
            _sleep_until(started + max(link.seconds(own, sent), link.seconds(own, received)))

    def _header(self, message: _Message) -> Header:
        return Header.of(describe(message.tensor), self.members)

    def _post(self, sends: list[_Message], receives: list[_Message]) -> list[dist.Work]:
        """Start the messages as one batch: apart, NCCL would run them one after another."""
        batch = [
            # As bytes, because NCCL does not know every dtype.
            c10d.P2POp(start, as_bytes(tensor), peer, self.group, _TAG)
            for start, messages in ((c10d.irecv, receives), (c10d.isend, sends))
            for tensor, peer in messages
            if tensor.numel()
        ]
        with self._world.activity.waiting(_needs(sends, receives)):
            return c10d.batch_isend_irecv(batch) if batch else []

    def _wait(self, work: dist.Work) -> None:
        if self.device.type == "cuda":
            work.wait()  # orders the stream; a timeout would make it block the host
        else:
            work.wait(self._world.timeout)  # a subgroup does not inherit the world's

    def _watch(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if isinstance(queue := self._world.queue, StrictQueue):
            queue.watch(inputs, outputs=False)
            queue.watch(outputs, outputs=True)


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """This rank's communicator for `group`, or for all ranks.

    Outside `dp.run` and `dp.init`, and on NCCL, all of a group's ranks must make the first call.
    """
    shared = world()
    group = shared.group if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that rank {dist.get_rank()} belongs to")
    if group not in shared.communicators:
        shared.communicators[group] = Communicator(group, shared)
    return shared.communicators[group]


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} × {str(tensor.dtype).removeprefix('torch.')}"


def as_bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _clear_of(incoming: list[_Message], tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if this hop would overwrite it while it is being sent."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    overlaps = any(t.data_ptr() < end and start < t.data_ptr() + t.nbytes for t, _ in incoming)
    return tensor.clone() if overlaps else tensor


def _deliver_to_self(
    own: int, sends: list[_Message], receives: list[_Message]
) -> tuple[list[_Message], list[_Message]]:
    """Copy a rank's messages to itself, so that a ring of one needs no special case."""
    sources = [m.tensor for m in sends if m.peer == own]
    targets = [m.tensor for m in receives if m.peer == own]
    if list(map(describe, sources)) != list(map(describe, targets)):
        raise ValueError(f"what rank {own} sends to itself, it must receive in the same exchange")
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.reshape(target.shape))
    return [m for m in sends if m.peer != own], [m for m in receives if m.peer != own]


def _needs(sends: list[_Message], receives: list[_Message]) -> tuple[Need, ...]:
    return (*(Need(m.peer, "send") for m in receives), *(Need(m.peer, "receive") for m in sends))


def _bytes_by_peer(messages: list[_Message]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for tensor, peer in messages:
        sizes[peer] += tensor.nbytes
    return sizes


def _sleep_until(deadline: float) -> None:
    time.sleep(max(0.0, deadline - time.monotonic()))
