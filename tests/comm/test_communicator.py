import subprocess
import sys

import pytest
import torch

import dpcourse as dp
from tests.comm.cases import refusal, run_cpu


def filled(value, *shape):
    return torch.full(shape, float(value), device=dp.device())


def test_exchange_in_each_of_its_forms(device, ranks):
    def work():
        comm, seen = dp.communicator(), {}
        rank, size = comm.rank, comm.size
        right, left = (rank + 1) % size, (rank - 1) % size

        comm.exchange(send=filled(rank, 2), to=right, recv=(inbox := filled(-1, 2)), source=left)
        seen["both halves"] = inbox.tolist()

        grid = filled(-1, 2, 2)
        comm.exchange(send=filled(rank, 2, 2)[:, 1], to=right, recv=grid[:, 0], source=left)
        seen["strided"] = grid.tolist()

        everyone, inboxes = list(range(size)), filled(-1, size, 1)
        outboxes = [filled(10 * rank + peer, 1) for peer in everyone]
        with dp.measure.traffic() as traffic:
            comm.exchange(send=outboxes, to=everyone, recv=list(inboxes), source=everyone)
            comm.exchange()
        seen["lists"] = inboxes.view(-1).tolist(), traffic.hops, traffic.sent

        baton = filled(0, 1)
        if rank > 0:
            comm.exchange(recv=baton, source=left)
        if rank < size - 1:
            comm.exchange(send=baton + 1, to=right)
        seen["one half"] = baton.item()
        return seen, comm.agree([rank, -rank, 7])

    size = ranks(3)
    for rank, (seen, agreed) in enumerate(dp.run(work, world_size=size, device=device)):
        left = (rank - 1) % size
        assert seen == {
            "both halves": [left, left],
            "strided": [[left, -1], [left, -1]],
            "lists": ([10 * peer + rank for peer in range(size)], min(1, size - 1), 4 * (size - 1)),
            "one half": rank,
        }
        assert agreed == [size - 1, 0, 7]


@pytest.mark.parametrize("size", [2, 3])
def test_agreements_of_different_lengths_are_named_and_do_not_spoil_the_next(size):
    def work():
        comm = dp.communicator()
        with pytest.raises(RuntimeError, match="on 900 values"):
            comm.agree([7] * (900 if comm.rank else 2))
        return comm.agree([comm.rank, -comm.rank])

    assert dp.run(work, world_size=size, device="cpu") == [[size - 1, 0]] * size


def test_one_tensor_can_be_sent_and_overwritten_in_the_same_hop(device, ranks):
    def shift():
        comm, tensor = dp.communicator(), filled(dp.rank(), 4_000_000)  # more than a socket holds
        right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        comm.exchange(send=tensor, to=right, recv=tensor, source=left)
        return tensor.min().item(), tensor.max().item()

    size = ranks(3)
    expected = [((rank - 1) % size,) * 2 for rank in range(size)]
    assert dp.run(shift, world_size=size, device=device) == expected


def test_exchange_refuses_by_name():
    def work():
        exchange, x = dp.communicator().exchange, torch.ones(2)
        return {
            "send= and to= together": refusal(exchange, send=x),
            "recv= and source= together": refusal(exchange, source=0),
            "to=2 is not a rank from 0 to 1": refusal(exchange, send=x, to=2),
            "source=-1 is not a rank": refusal(exchange, recv=x, source=-1),
            "to=0.5 is not a rank": refusal(exchange, send=x, to=0.5),
            "a list as long for to=": refusal(exchange, send=[x, x], to=[0]),
            "send must be a tensor, not int": refusal(exchange, send=3, to=0),
            "sends to itself": refusal(exchange, send=x, to=dp.rank()),
            "and receives 1 × float32": refusal(
                exchange, send=x, to=dp.rank(), recv=torch.zeros(1), source=dp.rank()
            ),
        }

    for errors in run_cpu(work):
        assert {cause: text for cause, text in errors.items() if cause not in text} == {}


@pytest.mark.parametrize("expected", [torch.zeros(3), torch.zeros(5), torch.zeros(4).int()])
@pytest.mark.slow
def test_a_message_of_the_wrong_size_or_dtype_is_never_delivered(expected):
    def work():
        if dp.rank() == 0:
            dp.communicator().exchange(send=torch.ones(4), to=1)
        else:
            dp.communicator().exchange(recv=expected, source=0)

    with pytest.raises(dp.RankError, match="4 × float32"):
        run_cpu(work)


OWN_GROUP = """
import os, sys, torch, torch.distributed as dist, dpcourse as dp

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
for attempt in range(2):  # a second group must not inherit the first one's state
    dist.init_process_group("gloo", f"file://{sys.argv[2]}{attempt}", world_size=2, rank=rank)
    x, y = torch.full((6,), rank + 1.0), torch.full((6,), rank + 1.0)
    dp.ring_all_reduce(x, group=dist.new_group([0, 1]))  # before any call on the whole world
    with dp.measure.traffic() as traffic:
        dp.communicator().submit(dp.ring_all_reduce, y).wait()
    print(dp.rank(), dp.world_size(), dp.device(), x.sum().item(), y.sum().item(), traffic.sent)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_process_group_that_the_user_made(tmp_path):
    commands = [[sys.executable, "-c", OWN_GROUP, str(r), str(tmp_path / "store")] for r in (0, 1)]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        for rank, process in enumerate(processes):
            assert process.communicate(timeout=240)[0] == f"{rank} 2 cpu 18.0 18.0 24\n" * 2
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()
