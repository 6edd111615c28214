import torch
import torch.distributed as dist

import dpcourse as dp


def test_meters_nest_and_count_only_their_own_block(device, ranks):
    def work():
        comm = dp.communicator()
        x = torch.ones(comm.size, device=dp.device())
        comm.submit(dp.ring_all_reduce, x)  # in flight when the meter starts: not its traffic
        with dp.measure.traffic() as outer:
            dp.ring_all_reduce(x)
            with dp.measure.traffic() as inner:
                comm.submit(dp.ring_all_reduce, x)  # in flight when it ends: counted
        dp.ring_all_reduce(x)
        return outer, inner

    size = ranks(3)
    hops = 2 * (size - 1)
    for outer, inner in dp.run(work, world_size=size, device=device):
        assert (inner.sent, inner.received, inner.hops) == (4 * hops, 4 * hops, hops)
        assert repr(outer) == f"Traffic(sent={8 * hops}, received={8 * hops}, hops={2 * hops})"


def test_control_is_counted_apart_and_peers_go_by_their_world_rank(device, ranks):
    def work():
        group = dist.new_group([1, 2])
        with dp.measure.traffic() as traffic:
            dp.communicator().barrier()
            if dp.rank():
                dp.ring_all_reduce(torch.ones(2, device=dp.device()), group)
        return traffic

    results = dp.run(work, world_size=ranks(3, exactly=True), device=device)
    assert [traffic.sent_to for traffic in results] == [{}, {2: 8}, {1: 8}]
    assert [traffic.hops for traffic in results] == [0, 2, 2]
    assert all(traffic.control_bytes > 0 for traffic in results)


def test_one_ordinary_process_sends_nothing():
    with dp.measure.traffic() as traffic:
        torch.ones(2).sum()
    assert (traffic.sent, traffic.hops) == (0, 0)
