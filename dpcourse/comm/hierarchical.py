"""All-reduce in two levels, so that each rank takes only its own share over the slow tier."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from dpcourse.comm.communicator import Communicator, communicator
from dpcourse.comm.ring import Ring, flattened
from dpcourse.comm.transport import describe
from dpcourse.errors import Unsupported


def node_rings(comm: Communicator, node_size: int) -> tuple[Ring, Ring]:
    """The ring inside this rank's node, and the ring of the ranks in its place in every node."""
    if not isinstance(node_size, int) or node_size < 1:
        raise ValueError(f"node_size must be a whole number of ranks, not {node_size!r}")
    if comm.size % node_size:
        raise Unsupported(
            f"{comm.size} ranks do not form equal nodes of {node_size}, so the nodes' shares "
            "would not line up: choose a node_size that divides the ranks, or use the ring"
        )
    place = comm.rank % node_size
    first = comm.rank - place
    inside, across = range(first, first + node_size), range(place, comm.size, node_size)
    return Ring(comm, inside), Ring(comm, across)


def hierarchical_all_reduce(
    tensor: Tensor, node_size: int, group: dist.ProcessGroup | None = None
) -> None:
    """Replace `tensor` with its sum over all ranks. Each `node_size` consecutive ranks are a node.

    With n nodes of g ranks, a rank sends 2(g-1)/g of it inside its node and 2(n-1)/(ng) outside.
    """
    comm = communicator(group)
    tensor = comm.check_tensor(tensor, "tensor")
    inside, across = node_rings(comm, node_size)
    detail = f"of {describe(tensor)} in nodes of {node_size}"
    with comm.collective("hierarchical_all_reduce", detail), flattened(tensor) as flat:
        shares = flat.tensor_split(node_size)
        across.all_reduce(inside.reduce_scatter(shares))
        inside.all_gather(shares)
