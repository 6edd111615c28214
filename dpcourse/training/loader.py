"""A data loader that owns each epoch among the ranks, and keeps count of its own epochs."""

from __future__ import annotations

import numbers
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dpcourse.comm.world import communicator, device, rank, world_size
from dpcourse.errors import Unsupported


class _Reader:
    """A `DataLoader` that is told its batches anew for each pass, and serves one pass at a time."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._batches: list[list[int]] = []
        # With no generator of its own, each pass would draw from the one that dropout uses.
        self._generator = torch.Generator()
        self._loader = DataLoader(
            dataset, batch_sampler=self._batches, generator=self._generator, **options
        )

    def read(self, batches: list[list[int]], seed: int) -> Iterator[Any]:
        self._batches[:] = batches
        self._generator.manual_seed(seed)
        return iter(self._loader)


@dataclass(eq=False)
class _Pass:
    """One iterator's way through an epoch."""

    epoch: int
    position: int  # samples that all ranks together have been handed
    taken: int = 0  # batches
    has_led: bool = False
    # What other iterators have done since this one last moved.
    passes_since: int = 0
    batches_since: int = 0


class Loader:
    """A `DataLoader` with a `DistributedSampler`, and no `set_epoch` to forget.

    Every pass is a new epoch. A step takes the next `batch_size` × ranks samples of the epoch's
    order, which are the batch that one process would get; a last, incomplete step is left out.
    An iterator made while a pass is running is only a look, and leaves the place alone.
    Other keywords, such as `num_workers` and `collate_fn`, go to `DataLoader`.
    """

    def __init__(
        self, dataset: Any, batch_size: int, *, shuffle: bool = True, seed: int = 0, **options: Any
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise Unsupported(
                f"Loader needs a dataset with a length and indices, which {type(dataset).__name__} "
                "is not. Let each rank read its own part of a stream"
            )
        if not isinstance(batch_size, int | numbers.Integral) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1, not {batch_size!r}")
        if taken := sorted({"sampler", "batch_sampler", "drop_last", "generator"} & set(options)):
            raise TypeError(f"Loader chooses the samples itself, so it takes no {taken[0]}=")
        self.dataset, self.batch_size = dataset, int(batch_size)
        self.shuffle, self.seed = shuffle, seed
        self.epoch = 0
        self._position = 0  # samples of this epoch that all ranks together have been handed
        self._unfinished = False  # whether the last pass was left early
        self._leader: _Pass | None = None  # the running pass, which the place follows
        self._options = options
        self._idle_readers = [_Reader(dataset, options)]  # kept for their persistent workers

    def __len__(self) -> int:
        """Steps in a whole epoch."""
        return len(self.dataset) // self._per_step

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches for the next epoch, or for the rest of a loaded one."""
        if not len(self):
            raise ValueError(
                f"{len(self.dataset)} samples do not fill one step of {self.batch_size} "
                f"on each of {world_size()} ranks: lower batch_size"
            )
        this = self._begin_pass()
        idle = self._idle_readers
        reader = idle.pop() if idle else _Reader(self.dataset, self._options)
        seed = _seed(self.seed, this.epoch, this.position, rank())
        try:
            for batch in reader.read(self._own_batches(this), seed):
                # Counted here, because workers run ahead of the loop.
                this.position, this.taken = this.position + self._per_step, this.taken + 1
                if self._deserves_to_lead(this):
                    self._follow(this)
                yield batch
            if this.has_led:
                self._follow(this)
                self._next_epoch()
        finally:
            idle.append(reader)
            if self._leader is this:
                self._leader = None

    def each_once(self) -> Iterator[tuple[Any, Tensor]]:
        """For evaluation: every sample in order, as `(batch, counted)`.

        All ranks get as many batches, because at stage 3 they run forward together. A rank that
        has run out gets a stand-in sample, for which the mask `counted` is False.
        """
        size = len(self.dataset)
        starts = range(rank() * self.batch_size, size + rank() * self.batch_size, self._per_step)
        owns = [list(range(start, min(start + self.batch_size, size))) for start in starts]
        reader = _Reader(self.dataset, self._options)
        batches = reader.read([s or [0] for s in owns], _seed(self.seed))
        for batch, own in zip(batches, owns, strict=True):
            yield batch, torch.full((len(own) or 1,), bool(own), device=device())

    def state_dict(self) -> dict[str, int]:
        """The place in the data. It is the same on all ranks, and valid on any number of them."""
        return {**self._identity(), "epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go to a saved place. That after an epoch's last batch is the start of the next."""
        for name, value in self._identity().items():
            if state[name] != value:
                raise ValueError(
                    f"the saved place is in another order of the data: "
                    f"{name} was {state[name]}, and is now {value}"
                )
        self.epoch, self._position, self._unfinished = state["epoch"], state["position"], False
        self._leader = None
        if self._position and self._position + self._per_step > len(self.dataset):
            self._next_epoch()

    @property
    def _per_step(self) -> int:
        return self.batch_size * world_size()

    def _identity(self) -> dict[str, int]:
        return {"length": len(self.dataset), "seed": self.seed, "shuffle": self.shuffle}

    def _begin_pass(self) -> _Pass:
        if (leader := self._leader) is not None:
            leader.passes_since += 1
            return _Pass(leader.epoch + leader.passes_since, 0)
        if self._unfinished:
            self._next_epoch()
        self._follow(this := _Pass(self.epoch, self._position))
        return this

    def _deserves_to_lead(self, this: _Pass) -> bool:
        """A loop that is still running looks just like an iterator left in a variable. So the
        leader gives way if it took a single batch, or stands still for more than an epoch."""
        if (leader := self._leader) is None or this.has_led:
            return True
        leader.batches_since += 1
        if leader.batches_since > len(self) or (leader.taken == 1 and this.taken > 1):
            return True
        if this.taken == leader.batches_since == 2:
            warnings.warn(
                "this pass does not move the Loader's epoch or saved place, because an earlier "
                "iterator is still open. If you have finished with that one, delete it",
                stacklevel=3,
            )
        return False

    def _follow(self, this: _Pass) -> None:
        self._leader, self._unfinished = this, True
        self.epoch, self._position = this.epoch, this.position
        this.passes_since = this.batches_since = 0
        if not this.has_led:  # not for a look, which one rank may take alone
            this.has_led = True
            self._confirm()

    def _own_batches(self, this: _Pass) -> list[list[int]]:
        rest = self._order(this.epoch)[this.position :]
        steps = rest[: len(rest) - len(rest) % self._per_step]
        return steps.view(-1, world_size(), self.batch_size)[:, rank()].tolist()

    def _order(self, epoch: int) -> Tensor:
        if not self.shuffle:
            return torch.arange(len(self.dataset), device="cpu")
        generator = torch.Generator().manual_seed(_seed(self.seed, epoch))
        return torch.randperm(len(self.dataset), generator=generator, device="cpu")

    def _next_epoch(self) -> None:
        self.epoch, self._position, self._unfinished = self.epoch + 1, 0, False

    def _confirm(self) -> None:
        """Ranks that differ in seed or epoch would repeat some samples and miss others."""
        if world_size() > 1:
            order = f"seed {self.seed}" if self.shuffle else "unshuffled"
            detail = (
                f"starting epoch {self.epoch} at sample {self._position} of {len(self.dataset)} "
                f"({order}, batches of {self.batch_size})"
            )
            with communicator().collective("Loader", detail):
                pass


def _seed(*parts: int) -> int:
    """Unlike `seed + epoch`, it does not give neighbouring seeds each other's epochs."""
    return zlib.crc32(" ".join(map(str, parts)).encode())
