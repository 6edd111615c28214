"""Data-parallel training, built from sends and receives."""

from dpcourse import measure
from dpcourse.comm.communicator import communicator
from dpcourse.comm.link import Link
from dpcourse.comm.ring import ring_all_gather, ring_all_reduce, ring_reduce_scatter
from dpcourse.comm.world import device, rank, world_size
from dpcourse.errors import Unsupported

__all__ = [
    "Link",
    "Unsupported",
    "communicator",
    "device",
    "measure",
    "rank",
    "ring_all_gather",
    "ring_all_reduce",
    "ring_reduce_scatter",
    "world_size",
]
