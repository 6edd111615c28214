"""`dp.init`, alone and under real torchrun."""

import json

import pytest
import torch.distributed as dist

import dpcourse as dp
from tests.launch.processes import isolation, needs_proc, python

TRAIN = """\
import atexit, json, os, pathlib, time
import torch, torch.distributed as dist
seen = {}
atexit.register(lambda: pathlib.Path(os.environ["RANK"]).write_text(
    json.dumps(seen | {"left": not dist.is_initialized()})))
import dpcourse as dp
from tests.launch.processes import listening_addresses

store = dist.FileStore("ready", 3)  # so that slow imports do not count against the timeout
store.set(os.environ["RANK"], "1"); store.wait(["0", "1", "2"])
dp.init(timeout=4); dp.init()
x = torch.ones(4); dp.ring_all_reduce(x)
seen |= {"sum": x.tolist(), "listens": listening_addresses([os.getpid()])}
x = torch.ones(5 if dp.rank() == 2 else 4)
try:
    dp.ring_all_reduce(x)
except dp.Unsupported as error:
    seen |= {"mismatch": str(error), "untouched": bool(x.eq(1).all())}
if dp.rank() == 2:
    store.wait(["gave up 0", "gave up 1"])
else:
    try:
        dp.ring_all_reduce(x)
    except RuntimeError as error:
        seen["timeout"] = str(error)
    store.set(f"gave up {dp.rank()}", "1")
"""


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    """What each of three ranks saw."""
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "train.py").write_text(TRAIN)
    command = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3"
    # torchrun's own store listens on every interface, so where we can we leave it only one.
    with python(*command.split(), "train.py", cwd=folder, prefix=isolation()) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert output.count("dpcourse: gloo on the CPU") == 1
    return [json.loads((folder / str(rank)).read_text()) for rank in range(3)]


@pytest.mark.slow
@needs_proc
class TestUnderTorchrun:
    def test_ranks_join_on_loopback_and_leave_at_exit(self, torchrun):
        for seen in torchrun:
            assert seen["sum"] == [3] * 4 and seen["left"]
            assert set(seen["listens"]) == {"0100007F"}

    def test_a_mismatch_is_never_mixed(self, torchrun):
        for seen in torchrun:
            assert seen["untouched"]
            assert "5 × float32" in seen["mismatch"] and "4 × float32" in seen["mismatch"]

    def test_a_timeout_names_the_collective_and_the_line(self, torchrun):
        messages = [seen["timeout"] for seen in torchrun[:2]]
        assert all("ring_all_reduce" in text and "train.py, line 23" in text for text in messages)
        assert any("timed out" in text for text in messages)


def outside_a_group(fn, **variables):
    """Call `fn` in a fresh process that has no process group, and only these launcher variables."""

    def reset_and_call():
        import os

        dist.destroy_process_group()
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(variables, DPCOURSE_DEVICE="cpu")
        return fn()

    return dp.run(reset_and_call, world_size=1, device="cpu")[0]


def test_without_torchrun_it_is_one_rank_and_says_so(capsys):
    def fn():
        dp.init()
        return dist.get_world_size(), dp.communicator().agree([7])

    assert outside_a_group(fn) == (1, [7])
    assert "one rank, since torchrun did not start" in capsys.readouterr().err


def test_it_adopts_the_users_group():
    def fn():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
        dp.init()
        return dp.communicator().group is group

    assert outside_a_group(fn)


@pytest.mark.parametrize(
    ("variables", "named"),
    [({"RANK": "0"}, "WORLD_SIZE must be"), ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2")],
)
def test_broken_launcher_variables_are_named(variables, named):
    with pytest.raises(dp.RankError, match=named):
        outside_a_group(dp.init, **variables)
