"""A data loader that shares each epoch among the ranks, and keeps count of its own epochs."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from dpcourse.comm.world import communicator, device, rank, world_size
from dpcourse.errors import Unsupported


class Loader:
    """A `DataLoader` with a `DistributedSampler`, and no `set_epoch` to forget.

    Every pass is a new epoch. A step takes the next `batch_size` × ranks samples of the epoch's
    order, which are the batch that one process would get; a last, incomplete step is left out.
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
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1, not {batch_size!r}")
        if taken := sorted({"sampler", "batch_sampler", "drop_last", "generator"} & set(options)):
            raise TypeError(f"Loader chooses the samples itself, so it takes no {taken[0]}=")
        self.dataset, self.batch_size, self.shuffle, self.seed = dataset, batch_size, shuffle, seed
        self.epoch = 0
        self._position = 0  # samples of this epoch that all ranks together have been handed
        self._unfinished = False  # whether the last pass was left early
        # With no generator of its own, each pass would draw from the one that dropout uses.
        self._generator = torch.Generator()
        self._options = options
        self._batches: list[list[int]] = []
        self._loader = DataLoader(
            dataset, batch_sampler=self._batches, generator=self._generator, **options
        )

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
        if self._unfinished:
            self._next_epoch()
        self._confirm()
        rest = self._order()[self._position :]
        steps = rest[: len(rest) - len(rest) % self._per_step]
        self._batches[:] = steps.view(-1, world_size(), self.batch_size)[:, rank()].tolist()
        self._generator.manual_seed(_seed(self.seed, self.epoch, self._position, rank()))
        self._unfinished = True
        for batch in self._loader:
            self._position += self._per_step  # here, because workers run ahead of the loop
            yield batch
        self._next_epoch()

    def each_once(self) -> Iterator[tuple[Any, Tensor]]:
        """For evaluation: every sample in order, as `(batch, counted)`.

        All ranks get as many batches, because at stage 3 they run forward together. A rank that
        has run out gets a stand-in sample, for which the mask `counted` is False.
        """
        size = len(self.dataset)
        starts = range(rank() * self.batch_size, size + rank() * self.batch_size, self._per_step)
        shares = [list(range(start, min(start + self.batch_size, size))) for start in starts]
        generator = torch.Generator().manual_seed(_seed(self.seed))
        batches = DataLoader(
            self.dataset,
            batch_sampler=[s or [0] for s in shares],
            generator=generator,
            **self._options,
        )
        for batch, share in zip(batches, shares, strict=True):
            yield batch, torch.full((len(share) or 1,), bool(share), device=device())

    def state_dict(self) -> dict[str, int]:
        """The place in the data. It is the same on all ranks, and valid on any number of them."""
        return {**self._identity(), "epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for name, value in self._identity().items():
            if state[name] != value:
                raise ValueError(
                    f"the saved place is in another order of the data: "
                    f"{name} was {state[name]}, and is now {value}"
                )
        self.epoch, self._position, self._unfinished = state["epoch"], state["position"], False

    @property
    def _per_step(self) -> int:
        return self.batch_size * world_size()

    def _identity(self) -> dict[str, int]:
        return {"length": len(self.dataset), "seed": self.seed, "shuffle": self.shuffle}

    def _order(self) -> Tensor:
        if not self.shuffle:
            return torch.arange(len(self.dataset), device="cpu")
        generator = torch.Generator().manual_seed(_seed(self.seed, self.epoch))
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
