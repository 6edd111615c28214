"""Fit a latency and a bandwidth to the network, and pick the all-reduce that they favour."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from dpcourse.comm.direct import hierarchical_all_reduce, ring_all_reduce, tree_all_reduce
from dpcourse.comm.hierarchical import ranks_of_rings
from dpcourse.comm.link import Link
from dpcourse.comm.ring import Ring
from dpcourse.comm.tree import tree_distances
from dpcourse.comm.world import communicator
from dpcourse.errors import Unsupported

_PROBE_BYTES = [2**power for power in range(10, 25, 2)]  # 1 KiB to 16 MiB
_HOPS, _TRIALS = 2, 3


def fit_link(group: dist.ProcessGroup | None = None, *, node_size: int = 1) -> Link:
    """Time real hops, and return the same `Link` on every rank. `node_size` asks for two tiers."""
    comm = communicator(group)
    inside, across = (Ring(comm, ranks) for ranks in ranks_of_rings(comm, node_size))
    if across.size == 1:
        raise Unsupported(
            f"fit_link needs at least two nodes to time a hop between, but {comm.size} "
            f"rank(s) in nodes of {node_size} make one: use more ranks or a smaller node_size"
        )
    fast = Link(*_fit(inside)) if node_size > 1 else None
    return Link(*_fit(across), node_size=node_size, inside=fast)


def all_reduce_seconds(size: float, ranks: int, link: Link) -> dict[str, float]:
    """The computed time of each all-reduce that can sum `size` bytes over `ranks` ranks."""

    def hop(tier: Link, load: float) -> float:
        return tier.latency + load / tier.bandwidth

    def ring(tier: Link, load: float, members: int) -> float:
        return 2 * (members - 1) * hop(tier, load / members)

    node, fast = link.node_size, link.inside or link
    slow = link.tier(0, ranks - 1)  # one slow link holds up a whole ring, or a round of the tree
    rounds = [fast if node % (2 * distance) == 0 else slow for distance in tree_distances(ranks)]
    seconds = {"ring": ring(slow, size, ranks), "tree": 2 * sum(hop(t, size) for t in rounds)}
    if 1 < node < ranks and ranks % node == 0:
        seconds["hierarchical"] = ring(fast, size, node) + ring(slow, size / node, ranks // node)
    return seconds


def fastest_all_reduce(tensor: Tensor, link: Link, group: dist.ProcessGroup | None = None) -> str:
    """Sum `tensor` over all ranks in the way that `link` favours at its size, and name that way.

    Every rank must pass the same `link`, such as the one from `fit_link`.
    """
    if not isinstance(link, Link):
        raise TypeError(f"link must be a Link, such as fit_link() returns, not {link!r}")
    comm = communicator(group)
    seconds = all_reduce_seconds(comm.check_tensor(tensor, "tensor").nbytes, comm.size, link)
    choice = min(seconds, key=seconds.__getitem__)
    if choice == "hierarchical":
        hierarchical_all_reduce(tensor, link.node_size, group)
    else:
        (tree_all_reduce if choice == "tree" else ring_all_reduce)(tensor, group)
    return choice


def _fit(ring: Ring) -> tuple[float, float]:
    """Bandwidth and latency, from one byte and from a message long enough to dwarf the latency."""
    latency = _hop_seconds(ring, 1)
    for size in _PROBE_BYTES:
        if (seconds := _hop_seconds(ring, size)) > 5 * latency:
            break
    return size / max(seconds - latency, 1e-6), latency


def _hop_seconds(ring: Ring, size: int) -> float:
    """The slowest rank's best trial. Noise only adds time, and all ranks must get one answer."""
    comm, trials = ring.comm, []
    outgoing, incoming = torch.zeros(2, size, dtype=torch.uint8, device=comm.device)
    with comm.collective("fit_link", f"with {size} bytes"):
        for _ in range(_TRIALS):
            comm.barrier()  # or a rank that starts late would time hops that are half done
            start = comm.accelerator.now()
            for _ in range(_HOPS):
                ring.exchange(send=outgoing, recv=incoming)
            trials.append(comm.accelerator.seconds(start, comm.accelerator.now()))
        (microseconds,) = comm.agree([round(min(trials) * 1e6)])
    return microseconds / 1e6 / _HOPS
