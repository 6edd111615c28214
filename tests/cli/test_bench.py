import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import dpcourse as dp
from dpcourse.cli import application
from dpcourse.course.bench import deepspeed_peer, process, steps, suite
from dpcourse.course.bench.contenders import CONTENDERS, Workload
from dpcourse.course.gpt import next_token_loss
from tests.launch.processes import isolation

SMALL = ["--blocks=1", "--width=128", "--tokens=8", "--rounds=2", "--sizes=1kB,40kB"]


@pytest.mark.slow
def test_it_compares_every_contender_and_writes_the_results(dpcourse, tmp_path, monkeypatch):
    monkeypatch.setenv("DPCOURSE_DEVICE", "cpu")
    result = dpcourse("bench", *SMALL, "--part=steps", "--no-deepspeed", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert all(name in result.output for name in ("ZeroRedundancyOptimizer", "FSDP2", "floor"))
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    data = json.loads((tmp_path / "bench.json").read_text())
    assert len(data["steps"]) == 15
    if process.AVAILABLE:
        lap = 4 * data["setting"]["parameters"] / 2
        sent = {(row["stage"], row["contender"]): row["bytes_sent"] / lap for row in data["steps"]}
        assert sent[1, "dpcourse"] == pytest.approx(2, rel=0.03)
        assert sent[1, "dpcourse, overlap_step"] == pytest.approx(2, rel=0.03)
        assert sent[1, "PyTorch"] == pytest.approx(3, rel=0.03)
        assert sent[1, "no communication"] == 0


@pytest.mark.slow
def test_by_default_it_runs_five_parts(dpcourse, tmp_path, monkeypatch):
    monkeypatch.setenv("DPCOURSE_DEVICE", "cpu")
    monkeypatch.setattr(suite, "HOST_BOUND", Workload(blocks=1, width=8, tokens=4))
    result = dpcourse("bench", *SMALL, "--stage=3", "--no-deepspeed", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    data = json.loads((tmp_path / "bench.json").read_text())
    parts = ("steps", "host", "clipping", "memory", "collectives")
    assert [len(data[part]) for part in parts] == [4, 4, 4, 2, 12]
    assert {row["contender"] for row in data["host"] if row["at_ten_times"]} == {"dpcourse"}


@pytest.mark.parametrize(
    ("link", "cores", "expected"),
    [(1, 8, 4), (9, 8, 9), (1, 2, 5), (9, 2, 9), (1, 1, 10)],
)
def test_the_floor_is_set_by_compute_by_the_link_or_by_the_cores(link, cores, expected):
    compute, link = {"seconds": 4, "cpu_seconds": 4}, {"seconds": link, "cpu_seconds": 1}
    assert steps.floor(compute, link, ranks=2, cores=cores) == expected


@pytest.mark.slow
@pytest.mark.skipif(not deepspeed_peer.installed_version(), reason="needs DeepSpeed")
def test_deepspeed_trains_as_one_process_does():
    def last_loss(contender, stage):
        torch.manual_seed(0)
        workload = Workload(blocks=1, width=16)
        model, learn = CONTENDERS[contender](workload.model(), stage, workload)
        batches = torch.randint(256, (3, 2, 1, 8))
        for inputs, targets in batches:
            learn(loss := next_token_loss(model(inputs), targets))
        return loss.item()

    def work():
        return last_loss("no communication", 0), [
            last_loss("DeepSpeed", stage) for stage in (1, 2, 3)
        ]

    for alone, together in dp.run(work, world_size=2, device="cpu", timeout=120):
        assert together == pytest.approx([alone] * 3, rel=1e-5)


@pytest.mark.slow
def test_it_restarts_itself_on_a_limited_link(tmp_path):
    if not isolation():
        pytest.skip("needs a network namespace of its own")
    options = ["--part=growth", "--stage=3", "--rate=2Gb/s", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "dpcourse", "bench", *SMALL, *options], check=True)
    data = json.loads((tmp_path / "bench.json").read_text())
    assert data["setting"]["rate"] == "2Gb/s"
    assert [row["blocks"] for row in data["growth"]] == [1, 10]


@pytest.mark.parametrize(
    ("option", "named"),
    [("--rate=fast", "--rate"), ("--sizes=big", "--sizes"), ("--tokens=100", "tokens")],
)
def test_nonsense_is_refused_by_name(option, named):
    result = CliRunner().invoke(application(), ["bench", option])
    assert result.exit_code == 1 and named in result.output


@pytest.mark.parametrize("out", ["file", "file/below", "folder"])
def test_a_place_that_cannot_take_the_results_is_refused_before_the_run(dpcourse, tmp_path, out):
    (tmp_path / "file").touch()
    (tmp_path / "folder" / "bench.json").mkdir(parents=True)
    result = dpcourse("bench", *SMALL, "--out", tmp_path / out)
    assert result.exit_code == 1
    assert result.output.startswith(f"error: --out: cannot write to {tmp_path / out}")
