"""Each of NCCL's rules, broken on purpose: gloo forgives it, and the simulation does not."""

import cProfile
import threading

import pytest
import torch
import torch.distributed as dist

import dpcourse as dp
from dpcourse.comm.direct import hierarchical_all_reduce, tree_all_reduce
from dpcourse.comm.world import accelerator
from tests.comm.cases import all_reduce_each, assert_sums, awkward_cases, refusal, run_cpu
from tests.launch.processes import eventually
from tests.parallel.parity import wrapped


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
        batch = [dist.P2POp(dist.isend, x, peer, tag=1)]
        return [*tagged, refusal(dist.batch_isend_irecv, batch)], refusal(dist.recv, x)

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


def simulate(fn, *args, world_size=2):
    return dp.run(fn, *args, world_size=world_size, device="simulated")[0]


def submit_gather():
    whole, part = torch.zeros(4), torch.ones(2)
    return whole, part, dp.communicator().submit(dp.ring_all_gather, whole, part)


MEDDLING = {
    "read by `sum` on the compute stream": lambda whole, part: whole.sum(),
    "read by `tolist` on the compute stream": lambda whole, part: whole[2:].tolist(),
    "changed by `add_` on the compute stream": lambda whole, part: part.add_(1),
    "changed by `_foreach_zero_` on the compute": lambda whole, part: torch._foreach_zero_([whole]),
    "freed by `resize_`": lambda whole, part: part.untyped_storage().resize_(0),
}


def test_touching_a_buffer_in_flight_names_both_accesses():
    def work():
        errors = {}
        for expected, meddle in MEDDLING.items():
            whole, part, handle = submit_gather()
            errors[expected] = refusal(meddle, whole, part)
            handle.wait()
            whole, part, handle = submit_gather()
            handle.wait()
            meddle(whole, part)
        return errors

    for expected, error in simulate(work).items():
        assert f"a buffer in flight was {expected}" in error
        assert "on the side stream" in error or "on the NCCL stream" in error
        assert error.count("test_simulation.py, line") == 2


def test_reading_an_input_and_using_other_bytes_of_the_buffer_are_no_race():
    def work():
        flat = torch.ones(12)
        handle = dp.communicator().submit(dp.ring_all_gather, flat[:4], flat[4:6])
        flat[6:] += flat[4:6].sum()
        handle.wait()
        return flat.tolist()

    assert simulate(work) == [1] * 6 + [3] * 6


def test_a_buffer_that_only_a_job_held_is_caught_when_it_is_reused():
    def work():
        held = [torch.ones(4)]
        dp.communicator().submit(lambda: dp.ring_all_reduce(held.pop()))
        return refusal(torch.ones, 4)

    assert "and reused at" in simulate(work)


def test_the_queue_guards_the_buffers_of_a_handle_that_is_dropped():
    def work():
        comm = dp.communicator()
        first = comm.submit(int)
        for _ in range(3):
            comm.submit(dp.ring_all_reduce, torch.ones(4))
        first.wait()
        return torch.ones(4).sum().item()

    assert simulate(work) == 4


def test_a_job_comes_after_compute_and_a_direct_call_after_the_job():
    def work():
        x = torch.ones(4).add_(1)
        dp.communicator().submit(x.mul_, 3)
        dp.ring_all_reduce(x)
        return x.tolist()

    assert simulate(work) == [12] * 4


def test_a_race_in_a_backward_hook_is_caught_on_autograds_thread():
    def work():
        weight, threads = torch.ones(2, requires_grad=True), []
        whole, _, handle = submit_gather()
        weight.register_hook(lambda _: threads.append(threading.get_ident()) or whole[:2] + 1)
        error = refusal(weight.sum().backward)
        handle.wait()
        return error, threads != [threading.get_ident()] and len(threads) == 1

    error, on_another_thread = simulate(work)
    assert "was read by `add`" in error and on_another_thread


def test_wait_orders_the_stream_and_not_the_host():
    def work():
        x, peer = torch.ones(4), 1 - dp.rank()
        with accelerator().host_waits() as waits:
            work = dist.all_reduce(x, async_op=True)
            early = refusal(x.sum)
            work.wait()
            both = [dist.P2POp(dist.isend, x + 1, peer), dist.P2POp(dist.irecv, x, peer)]
            (only,) = dist.batch_isend_irecv(both)
            only.wait()
        return early, waits, x.tolist()

    early, waits, values = simulate(work)
    assert "changed by `allreduce` on the NCCL stream" in early
    assert (waits, values) == ([], [3] * 4)


def test_every_kind_of_host_wait_is_counted():
    def work():
        x, comm = torch.ones(2), dp.communicator()
        calls = [x[0].item, x.tolist, x.cpu, x.numpy, x.nonzero, lambda: torch.equal(x, x)]
        calls += [lambda: bool(x[0]), accelerator().synchronize]
        calls += [comm.barrier, lambda: dp.ring_all_reduce(x), lambda: x + 1, x.cpu().tolist]
        counted = []
        for call in calls:
            with accelerator().host_waits() as waits:
                call()
            counted.append([wait.on for wait in waits])
        return counted

    assert simulate(work) == [["device"]] * 8 + [["peers"]] * 2 + [[]] * 2


def test_cpu_and_strided_tensors_are_refused():
    def work():
        on_host = torch.ones(4).cpu()
        errors = refusal(dist.all_reduce, on_host), refusal(dist.all_reduce, torch.ones(4)[::2])
        dist.all_reduce(on_host.to(dp.device()))
        return errors

    on_host, strided = simulate(work)
    assert "on its GPU" in on_host and "contiguous" in strided


def test_two_threads_may_not_issue_at_once(tmp_path):
    def work():
        if dp.rank() == 1:
            assert eventually((tmp_path / "tried").exists)
            return dist.all_reduce(torch.ones(1))
        nccl, inside, errors = accelerator().nccl, threading.Event(), []
        nccl.ranks_agree = lambda: inside.set() or True

        def second():
            inside.wait()
            errors.append(refusal(dist.all_reduce, torch.ones(1)))
            (tmp_path / "tried").touch()

        threading.Thread(target=second).start()
        dist.all_reduce(torch.ones(1))
        return errors

    assert "two threads issued" in simulate(work)[0]


@pytest.mark.slow
def test_a_group_may_not_be_made_with_work_outstanding_and_ours_are_not():
    def work():
        dist.all_reduce(torch.ones(1))
        error = refusal(dist.new_group, [0, 1])
        wrapped(3, shard_size=2).train([0])
        return error

    assert "work outstanding" in simulate(work, world_size=4)


def test_what_nccl_has_used_stays_counted_but_the_meter_sees_through_it():
    def work():
        def requested():
            return accelerator().cuda.memory_stats(None)["requested_bytes.all.current"]

        start = dp.measure.live_bytes()
        dp.ring_all_reduce(buffer := torch.ones(1000))
        del buffer
        lagging = requested() - start
        torch.ones(8, 8) @ torch.ones(8, 8)
        return lagging, requested() - start, dp.measure.live_bytes() - start

    lagging, with_workspace, metered = simulate(work)
    assert lagging >= 4000 and with_workspace > 2**20 and abs(metered) < 100


@pytest.mark.parametrize("second", [[0, 1, 2], [0, 1]], ids=["overlapping", "same ranks"])
def test_ranks_that_issue_on_two_groups_in_different_orders(second):
    def work():
        groups = [dist.new_group([0, 1]), dist.new_group(second)]
        for group in reversed(groups) if dp.rank() == 1 else groups:
            if isinstance(group, dist.ProcessGroup):
                dp.communicator(group).submit(dp.ring_all_reduce, torch.ones(4), group)

    with pytest.raises(dp.RankError, match="same order"):
        run_cpu(work, world_size=len(second), strict=True, timeout=20)


def test_a_rank_can_be_profiled():
    def work():
        with cProfile.Profile() as profile:
            torch.ones(2).add(1)
            sorted([])
        return [str(entry.code) for entry in profile.getstats()]

    assert any("sorted" in name for name in dp.run(work, world_size=1, device="simulated")[0])


@pytest.mark.slow
def test_the_simulation_itself_is_never_compiled():
    def work():
        graphs = []

        def backend(graph, _inputs):
            graphs.append(graph.code)
            return graph.forward

        torch.compile(torch.nn.Linear(2, 2), backend=backend)(torch.ones(2))
        return graphs

    assert dp.run(work, world_size=1, device="simulated") == [[]]


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("DPCOURSE_STRICT", "yes")
    with pytest.raises(Exception, match="DPCOURSE_STRICT must be 0 or 1"):
        dp.run(dp.communicator, world_size=1, device="cpu")
