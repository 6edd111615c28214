"""The wheel carries the course, and its commands work far from the clone."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_init_and_train_from_a_wheel(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site packages")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"dpcourse"}

    def python(*args):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *args], cwd=tmp_path, env=environment, text=True
        )

    init = "from dpcourse import cli; print(cli.__file__); cli.main()"
    assert str(site) in python("-c", init, "init", "course")
    for part, pattern in [("notebooks", "*.ipynb"), ("exercises", "*.py"), ("solutions", "*.py")]:
        names = {path.name for path in (ROOT / part).glob(pattern)}
        assert names and names == {path.name for path in (tmp_path / "course" / part).glob(pattern)}
    assert not (tmp_path / "course/source/dpcourse/course/material").exists()
    assert "tokens a second" in python("-m", "dpcourse", "train", "--steps=2", "--width=8")
