"""Who shares the work with whom."""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist

from dpcourse.comm.collectives import Alone, Collectives, NativeCollectives, RingCollectives
from dpcourse.comm.communicator import communicator
from dpcourse.comm.world import world


@dataclass(frozen=True)
class Topology:
    """Ranks as a grid. A row of consecutive ranks holds one copy of the model state, cut into
    `shards`; a column holds `replicas` of one shard. DDP is one column, plain ZeRO one row."""

    everyone: Collectives
    shards: Collectives
    replicas: Collectives

    @classmethod
    def build(cls, shard_size: int, collectives: str) -> Topology:
        comm = communicator()
        on_gpu = comm.device.type == "cuda"
        native = collectives == "native" or (collectives == "auto" and on_gpu)
        kind = NativeCollectives if native else RingCollectives
        # gloo matches collectives by order, and ours would race the user's from another thread.
        private = native and not on_gpu

        def own_group(groups: list[range]) -> Collectives:
            if len(groups) == 1 and not private:
                return kind(comm)
            if len(groups[0]) == 1:
                return Alone(comm)
            made = {ranks: _subgroup(tuple(ranks)) for ranks in groups}  # every rank makes all
            return kind(communicator(next(made[ranks] for ranks in groups if comm.rank in ranks)))

        size = comm.size
        return cls(
            everyone=own_group([range(size)]),
            shards=own_group([range(row, row + shard_size) for row in range(0, size, shard_size)]),
            replicas=own_group([range(column, size, shard_size) for column in range(shard_size)]),
        )


def _subgroup(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    shared = world()
    if ranks not in shared.subgroups:
        shared.queue.drain()
        shared.subgroups[ranks] = dist.new_group(list(ranks), timeout=shared.timeout)
    return shared.subgroups[ranks]
