from functools import partial

import pytest
import torch

import dpcourse as dp
from dpcourse.comm.direct import hierarchical_all_reduce
from tests.comm.cases import all_reduce_each, assert_sums, awkward_cases, refusal, run_cpu


@pytest.mark.parametrize("wanted", [1, 6])
def test_sums_and_bytes_by_tier_for_every_node_size(device, ranks, wanted):
    size, cases = ranks(wanted), awkward_cases(3)
    node_sizes = [g for g in range(1, size + 1) if size % g == 0]

    def work(node_size):
        all_reduce = partial(hierarchical_all_reduce, node_size=node_size)
        with dp.measure.traffic() as traffic:
            all_reduce(torch.ones(size, device=dp.device()))
        return all_reduce_each(all_reduce, cases), traffic

    results = dp.run(lambda: list(map(work, node_sizes)), world_size=size, device=device)
    for g, by_rank in zip(node_sizes, zip(*results, strict=True), strict=True):
        assert_sums([sums for sums, _ in by_rank], cases)
        n = size // g
        for rank, (_, traffic) in enumerate(by_rank):
            outside = sum(sent for peer, sent in traffic.sent_to.items() if peer // g != rank // g)
            assert outside == 2 * (n - 1) * 4
            assert traffic.sent - outside == 2 * (g - 1) * 4 * n
            assert traffic.hops == 2 * (g - 1) + 2 * (n - 1)


def test_uneven_or_senseless_nodes_are_refused():
    def work():
        return [refusal(hierarchical_all_reduce, torch.ones(4), g) for g in (2, 4, 0, "2")]

    uneven, too_large, zero, text = run_cpu(work, world_size=3)[0]
    assert uneven.startswith("Unsupported: 3 ranks do not form equal nodes of 2")
    assert too_large.startswith("Unsupported: 3 ranks do not form equal nodes of 4")
    assert "whole number of ranks" in zero and "whole number of ranks" in text


def test_ranks_that_disagree_on_the_nodes_are_caught():
    with pytest.raises(dp.RankError, match="in nodes of 2"):
        run_cpu(lambda: hierarchical_all_reduce(torch.ones(4), 1 + dp.rank()))
