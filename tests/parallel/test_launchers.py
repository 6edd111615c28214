"""Training with no `dp.run`: under torchrun on two nodes, in a process group the user made."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dpcourse.course.bench.namespace import on_own_loopback
from tests.launch.processes import environment, isolation
from tests.parallel.parity import Recipe, adamw, sgd

TRAIN = """\
import sys, torch, torch.distributed as dist
from tests.parallel.parity import Recipe

dist.init_process_group("gloo")
results = Recipe(options={"shard_size": 2}).on_a_rank()
torch.save(results, f"{sys.argv[1]}/{dist.get_rank()}.pt")
dist.destroy_process_group()
"""
TWO_NODES = """\
import subprocess, sys
options = "--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500".split()
torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
nodes = [subprocess.Popen([*torchrun, f"--node-rank={n}", *sys.argv[1:]]) for n in (0, 1)]
sys.exit(any([node.wait() for node in nodes]))
"""


@pytest.mark.slow
def test_two_nodes_of_two_ranks_with_hybrid_sharding(tmp_path):
    if not isolation():
        pytest.skip("needs a network namespace, since torchrun listens on every interface")
    (script := tmp_path / "train.py").write_text(TRAIN)
    subprocess.run(
        on_own_loopback([sys.executable, "-c", TWO_NODES, script, tmp_path]),
        env=environment(GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(Path(__file__).parents[2])),
        check=True,
    )
    expected = [Recipe().in_one_process(make, 4) for make in (sgd, adamw)]
    for rank in range(4):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == 8
        for (_, index), result in results.items():
            torch.testing.assert_close(result, expected[index], rtol=0, atol=1e-9)
