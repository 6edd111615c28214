import threading
import weakref

import pytest
import torch

import dpcourse as dp
from tests.comm.cases import refusal, run_cpu


def test_jobs_and_direct_calls_run_in_the_order_of_the_program(device, ranks):
    def work():
        comm, x = dp.communicator(), torch.ones(5, dtype=torch.float64, device=dp.device())
        steps = [(dp.ring_all_reduce, x), (x.add_, 1), (dp.ring_all_reduce, x), (x.mul, 3)]
        handles = [comm.submit(*step) for step in steps]
        last = handles[-1].wait()
        assert handles[-1].wait() is last
        for handle in handles:
            handle.wait()
        comm.submit(x.add_, 1)  # dropped, yet a direct call comes after it
        dp.ring_all_reduce(x)
        nested = comm.submit(lambda: comm.submit(int, "7").wait()).wait()
        return last[0].item(), x[0].item(), nested

    d = ranks(3)
    twice = (d + 1) * d
    assert dp.run(work, world_size=d, device=device) == [(3 * twice, (twice + 1) * d, 7)] * d


def test_a_job_runs_beside_compute():
    def work():
        started, release = threading.Event(), threading.Event()
        handle = dp.communicator().submit(lambda: (started.set(), release.wait(60))[1])
        seen_running = started.wait(60)
        release.set()
        return seen_running, handle.wait()

    assert run_cpu(work, world_size=1) == [(True, True)]


def test_a_failure_is_raised_cancels_later_jobs_and_then_clears():
    def work():
        comm, ran = dp.communicator(), []
        failed, later = comm.submit(divmod, 1, 0), comm.submit(ran.append, "later")
        errors = [refusal(later.wait), refusal(failed.wait), refusal(failed.wait)]
        comm.submit(divmod, 1, 0)  # never waited for
        errors.append(refusal(comm.barrier))
        comm.submit(ran.append, "afterwards").wait()
        return errors, ran, refusal(comm.submit, None)

    [(errors, ran, not_a_function)] = run_cpu(work, world_size=1)
    assert all(error.startswith("ZeroDivisionError") for error in errors)
    assert ran == ["afterwards"]
    assert "submit(fn, x)" in not_a_function


def test_a_failed_job_that_nobody_waits_for_fails_the_run():
    def work():
        dp.communicator().submit(divmod, 1, 0)

    with pytest.raises(dp.RankError, match="ZeroDivisionError"):
        run_cpu(work, world_size=1)


def test_buffers_live_until_the_wait_and_no_longer(device):
    def work():
        buffer = torch.ones(4, device=dp.device())
        alive, handle = weakref.ref(buffer), dp.communicator().submit(dp.ring_all_reduce, buffer)
        del buffer
        before = alive() is not None
        handle.wait()
        return before, alive() is not None

    assert dp.run(work, world_size=1, device=device) == [(True, False)]


def test_jobs_record_no_gradients_and_follow_inference_mode(device):
    def work():
        comm, weight = dp.communicator(), torch.ones(2, device=dp.device(), requires_grad=True)
        with torch.inference_mode():
            frozen = torch.ones(2, device=dp.device())
            comm.submit(frozen.add_, 1).wait()
        return comm.submit(weight.mul, 2).wait().requires_grad, frozen.tolist()

    assert dp.run(work, world_size=1, device=device) == [(False, [2, 2])]
