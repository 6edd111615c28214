import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from dpcourse.cli import lab
from dpcourse.course.folder import copy_course, shipped

pytest.importorskip("jupyterlab")


@pytest.fixture
def opened(dpcourse, monkeypatch):
    """The folder that `dpcourse lab` would serve from `cwd`."""

    def folder(cwd, *args):
        commands = []
        monkeypatch.setattr(os, "execve", lambda _, command, __: commands.append(command))
        monkeypatch.chdir(cwd)
        assert dpcourse("lab", *args).exit_code == 0
        (root,) = [word for word in commands[0] if word.startswith("--ServerApp.root_dir=")]
        return root.partition("=")[2]

    return folder


def test_it_finds_the_course_here_above_or_just_below(opened, tmp_path):
    copy_course(course := tmp_path / "my course")
    for cwd in (course, course / "exercises", tmp_path):
        assert opened(cwd) == str(course)
    assert opened(shipped(), course) == str(course)


def test_far_from_any_course_it_opens_the_clone_or_makes_a_copy(opened, tmp_path, monkeypatch):
    assert opened(tmp_path) == str(shipped())
    monkeypatch.setattr(lab, "shipped", lambda: tmp_path / "inside a wheel")
    assert opened(tmp_path) == str(tmp_path / "dp-course")
    assert list((tmp_path / "dp-course" / "notebooks").glob("00_*.ipynb"))


def test_refusals_say_what_to_do(dpcourse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_course(tmp_path / "one"), copy_course(tmp_path / "two")
    results = {
        "several courses here (one, two)": dpcourse("lab"),
        f"dpcourse init {tmp_path / 'three'}": dpcourse("lab", "three"),
    }
    monkeypatch.setattr(lab, "find_spec", lambda name: name != "jupyterlab")
    results["pip install jupyterlab"] = dpcourse("lab", "one")
    for advice, result in results.items():
        assert result.exit_code == 1 and advice in result.output


@pytest.mark.slow
def test_a_real_server_starts_on_loopback_at_the_first_notebook(tmp_path):
    psutil = pytest.importorskip("psutil")
    copy_course(course := tmp_path / "my course")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG")}
    command = [sys.executable, "-m", "dpcourse", "lab", "--no-browser", f"--port={port}"]
    server = subprocess.Popen(command, cwd=course, env=os.environ | private)
    try:
        while not (files := list((tmp_path / "RUNTIME").glob("jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.1)
        info = json.loads(next(files[0].parent.glob("jpserver-*.json")).read_text())
        while not (sockets := psutil.Process(server.pid).net_connections()):
            time.sleep(0.1)
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{info['port']}/?token={info['token']}") as page:
            assert "/lab/tree/notebooks/00_" in page.url
        assert "/lab/tree/notebooks/00_" in files[0].read_text()  # what a browser is sent to
    finally:
        server.terminate()
        server.wait()
