"""Each of NCCL's rules, broken on purpose: gloo forgives it, and strict mode does not."""

import pytest
import torch
import torch.distributed as dist

import dpcourse as dp
from dpcourse.comm.collectives import NativeCollectives
from dpcourse.comm.direct import hierarchical_all_reduce, tree_all_reduce
from tests.comm.cases import all_reduce_each, assert_sums, awkward_cases, refusal, run_cpu


@pytest.mark.parametrize(
    "all_reduce",
    [dp.ring_all_reduce, tree_all_reduce, lambda x: hierarchical_all_reduce(x, 2)],
    ids=["ring", "tree", "hierarchical"],
)
def test_our_collectives_keep_the_rules(all_reduce):
    def submitted(tensor):
        dp.communicator().submit(all_reduce, tensor).wait()

    cases = awkward_cases(4)
    assert_sums(run_cpu(all_reduce_each, submitted, cases, world_size=4, strict=True), cases)


def test_tags_and_any_source_receives():
    def work():
        x, peer = torch.ones(1), 1 - dp.rank()
        tagged = [refusal(call, x, peer, tag=1) for call in (dist.send, dist.isend, dist.irecv)]
        return [*tagged, refusal(dist.P2POp, dist.isend, x, peer, tag=1)], refusal(dist.recv, x)

    tagged, any_source = run_cpu(work, strict=True)[0]
    assert all("NCCL has no tags" in error for error in tagged)
    assert "any source" in any_source


def swap(how):
    peer, outbox, inbox = 1 - dp.rank(), torch.tensor([dp.rank()]), torch.tensor([-1])
    operations = [dist.P2POp(dist.isend, outbox, peer), dist.P2POp(dist.irecv, inbox, peer)]
    if how == "unbatched":
        works = [dist.isend(outbox, peer), dist.irecv(inbox, peer)]
    elif how == "two batches":
        works = [work for each in operations for work in dist.batch_isend_irecv([each])]
    else:
        works = dist.batch_isend_irecv(operations)
    for work in works:
        work.wait()
    return inbox.item()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["unbatched", "two batches"])
def test_sending_first_on_every_rank_deadlocks(how):
    assert run_cpu(swap, how) == [1, 0]
    with pytest.raises(dp.RankError, match="in swap"):
        run_cpu(swap, how, strict=True, timeout=2)


def test_one_batch_does_not_deadlock():
    assert run_cpu(swap, "one batch", strict=True) == [1, 0]


def test_outputs_hold_nan_until_they_are_waited_for():
    def work():
        comm, (a, b, c, source) = dp.communicator(), torch.ones(4, 4)
        c.zero_()
        first = comm.submit(dp.ring_all_reduce, a)
        second = comm.submit(lambda: NativeCollectives(comm).all_reduce(b, "b"))
        comm.submit(dp.ring_all_gather, c, source[:2])

        def hidden():
            return [tensor.isnan().all().item() for tensor in (a, b, c, source)]

        seen = [hidden()]
        for step in (first.wait, second.wait, comm.barrier):
            step()
            seen.append(hidden())
        return seen, [tensor.tolist() for tensor in (a, b, c)]

    for seen, values in run_cpu(work, strict=True):
        assert seen == [[i <= j < 3 for j in range(4)] for i in range(4)]
        assert values == [[2] * 4, [2] * 4, [1] * 4]


def test_a_job_sees_earlier_results_and_a_failed_job_hides_them_again():
    def work():
        comm, x = dp.communicator(), torch.ones(4)
        first = comm.submit(dp.ring_all_reduce, x)
        error = refusal(comm.submit, divmod, 1, 0)
        second = comm.submit(lambda: (comm.submit(int).wait(), x.sum())[1])
        hidden = x.isnan().all().item()
        first.wait()
        return error.split(":")[0], hidden, second.wait().item(), x.tolist()

    assert run_cpu(work, strict=True) == [("ZeroDivisionError", True, 8, [2] * 4)] * 2


def test_touching_a_buffer_in_flight():
    def work():
        def gather_while(meddle):
            whole, part = torch.zeros(4), torch.ones(2)
            handle = dp.communicator().submit(lambda: dp.ring_reduce_scatter(part, whole))
            meddle(whole, part)
            return refusal(handle.wait)

        def sum_while(meddle):
            handle = dp.communicator().submit(dp.ring_all_reduce, x := torch.ones(4))
            meddle(x)
            return refusal(handle.wait)

        return [
            gather_while(lambda whole, _: whole.add_(1)),
            sum_while(lambda x: x.zero_()),
            gather_while(lambda whole, _: whole.untyped_storage().resize_(0)),
            sum_while(lambda x: x.untyped_storage().resize_(0)),
            gather_while(lambda whole, _: whole.sum()),
        ]

    for errors in run_cpu(work, strict=True):
        *caught, reading_an_input = errors
        for error, verb in zip(caught, ["changed", "changed", "freed", "freed"], strict=True):
            assert f"a buffer in flight was {verb}" in error
            assert "test_strict.py, line" in error
        assert reading_an_input == "no error"


@pytest.mark.parametrize("second", [[0, 1, 2], [0, 1]], ids=["overlapping", "same ranks"])
def test_ranks_that_issue_on_two_groups_in_different_orders(second):
    def work():
        groups = [dist.new_group([0, 1]), dist.new_group(second)]
        for group in reversed(groups) if dp.rank() == 1 else groups:
            if isinstance(group, dist.ProcessGroup):
                dp.communicator(group).submit(dp.ring_all_reduce, torch.ones(4), group)

    with pytest.raises(dp.RankError, match="same order"):
        run_cpu(work, world_size=len(second), strict=True, timeout=20)


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("DPCOURSE_STRICT", "yes")
    with pytest.raises(Exception, match="DPCOURSE_STRICT must be 0 or 1"):
        dp.run(dp.communicator, world_size=1, device="cpu")
