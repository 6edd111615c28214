"""Strict mode: a CPU run that forgives as little as NCCL. Set `DPCOURSE_STRICT=1`.

A race that gloo happens to win is a silent wrong result on a GPU. Here a job's outputs hold NaN
until it is waited for, touching its buffers before then is an error, and raw sends behave as
NCCL's do. Issue order is checked by the headers, which strict mode keeps on.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dpcourse.comm.activity import CallSite, call_site
from dpcourse.comm.queue import Job, Queue
from dpcourse.errors import Unsupported

T = TypeVar("T")


@dataclass
class _Buffer:
    tensor: Tensor
    is_output: bool
    job: int
    site: CallSite | None
    truth: Tensor | None = None  # what it will hold once waited for
    shown: Tensor | None = None  # what it must hold until then

    @property
    def freed(self) -> bool:
        return self.tensor.untyped_storage().nbytes() == 0

    def check(self) -> None:
        if self.freed or not _same_bits(self.tensor, self.shown):
            raise Unsupported(
                f"a buffer in flight was {'freed' if self.freed else 'changed'}: wait for the job "
                f"submitted at {self.site} first. On NCCL this corrupts data in silence"
            )


class StrictQueue(Queue):
    """Runs each job at once, then hides its results until they are waited for."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers: list[_Buffer] = []
        self._submitted = 0

    def watch(self, tensors: Iterable[Tensor], *, outputs: bool) -> None:
        """Count `tensors` among the running job's buffers."""
        if self.in_job:
            site = call_site()
            self._buffers += [_Buffer(t.data, outputs, self._submitted, site) for t in tensors]

    def _start(self, job: Job[T]) -> Callable[[], T]:
        self._reveal(up_to=0)  # jobs run in order, so this one sees what earlier ones wrote
        self._submitted = number = self._submitted + 1
        arguments = [leaf.data for leaf in tree_leaves(job.args) if isinstance(leaf, Tensor)]
        arguments = [tensor for tensor in arguments if tensor.untyped_storage().nbytes()]
        before = [tensor.clone() for tensor in arguments]
        try:
            result = self._run(job)
            for tensor, old in zip(arguments, before, strict=True):
                buffer = _Buffer(tensor, False, number, call_site())
                buffer.is_output = not buffer.freed and not _same_bits(tensor, old)
                self._buffers.append(buffer)
        finally:  # earlier jobs are still in flight, even if this one failed
            self._buffers = [buffer for buffer in self._buffers if not buffer.freed]
            self._hide()

        def finish() -> T:
            if not self.in_job:  # a job sees earlier results anyway, and compute still may not
                self._reveal(up_to=number)
                self._hide()
            return result

        return finish

    def _join(self) -> None:
        self._reveal(up_to=self._submitted)

    @torch.inference_mode()  # the only mode that may write to every kind of tensor
    def _hide(self) -> None:
        for buffer in self._buffers:
            buffer.truth = buffer.tensor.clone()
        for buffer in self._buffers:
            if buffer.is_output:
                buffer.tensor.fill_(torch.nan if buffer.tensor.is_floating_point() else 127)
        for buffer in self._buffers:
            buffer.shown = buffer.tensor.clone()

    @torch.inference_mode()
    def _reveal(self, up_to: int) -> None:
        """Check and restore every buffer, and stop watching those of jobs up to `up_to`."""
        buffers, self._buffers = self._buffers, []
        for buffer in buffers:
            buffer.check()
        for buffer in buffers:
            if buffer.is_output and buffer.truth is not None:
                buffer.tensor.copy_(buffer.truth)
        self._buffers = [buffer for buffer in buffers if buffer.job > up_to]


def _same_bits(a: Tensor, b: Tensor | None) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return b is not None and torch.equal(bits(a), bits(b))


class _Finished:
    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


@functools.cache
def restrict_raw_calls() -> None:
    """Make `torch.distributed`'s own sends and receives follow NCCL's rules, for good."""
    originals = {name: getattr(dist, name) for name in ("send", "recv", "isend", "irecv")}

    def refuse_extras(tag: int, named_peer: bool = True) -> None:
        if tag:
            raise Unsupported("NCCL has no tags: messages between two ranks match by order")
        if not named_peer:
            raise Unsupported("NCCL cannot receive from any source: name the rank")

    def blocking(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            peers = (given.get(name) for name in ("src", "dst", "group_src", "group_dst"))
            refuse_extras(given.get("tag", 0), any(peer is not None for peer in peers))
            result = original(*args, **kwargs)
            if not isinstance(result, dist.Work):
                return result
            result.wait()  # outside a batch, NCCL starts nothing else until this is matched
            return _Finished()

        return call

    def batched(op: Callable[..., Any], *args: Any, **kwargs: Any) -> dist.P2POp:
        operation = dist.distributed_c10d.P2POp(inspect.unwrap(op), *args, **kwargs)
        refuse_extras(operation.tag)
        return operation

    def blocking_batch(operations: list[dist.P2POp]) -> list[Any]:
        works: list[Any] = dist.distributed_c10d.batch_isend_irecv(operations)
        for work in works:
            work.wait()  # NCCL starts the next batch only after this one
        return [_Finished()]  # and returns one Work for all of it

    for name, original in originals.items():
        setattr(dist, name, blocking(original))
    setattr(dist, "batch_isend_irecv", blocking_batch)  # noqa: B010
    setattr(dist, "P2POp", batched)  # noqa: B010
