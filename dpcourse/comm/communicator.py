"""The one door: every send and receive is checked, named and timed here, then transported."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dpcourse.callsite import call_site
from dpcourse.comm.runtime import probes
from dpcourse.comm.runtime.activity import Operation
from dpcourse.comm.runtime.headers import BackgroundHeaders, InlineHeaders
from dpcourse.comm.runtime.headers import Check as Check
from dpcourse.comm.runtime.queue import Handle
from dpcourse.comm.runtime.shared import Runtime
from dpcourse.comm.runtime.transport import Message, Transport, describe
from dpcourse.errors import OutOfStep, PeerLost

T = TypeVar("T")
N = TypeVar("N", int, float)


class Communicator:
    """Sends and receives within one process group. `rank` and `size` are the group's."""

    def __init__(self, transport: Transport, runtime: Runtime) -> None:
        self.transport, self.runtime = transport, runtime  # the first for use inside `collective`
        self.group, self.members = transport.group, transport.members
        self.rank, self.size = dist.get_rank(self.group), len(self.members)
        self.accelerator, self.device = runtime.accelerator, runtime.accelerator.device
        self._collectives = 0
        self._enclosing: Operation | None = None
        self._headers: InlineHeaders | BackgroundHeaders = InlineHeaders(transport)
        if self.accelerator.has_streams:
            self._headers = BackgroundHeaders(transport, runtime)
            # NCCL needs every member in a group's first operation, which a hop may not have.
            with self.collective("the group's first use", ""):
                dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
            runtime.finish()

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
        Both start together, so ranks that all send to a neighbour do not deadlock. What one call
        receives from a rank, that rank must send in one call.
        """
        sends = self._messages(send, to, "send", "to")
        receives = self._messages(recv, source, "recv", "source")
        if self._in_collective():  # which has compared its header already
            self.transport.hop(sends, receives, check=False)
            return
        parts = [f"sending {describe(m.tensor)} to rank {m.peer}" for m in sends]
        parts += [f"receiving {describe(m.tensor)} from rank {m.peer}" for m in receives]
        operation = Operation("exchange", f"({', '.join(parts)})", self.members, None, call_site())
        with self.runtime.activity.doing(operation), self._span(operation):
            self.transport.hop(sends, receives, check=self.runtime.checks)

    def submit(self, fn: Callable[..., T], *args: Any) -> Handle[T]:
        """Run `fn(*args)` beside compute, after everything submitted before it.

        It runs without autograd, on a worker thread or a GPU's side stream. The handle's `wait()`
        returns its result or raises its error. Until then, leave its buffers alone. A direct call
        first waits for every job, in any group.
        """
        return self.runtime.queue.submit(fn, *args)

    def barrier(self) -> None:
        """Return once every rank's program has got here. It sends no payload."""
        self.agree([0], "barrier")

    def agree(self, values: Sequence[int], name: str = "agreement") -> list[int]:
        """The elementwise maximum of every rank's few integers, as control traffic."""
        return self._maximum(array("i", values), name)

    def start_agreement(self, values: Sequence[int], name: str) -> Handle[list[int]]:
        """`agree`, behind all that has been issued. Only waiting for the result stops the host."""
        if isinstance(self._headers, InlineHeaders):
            return self.submit(self.agree, values, name)
        operation = self._next_operation(name, _count(values))
        return self._headers.start_maximum(operation, array("i", values))

    def interrupt(self, reason: str) -> None:
        """This rank is about to raise, perhaps alone. Without waiting for them, have the others'
        next collective fail and give the `reason`."""

        def tell() -> None:
            with suppress(OutOfStep, PeerLost):
                self.agree([], reason)

        if isinstance(self._headers, InlineHeaders):
            self.submit(tell)
        else:
            self._headers.interrupt(self._next_operation(reason, ""))

    def gather_numbers(self, *values: float, name: str = "gathering numbers") -> list[list[float]]:
        """For each of a few numbers, every rank's, as control traffic."""
        table = [
            v if rank == self.rank else -torch.inf for v in values for rank in range(self.size)
        ]
        table = self._maximum(array("d", table), name)
        return [table[start : start + self.size] for start in range(0, len(table), self.size)]

    def sum_on_device(self, values: Tensor, name: str) -> None:
        """Sum a few numbers over the ranks as control traffic, without the host reading them."""
        if not self.accelerator.has_streams:
            rows = self.gather_numbers(*values.view(-1).tolist(), name=name)
            values.view(-1).copy_(torch.tensor([sum(row) for row in rows], dtype=torch.float64))
        elif self.size > 1:
            start = partial(dist.all_reduce, values, group=self.group, async_op=True)
            with self.collective(name, f"of {describe(values)}", check="later"):
                self.transport.native(start, sent=values.nbytes, hops=0, is_control=True)

    @contextmanager
    def collective(self, name: str, detail: str, check: Check = "first") -> Iterator[None]:
        """Enclose the hops of one collective: one header, one span, one row in a report."""
        if self._in_collective():
            yield
            return
        operation = self._next_operation(name, detail)
        span = self._span(operation) if probes.span_listeners else nullcontext()
        with self.runtime.activity.doing(operation), span:
            try:
                if self.runtime.checks:
                    self._headers.compare(operation, check)
                self._enclosing = operation
                yield
                self.transport.finish_check()
            finally:
                self._enclosing = None
                self.transport.end_collective()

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

    def _maximum(self, values: array[N], name: str) -> list[N]:
        transport = self.transport
        with self.collective(name, _count(values), check="beside"):
            if not self.runtime.checks:  # or the header has just done both
                self.runtime.checker.catch_up()
                self.accelerator.waits_for_peers(name)
            tag = transport.tag if self.runtime.checks else 0
            return transport.control.maximum(values, self.members, tag, transport.finish_check)

    def _in_collective(self) -> bool:
        self.runtime.queue.drain()  # first, so that a queued job's collective is not taken for ours
        return self._enclosing is not None

    def _next_operation(self, name: str, detail: str) -> Operation:
        self.runtime.checker.raise_any_failure()
        self._collectives += 1
        if self.group is not self.runtime.group:  # two groups may have the same members
            detail += f" in group {self.group.group_name}"
        return Operation(name, detail, self.members, self._collectives, call_site())

    def _span(self, operation: Operation) -> AbstractContextManager[None]:
        lanes: list[probes.Lane] = ["comm"] if self.runtime.queue.in_job else ["comm", "wait"]
        return probes.span(str(operation), self.accelerator, *lanes)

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


def _count(values: Sequence[object]) -> str:
    return f"on {len(values)} values" if len(values) > 1 else ""
