"""A slower network to emulate: real data between real ranks, held back until it would arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from dpcourse.quantities import parse_bandwidth, parse_duration


@dataclass(frozen=True, init=False)
class Link:
    """Each rank's own full-duplex connection: a hop takes `latency + bytes / bandwidth`.

    `Link("1Gb/s", "200us")` has one tier. With `node_size=2, inside=Link("20Gb/s")`, consecutive
    pairs of ranks form nodes, and only messages between nodes take the slow tier.
    Plain numbers are bytes a second and seconds.
    """

    bandwidth: float
    latency: float
    node_size: int
    inside: Link | None

    def __init__(
        self,
        bandwidth: float | str,
        latency: float | str = 0.0,
        *,
        node_size: int = 1,
        inside: Link | None = None,
    ) -> None:
        if not isinstance(node_size, int) or node_size < 1:
            raise ValueError(f"node_size must be a whole number of ranks, not {node_size!r}")
        if inside is not None and not (isinstance(inside, Link) and inside.inside is None):
            raise ValueError(f"inside must be a Link with one tier, not {inside!r}")
        if (inside is None) != (node_size == 1):
            raise ValueError("two tiers need both node_size (2 or more) and inside=Link(...)")
        object.__setattr__(self, "bandwidth", parse_bandwidth(bandwidth))
        object.__setattr__(self, "latency", parse_duration(latency, name="latency"))
        object.__setattr__(self, "node_size", node_size)
        object.__setattr__(self, "inside", inside)

    def tier(self, rank: int, peer: int) -> Link:
        """The tier that carries a message between two ranks."""
        same_node = rank // self.node_size == peer // self.node_size
        return self.inside if self.inside is not None and same_node else self

    def seconds(self, rank: int, bytes_by_peer: Mapping[int, int]) -> float:
        """How long one direction of a hop takes. Messages on one tier share its bandwidth."""
        load: Counter[Link] = Counter()
        for peer, size in bytes_by_peer.items():
            load[self.tier(rank, peer)] += size
        return max((tier.latency + size / tier.bandwidth for tier, size in load.items()), default=0)
