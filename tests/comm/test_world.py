import os
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dpcourse as dp
from tests.comm.cases import run_cpu


def test_one_ordinary_process_is_rank_0_of_1():
    assert (dp.rank(), dp.world_size(), dp.device()) == (0, 1, torch.device("cpu"))


def test_headers_can_be_switched_off(monkeypatch):
    def work():
        with dp.measure.traffic() as traffic:
            dp.ring_all_reduce(x := torch.ones(2))
        return x.tolist(), traffic.control_bytes > 0

    monkeypatch.setenv("DPCOURSE_CHECKS", "0")
    assert run_cpu(work) == [([2, 2], False)] * 2
    assert run_cpu(work, strict=True) == [([2, 2], True)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_BATCH is Linux's")
@pytest.mark.skipif(torch.__version__ < (2, 13), reason="this gloo does not name its threads")
def test_only_gloos_socket_threads_give_way():
    def work():
        dp.communicator(dist.new_group([0, 1]))
        threads = Path("/proc/self/task").iterdir()
        return [((t / "comm").read_text(), os.sched_getscheduler(int(t.name))) for t in threads]

    threads = run_cpu(work)[0]
    assert {policy for name, policy in threads if name == "gloo_tcp_loop\n"} == {os.SCHED_BATCH}
    assert {policy for name, policy in threads if "gloo_tcp" not in name} == {
        os.sched_getscheduler(0)
    }


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_BATCH is Linux's")
def test_threads_give_way_whatever_their_names_but_not_the_users():
    def work():
        done = threading.Event()
        users = threading.Thread(target=done.wait)
        users.start()
        before = set(os.listdir("/proc/self/task"))
        dp.communicator(dist.new_group([0, 1]))
        gloos = set(os.listdir("/proc/self/task")) - before
        policies = [os.sched_getscheduler(int(thread)) for thread in (0, users.native_id, *gloos)]
        done.set()
        return policies

    main, users, *gloos = run_cpu(work)[0]
    assert main == users == os.sched_getscheduler(0) and os.SCHED_BATCH in gloos
