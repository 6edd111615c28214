"""The GPU run's own machinery, rehearsed on the simulated one."""

import os
import sys
import time

import pytest

from tests.gpu import run


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("DPCOURSE_DEVICE", "auto")
    monkeypatch.setenv("DPCOURSE_SHARE_GPU", "0")


@pytest.mark.slow
def test_parts_add_up_to_one_report_that_says_what_was_left_out(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_good(): assert os.environ['DPCOURSE_DEVICE'] == 'simulated'\n"
        "def test_bad(): raise ValueError('no luck')\n"
        "def test_absent(): pytest.skip('needs 3 GPUs')\n"
    )
    plan = {"a": [["-m", "pytest", str(tmp_path)]], "b": [["-c", "1"]], "notebooks-1": [], "c": []}
    monkeypatch.setattr(run, "parts", lambda *_: plan)
    monkeypatch.setattr(run, "JUPYTER", ["no_such_module"])
    options = ["--simulated", "--out", str(tmp_path)]
    assert (run.main(["a", *options]), run.main(["b", "notebooks-1", *options])) == (1, 0)
    report = (tmp_path / "report.md").read_text("utf-8")
    for expected in (
        "| torch |",
        "| ranks can share a GPU | yes |",
        "| a | FAILED | 1 | 1 | 1 |",
        "failed: test_bad: ValueError: no luck",
        "skipped: test_absent: needs 3 GPUs",
        "| b | passed | 1 | 0 | 0 |",
        "| notebooks-1 | left out: for want of Jupyter (no_such_module)",
        "| c | left out: not asked for",
    ):
        assert expected in report
    assert sys.prefix not in report


def test_a_part_that_overruns_is_stopped(tmp_path):
    command = ["-c", "import time; time.sleep(3600)"]
    result = run.perform(command, os.environ, time.monotonic(), tmp_path / "junit.xml")
    assert (result["verdict"], result["failed"]) == ("STOPPED at the time limit", 1)


def test_every_part_names_files_that_exist(tmp_path):
    words = [word for part in run.parts("cuda", 1, tmp_path).values() for c in part for word in c]
    assert all((run.ROOT / word).exists() for word in words if word.startswith("tests/"))
    notebooks = {f"notebooks/{path.name}" for path in run.ROOT.glob("notebooks/[01]*.ipynb")}
    assert {word for word in words if word.endswith(".ipynb")} == notebooks


def test_without_a_gpu_it_refuses(monkeypatch, capsys):
    monkeypatch.setattr(run, "count_gpus", lambda: 0)
    with pytest.raises(SystemExit):
        run.main([])
    assert "no CUDA GPU" in capsys.readouterr().err
