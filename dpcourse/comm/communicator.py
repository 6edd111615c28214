"""The one door: every send and receive is checked, named and timed here, then transported."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dpcourse.comm import probes
from dpcourse.comm.activity import Operation, call_site
from dpcourse.comm.queue import Handle
from dpcourse.comm.transport import Message, Transport, describe
from dpcourse.comm.world import World, world

T = TypeVar("T")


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
        self.transport = Transport(group, shared, self._control)  # for use inside `collective`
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
            self.transport.hop(sends, receives, check=False)
            return
        parts = [f"sending {describe(m.tensor)} to rank {m.peer}" for m in sends]
        parts += [f"receiving {describe(m.tensor)} from rank {m.peer}" for m in receives]
        with self._operation("exchange", f"({', '.join(parts)})", collective=False):
            self.transport.hop(sends, receives, check=self._world.checks)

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

    def _messages(self, tensors: Any, peers: Any, name: str, peer_name: str) -> list[Message]:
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
            Message(self.check_tensor(tensor, name), self.members[operator.index(peer)])
            for tensor, peer in zip(tensors, peers, strict=True)
        ]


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
