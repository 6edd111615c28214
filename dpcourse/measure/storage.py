"""Memory held by tensors: read from CUDA's allocator, or on the CPU from the tensors alive."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dpcourse.comm import probes
from dpcourse.comm.world import device, drain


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


class _Census:
    """The CPU storages seen so far. Sizes are read anew each time: a storage can be resized."""

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, UntypedStorage]
        self._storages = weakref.WeakValueDictionary()
        self._lock = threading.Lock()  # the communication thread allocates too
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            self.add([*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)])

    def add(self, candidates: Iterable[object]) -> None:
        with self._lock, torch._C.DisableTorchFunctionSubclass():
            for tensor in candidates:
                if isinstance(tensor, Tensor) and _owns_cpu_memory(tensor):
                    storage = tensor.untyped_storage()
                    self._storages[id(storage)] = storage

    def total(self) -> int:
        with self._lock:
            return sum(map(UntypedStorage.nbytes, self._storages.values()))


def _owns_cpu_memory(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper


class _AfterEachOperator(TorchDispatchMode):
    def __init__(self, observe: Callable[[list[object]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe(tree_leaves(result))
        return result


def live_bytes() -> int:
    """Bytes in tensors right now. On the CPU it misses activations that only autograd holds."""
    if device().type == "cuda":
        gc.collect()
        return _allocated_on_gpu()
    return _Census().total()


@contextmanager
def memory() -> Iterator[Memory]:
    """Follow memory through the block, activations included. It slows the block: do not time it."""
    drain()
    census = None if device().type == "cuda" else _Census()
    read = _allocated_on_gpu if census is None else census.total
    result = Memory([read()], _read=read)

    def observe(outputs: list[object]) -> None:
        if census is not None:
            census.add(outputs)
        result.samples.append(read())

    probes.job_contexts.append(watch := partial(_AfterEachOperator, observe))
    try:
        with watch():
            yield result
        drain()
        observe([])
    finally:
        probes.job_contexts.remove(watch)
        result._read = None


def _allocated_on_gpu() -> int:
    # What tensors asked for, before the allocator rounds it up.
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])
