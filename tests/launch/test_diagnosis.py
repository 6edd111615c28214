"""From the ranks' states to the one at fault, with no process behind them."""

import pytest

from dpcourse.comm.runtime.activity import Disagreement, Need, Operation
from dpcourse.launch.diagnosis import diagnose
from dpcourse.launch.status import Failure, RankState, Status

ALL_REDUCE = Operation("all_reduce", "of bucket a (8 × float32)", (0, 1, 2), 1, None)
RUNNING, RETURNED = Status("running"), Status("returned")


def waiting_for(peer, **more):
    return Status(more.pop("phase", "running"), (), ALL_REDUCE, (Need(peer, "send", 1),), **more)


def failed(nature):
    return Failure(nature, "SomeError", "it went wrong", "")


def verdict(*statuses, **of_rank_2):
    ranks = [RankState(rank, status) for rank, status in enumerate(statuses)]
    vars(ranks[2]).update(of_rank_2)
    return diagnose(ranks, timeout=60)


TIMED_OUT = waiting_for(1, phase="raised", interrupted=True, failure=failed("timed out"))


@pytest.mark.parametrize(
    ("statuses", "of_rank_2", "expected"),
    [
        ([waiting_for(1), waiting_for(2), RUNNING], {}, None),
        ([waiting_for(1), waiting_for(2), waiting_for(0)], {}, (0, "deadlock")),
        ([waiting_for(1), waiting_for(2), waiting_for(0, headers_sent={1: 1})], {}, None),
        ([waiting_for(1), waiting_for(2), RETURNED], {}, (2, "returned")),
        ([TIMED_OUT, waiting_for(2), RUNNING], {}, (2, "stuck")),
        ([TIMED_OUT, waiting_for(2), RUNNING], {"frozen": True}, (2, "frozen")),
        ([TIMED_OUT, RUNNING, RUNNING], {"exit_code": -9}, (2, "died")),
        ([TIMED_OUT, Status("raised", failure=failed("own")), RUNNING], {}, (1, "raised")),
    ],
)
def test_causes_come_before_their_effects(statuses, of_rank_2, expected):
    found = verdict(*statuses, **of_rank_2)
    assert (found and found[:2]) == expected


def test_in_a_mismatch_the_minority_is_at_fault_and_gets_a_way_out():
    def out_of_step(operation, peer):
        quarrel = {"disagreement": Disagreement(peer, True), "failure": failed("out of step")}
        return Status("raised", operation=operation, **quarrel)

    step = Operation("optimizer.step", "", (0, 1, 2), 1, None)
    found = verdict(out_of_step(step, 1), out_of_step(ALL_REDUCE, 0), out_of_step(ALL_REDUCE, 0))
    assert found[:2] == (0, "mismatch") and "skipped a batch" in found.advice
