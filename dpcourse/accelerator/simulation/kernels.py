"""Book every operator as a kernel on the current stream, and every read of a value as a wait."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from dpcourse import _torch
from dpcourse.accelerator.census import is_wrapper
from dpcourse.accelerator.simulation.memory import Access, Memory
from dpcourse.accelerator.simulation.streams import Streams
from dpcourse.callsite import call_site

_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2"}
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep


class Kernel(NamedTuple):
    """What an operator does with its arguments."""

    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    reads: bool  # False if it takes only their shapes
    is_view: bool
    stops_host: bool

    @staticmethod
    @cache
    def of(operator: Any) -> Kernel:
        schema, name = _torch.schema_of(operator), operator.overloadpacket.__name__
        written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        aliases = not written and any(each.alias_info for each in schema.returns)
        return Kernel(
            name,
            tuple(argument.name for argument in schema.arguments),
            frozenset(written),
            reads=not name.endswith("_like") and not name.startswith("new_"),
            is_view=aliases or name == "_unsafe_view" or torch.Tag.inplace_view in operator.tags,
            stops_host=torch.Tag.data_dependent_output in operator.tags or name in _SIZED_BY_VALUES,
        )


class Kernels(_torch.OperatorMode):
    def __init__(self, streams: Streams, memory: Memory) -> None:
        super().__init__()
        self._streams, self._memory = streams, memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The first are issued from C++, as by torch's DDP, and are left to gloo.
        if func.namespace == "c10d" or any(map(_torch.is_fake, types)):
            return func(*args, **(kwargs or {}))
        if any(map(is_wrapper, types)):
            return NotImplemented  # its own operators, on what it wraps, come back here
        if not callable(profiler := sys.getprofile()):  # cProfile's could not be put back
            return self._run(func, args, kwargs or {})
        sys.setprofile(None)  # a grader's, which would go through all of this
        try:
            return self._run(func, args, kwargs or {})
        finally:
            sys.setprofile(profiler)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kernel, result, memory = Kernel.of(func), func(*args, **kwargs), self._memory
        with _torch.as_plain_tensors():
            new = [tensor for tensor in _tensors(result) if not memory.is_known(tensor)]
            if kernel.is_view and not new:
                return result
            stream = self._streams.current
            read = Access(kernel.name, stream, stream.clock[stream], False, call_site())
            write = Access(kernel.name, stream, read.tick, True, read.site)
            for name, value in (*zip(kernel.arguments, args, strict=False), *kwargs.items()):
                for tensor in _tensors(value) if kernel.reads else ():
                    memory.access(tensor, write if name in kernel.written else read)
            for tensor in new:
                memory.block_of(tensor) if "empty" in kernel.name else memory.access(tensor, write)
        if kernel.name in _MATRIX_PRODUCTS:
            self._memory.use_workspace()
        if kernel.stops_host and not _counts_an_optimizers_steps():
            self._read_by_host(kernel.name, args[0])
        return result

    def _read_by_host(self, what: str, tensor: Tensor) -> bool:
        """Whether that took a wait for the device."""
        if (block := self._memory.block_of(tensor)) is None or block.on_host:
            return False
        stream = self._streams.current
        self._memory.access(tensor, Access(what, stream, stream.clock[stream], False, call_site()))
        self._streams.host_waits(what, stream.record_event())
        return True

    def follow_methods(self) -> None:
        """On the CPU these run no operator, so they are wrapped, for good."""
        memory = self._memory

        def read(method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = method(tensor, *args, **kwargs)
            waited = self._read_by_host(method.__name__, tensor)
            if waited and result is tensor and type(tensor) is Tensor:
                memory.move_to_host(result := tensor.clone())
            return result

        def to_device(
            to: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            result = to(tensor, *args, **kwargs)
            block = memory.block_of(result)
            moves = any(isinstance(arg, torch.device) for arg in (*args, *kwargs.values()))
            return result.clone() if moves and block is not None and block.on_host else result

        def resize(resize_: Callable[..., object], storage: UntypedStorage, size: int) -> Any:
            memory.resizing(storage)
            resize_(storage, size)
            memory.resized(storage)
            return storage

        for name, wrapper in {"cpu": read, "numpy": read, "tolist": read, "to": to_device}.items():
            _torch.wrap_tensor_method(name, wrapper)
        _torch.wrap_storage_resize(resize)


def _tensors(value: Any) -> Sequence[Tensor]:
    if isinstance(value, Tensor):
        return (value,)
    return (
        [each for each in value if isinstance(each, Tensor)] if type(value) in (list, tuple) else ()
    )


def _counts_an_optimizers_steps() -> bool:
    """torch's optimizers keep those counts on the host, which here looks just like the device."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OPTIMIZERS)
