import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from dpcourse.cli import app
from dpcourse.course.bench import process
from tests.launch.processes import isolation

SMALL = ["--blocks=1", "--width=128", "--tokens=8", "--rounds=2", "--sizes=1kB,40kB"]


@pytest.mark.slow
def test_it_compares_every_contender_and_writes_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("DPCOURSE_DEVICE", "cpu")
    result = CliRunner().invoke(app, ["bench", *SMALL, f"--out={tmp_path}"])
    assert result.exit_code == 0, result.output
    assert all(name in result.output for name in ("ZeroRedundancyOptimizer", "FSDP2", "bandwidth"))
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    data = json.loads((tmp_path / "bench.json").read_text())
    assert [len(data[part]) for part in ("steps", "memory", "collectives")] == [12, 8, 12]
    if process.AVAILABLE:
        lap = 4 * data["setting"]["parameters"] / 2
        sent = {(row["stage"], row["contender"]): row["bytes_sent"] / lap for row in data["steps"]}
        assert sent[1, "dpcourse"] == pytest.approx(2, rel=0.03)
        assert sent[1, "PyTorch"] == pytest.approx(3, rel=0.03)
        assert sent[1, "no communication"] == 0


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
    result = CliRunner().invoke(app, ["bench", option])
    assert result.exit_code == 1 and named in result.output


@pytest.mark.parametrize("out", ["file", "file/below", "folder"])
def test_a_place_that_cannot_take_the_results_is_refused_before_the_run(dpcourse, tmp_path, out):
    (tmp_path / "file").touch()
    (tmp_path / "folder" / "bench.json").mkdir(parents=True)
    result = dpcourse("bench", *SMALL, "--out", tmp_path / out)
    assert result.exit_code == 1
    assert result.output.startswith(f"error: --out: cannot write to {tmp_path / out}")
