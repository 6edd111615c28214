import pickle
import time
from unittest import mock

import pytest
import torch

import dpcourse as dp
from dpcourse.comm.collectives import NativeCollectives
from tests.comm.cases import run_cpu

TIERED = dp.Link("1MB/s", "2ms", node_size=2, inside=dp.Link("80Mb/s", "100us"))


def test_units_are_read_as_people_type_them():
    assert dp.Link("400Gb/s", "1.5ms") == dp.Link("50GB/s", "1500us") == dp.Link(50e9, 0.0015)
    assert pickle.loads(pickle.dumps(TIERED)) == TIERED


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bandwidth": 0}, "bandwidth"),
        ({"bandwidth": "fast"}, "bandwidth"),
        ({"bandwidth": float("nan")}, "bandwidth"),
        ({"latency": "-1ms"}, "latency"),
        ({"node_size": 0}, "node_size"),
        ({"node_size": 2}, "two tiers need both"),
        ({"inside": dp.Link(1)}, "two tiers need both"),
        ({"node_size": 2, "inside": TIERED}, "one tier"),
    ],
)
def test_nonsense_is_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        dp.Link(**{"bandwidth": 1e6} | settings)


@pytest.mark.parametrize(
    ("bytes_by_peer", "seconds"),
    [
        ({}, 0),
        ({2: 0}, 0.002),
        ({1: 1000}, 0.0002),
        ({2: 1000}, 0.003),
        ({2: 1000, 3: 2000}, 0.005),  # one tier's messages share it
        ({1: 100_000, 2: 1000}, 0.0101),  # the two tiers run side by side
    ],
)
def test_the_computed_delay(bytes_by_peer, seconds):
    assert TIERED.seconds(0, bytes_by_peer) == pytest.approx(seconds)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_no_collective_outruns_the_link(strict):
    def work():
        comm, seconds = dp.communicator(), []
        native = NativeCollectives(comm)
        for all_reduce in (
            dp.ring_all_reduce,
            lambda x: comm.submit(dp.ring_all_reduce, x),
            lambda x: native.all_reduce(x, "x"),
        ):
            x, start = torch.ones(3000 * comm.size, device=dp.device()), time.monotonic()
            with dp.measure.timer():
                all_reduce(x)
            seconds.append(time.monotonic() - start)
            assert x.unique().tolist() == [comm.size]
        return seconds

    size = 3
    for seconds in run_cpu(work, world_size=size, strict=strict, link=dp.Link("1MB/s", "5ms")):
        assert min(seconds) >= 2 * (size - 1) * (0.005 + 0.012)


def test_a_message_cannot_arrive_before_it_was_sent():
    def work():
        if dp.rank() == 0:
            time.sleep(0.2)  # the receiver's wait so far must not count as transfer time
            moment = time.monotonic()
            dp.communicator().exchange(send=torch.ones(1), to=1)
            return moment
        dp.communicator().exchange(recv=torch.ones(1), source=0)
        return time.monotonic()

    sent, arrived = run_cpu(work, link=dp.Link("1GB/s", "100ms"))
    assert arrived - sent >= 0.1


def test_each_hop_is_held_for_its_own_tier_and_control_is_not_held():
    def work():
        comm, x = dp.communicator(), torch.ones(250)
        with mock.patch("time.sleep") as sleep:
            comm.barrier()
            for peer in (comm.rank ^ 1, comm.rank ^ 2):
                comm.exchange(send=x, to=peer, recv=x.clone(), source=peer)
        return [round(call.args[0], -3) for call in sleep.call_args_list]

    glacial = dp.Link(0.1, 10_000, node_size=2, inside=dp.Link(1, 2000))
    assert run_cpu(work, world_size=4, link=glacial) == [[3000, 20_000]] * 4
