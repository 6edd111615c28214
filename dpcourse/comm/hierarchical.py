"""All-reduce in two levels, so that each rank takes only its own shard over the slow tier."""

from __future__ import annotations

from torch import Tensor

from dpcourse.comm.communicator import Communicator
from dpcourse.comm.ring import Ring
from dpcourse.errors import Unsupported


def all_reduce(flat: Tensor, inside: Ring, across: Ring) -> None:
    """With n nodes of g ranks, a rank sends 2(g-1)/g of it inside its node, 2(n-1)/(ng) outside."""
    shards = flat.tensor_split(inside.size)
    own = shards[inside.rank]
    inside.reduce_scatter(shards, out=own)
    across.all_reduce(own)
    inside.all_gather(shards)


def ranks_of_rings(comm: Communicator, node_size: int) -> tuple[range, range]:
    """Those inside this rank's node, and those in its place in every node."""
    if not isinstance(node_size, int) or node_size < 1:
        raise ValueError(f"node_size must be a whole number of ranks, not {node_size!r}")
    if comm.size % node_size:
        raise Unsupported(
            f"{comm.size} ranks do not form equal nodes of {node_size}, so the nodes' shards "
            "would not line up: choose a node_size that divides the ranks, or use the ring"
        )
    place = comm.rank % node_size
    first = comm.rank - place
    return range(first, first + node_size), range(place, comm.size, node_size)
