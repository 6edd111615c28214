"""Device memory: which stream last used each byte, and when the allocator may hand it out again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from dpcourse.accelerator.census import live_tensors, storage_of
from dpcourse.accelerator.simulation.streams import Event, Stream, Streams
from dpcourse.callsite import CallSite, call_site
from dpcourse.errors import Unsupported

_WORKSPACE = 32 * 2**20  # cuBLAS's on an H100, for each thread and stream
_VERBS = {False: "read", True: "changed"}


class Race(Unsupported):
    """Two streams used the same memory with no event between them."""


class Access(NamedTuple):
    operator: str
    stream: Stream
    tick: int
    writes: bool
    site: CallSite | None

    def __str__(self) -> str:
        return f"`{self.operator}` on the {self.stream.name} stream at {self.site}"


@dataclass(eq=False)
class Block:
    """One storage's memory."""

    home: Stream  # it was allocated on this stream, which gets it back as soon as it is freed
    size: int
    watch: weakref.ref[UntypedStorage]
    on_host: bool = False
    # Each stream's latest access, by the range of bytes and whether it wrote.
    accesses: dict[Stream, dict[tuple[int, int, bool], Access]] = field(default_factory=dict)
    lent_to: set[Stream] = field(default_factory=set)  # its bytes count until these are done
    guarded: set[Stream] = field(default_factory=set)  # as by `record_stream`

    def unordered(self, stream: Stream) -> Iterator[tuple[int, int, Access]]:
        """The accesses that `stream` has not waited for."""
        for other, accesses in self.accesses.items():
            if other is not stream:
                for (start, end, _), access in accesses.items():
                    if not stream.is_after(other, access.tick):
                        yield start, end, access

    def still_in_use(self) -> Access | None:
        return next(
            (a for *_, a in self.unordered(self.home) if a.stream not in self.guarded), None
        )


class Memory:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._blocks: dict[int, Block] = {}  # by the storage's id
        self._freed: list[tuple[Block, CallSite | None]] = []  # too soon, if they are reused now
        self._lagging: list[tuple[int, list[Event]]] = []
        self._finished: dict[Stream, int] = {}  # when those were last looked through
        self._workspaces: set[tuple[int, Stream]] = set()
        self._live = self.peak = 0
        for tensor in live_tensors():
            self.block_of(tensor)

    @property
    def allocated(self) -> int:
        return self._live + _WORKSPACE * len(self._workspaces)

    @property
    def active(self) -> int:
        return self.allocated + sum(size for size, _ in self._lagging)

    def block_of(self, tensor: object) -> Block | None:
        """A storage that is met for the first time has just been allocated."""
        if (storage := storage_of(tensor)) is None:
            return None
        if (block := self._blocks.get(key := id(storage))) is None:
            watch = weakref.ref(storage, partial(self._collected, key))
            block = self._blocks[key] = Block(self._streams.current, 0, watch)
        if block.size != storage.nbytes() and not block.on_host:
            self._allocate(block, storage.nbytes())
        return block

    def is_known(self, tensor: object) -> bool:
        return id(storage_of(tensor)) in self._blocks

    def move_to_host(self, tensor: Tensor) -> None:
        if (block := self.block_of(tensor)) is not None:
            self._live -= block.size
            block.size, block.on_host = 0, True

    def access(self, tensor: Tensor, access: Access) -> None:
        if (block := self.block_of(tensor)) is None or (span := _span(tensor)) is None:
            return
        own = block.accesses.setdefault(access.stream, {})
        for start, end, earlier in (
            block.unordered(access.stream) if len(block.accesses) > 1 else ()
        ):
            if start < span[1] and span[0] < end and (access.writes or earlier.writes):
                raise _race(f"{_VERBS[access.writes]} by {access}", earlier)
        own[*span, access.writes] = access

    def resizing(self, storage: UntypedStorage) -> None:
        """Its memory is freed, whoever holds a reference to it."""
        if (block := self._blocks.get(id(storage))) is not None:
            if block.home is self._streams.current and (earlier := block.still_in_use()):
                raise _race(f"freed by `resize_` at {call_site()}", earlier)
            self._free(block)
            self._blocks[id(storage)] = Block(self._streams.current, 0, block.watch, block.on_host)

    def resized(self, storage: UntypedStorage) -> None:
        if (block := self._blocks.get(id(storage))) is not None and not block.on_host:
            self._allocate(block, storage.nbytes())

    def use_workspace(self) -> None:
        self._workspaces.add((threading.get_ident(), self._streams.current))

    def clear_workspaces(self) -> None:
        self._workspaces.clear()

    def _allocate(self, block: Block, size: int) -> None:
        self._live += size - block.size
        block.size, self.peak = size, max(self.peak, self.allocated)
        if not size:
            return
        if self._lagging and self._finished != self._streams.finished:
            self._finished = dict(self._streams.finished)
            self._lagging = [each for each in self._lagging if not all(map(Event.query, each[1]))]
        for entry in [each for each in self._freed if each[0].home is block.home]:
            self._freed.remove(entry)
            if earlier := entry[0].still_in_use():
                raise _race(f"freed at {entry[1]}, and reused at {call_site()}", earlier)

    def _collected(self, key: int, _watch: object) -> None:
        self._free(self._blocks.pop(key))

    def _free(self, block: Block) -> None:
        self._live -= block.size
        if block.lent_to:
            self._lagging.append((block.size, [s.record_event() for s in block.lent_to]))
        if block.accesses.keys() - {block.home} and block.still_in_use():
            self._freed.append((block, call_site()))


def _span(tensor: Tensor) -> tuple[int, int] | None:
    """From its first byte to its last, gaps included."""
    if not (elements := tensor.numel()):
        return None
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((length - 1) * stride for length, stride in axes)
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + elements * tensor.itemsize


def _race(what: str, earlier: Access) -> Race:
    return Race(
        f"a buffer in flight was {what}, with no wait since it was {_VERBS[earlier.writes]} by "
        f"{earlier}. On a GPU this corrupts data in silence: wait for that work first"
    )
