"""Memory held by tensors: read from a GPU's allocator, or on the CPU from the tensors alive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dpcourse import _torch
from dpcourse.comm.runtime import probes
from dpcourse.comm.world import accelerator, drain


@dataclass
class Memory:
    """Bytes in all of the process's tensors on its device, sampled after every operator."""

    samples: list[int] = field(default_factory=list, repr=False)
    marks: list[tuple[int, str]] = field(default_factory=list, repr=False)  # (sample, name)
    _read: Callable[[], int] | None = field(default=None, repr=False, compare=False)

    @property
    def start(self) -> int:
        return self.samples[0]

    @property
    def end(self) -> int:
        return self.samples[-1]

    @property
    def peak(self) -> int:
        return max(self.samples)

    def mark(self, name: str) -> int:
        """Take a sample now, name it for a figure, and return it."""
        if self._read is None:
            raise RuntimeError("mark() works only inside the `with memory()` block")
        self.samples.append(held := self._read())
        self.marks.append((len(self.samples) - 1, name))
        return held

    def __repr__(self) -> str:
        return f"Memory(start={self.start}, peak={self.peak}, end={self.end})"


class _AfterEachOperator(_torch.OperatorMode):
    def __init__(self, observe: Callable[[list[object]], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe(_torch.tree_leaves(result))
        return result


def live_bytes() -> int:
    """Bytes in tensors right now. On the CPU it misses activations that only autograd holds."""
    with accelerator().memory_gauge() as gauge:
        return gauge(())


@contextmanager
def memory() -> Iterator[Memory]:
    """Follow memory through the block, activations included. It slows the block: do not time it."""
    drain()
    with accelerator().memory_gauge() as gauge:
        result = Memory([gauge(())], _read=partial(gauge, ()))
        watch = partial(_AfterEachOperator, lambda new: result.samples.append(gauge(new)))
        probes.job_contexts.append(watch)
        try:
            with watch():
                yield result
            drain()
            result.samples.append(gauge(()))
        finally:
            probes.job_contexts.remove(watch)
            result._read = None
