from unittest import mock

import pytest
import torch

import dpcourse as dp
from dpcourse.comm import choose
from dpcourse.comm.choose import all_reduce_seconds, fastest_all_reduce, fit_link
from tests.comm.cases import refusal, run_cpu

FLAT = dp.Link(1e6, 1e-3)
TIERED = dp.Link(1e6, 1e-3, node_size=2, inside=dp.Link(1e8, 1e-5))


def test_computed_times():
    assert all_reduce_seconds(8000, 8, FLAT) == pytest.approx({"ring": 0.028, "tree": 0.054})
    assert all_reduce_seconds(8000, 1, FLAT) == {"ring": 0, "tree": 0}
    assert all_reduce_seconds(8000, 4, TIERED) == pytest.approx(
        {"ring": 6 * 0.003, "tree": 2 * (9e-5 + 0.009), "hierarchical": 2 * 5e-5 + 2 * 0.003}
    )
    assert all_reduce_seconds(8000, 2, TIERED) == all_reduce_seconds(8000, 2, TIERED.inside)
    assert "hierarchical" not in all_reduce_seconds(8000, 5, TIERED)


def test_the_choice_follows_the_size_and_is_what_runs(device, ranks):
    def work():
        seen = []
        for length, link in [(1, FLAT), (10_000, FLAT), (10_000, TIERED)]:
            tensor = torch.ones(length, device=dp.device())
            with dp.measure.traffic() as traffic:
                choice = fastest_all_reduce(tensor, link)
            seen.append((choice, *traffic.sent_by_operation, *tensor.unique().tolist()))
        return seen

    expected = [(name, f"{name}_all_reduce", 4) for name in ("tree", "ring", "hierarchical")]
    assert dp.run(work, world_size=ranks(4, exactly=True), device=device) == [expected] * 4


def test_the_fit_recovers_a_line():
    with mock.patch.object(choose, "_hop_seconds", lambda _, size: 2e-3 + size / 5e7):
        assert choose._fit(None) == pytest.approx((5e7, 2e-3), rel=1e-4)


@pytest.mark.slow
def test_all_ranks_get_one_fit_that_is_no_faster_than_the_link():
    link = dp.Link("10MB/s", "5ms", node_size=2, inside=dp.Link("20MB/s", "1ms"))
    fits = run_cpu(lambda: fit_link(node_size=2), world_size=4, link=link)
    assert fits == [fits[0]] * 4
    assert fits[0].node_size == 2
    assert fits[0].latency >= 0.99 * link.latency
    assert fits[0].inside.latency >= 0.99 * link.inside.latency


def test_refusals():
    def work():
        return refusal(fit_link), refusal(fastest_all_reduce, torch.ones(1), "1Gb/s")

    [(alone, not_a_link)] = run_cpu(work, world_size=1)
    assert "at least two nodes" in alone
    assert "link must be a Link" in not_a_link
