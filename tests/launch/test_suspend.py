"""A run goes on while its caller is suspended."""

import os
import signal
import subprocess
import sys

import pytest

from tests.launch.processes import alive, descendants, environment, eventually, needs_proc

pytestmark = [needs_proc, pytest.mark.slow]

# Once told to, rank 0 prints more than a pipe holds, while rank 1 waits for it.
SCRIPT = """
import pathlib, time, dpcourse as dp

def fn():
    pathlib.Path("up").touch()
    while not dp.communicator().agree([pathlib.Path("go").exists()])[0]:
        time.sleep(0.01)
    for line in range(0 if dp.rank() else 500):
        print(line, "x" * 500)
    try:
        dp.communicator().barrier()
    finally:
        pathlib.Path("over").touch()

dp.run(fn, device="cpu", timeout=3)
"""


@pytest.fixture
def caller(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=environment(DPCOURSE_ALL_OUTPUT="1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,  # a job of its own, as in a shell
    ) as process:
        try:
            assert eventually((tmp_path / "up").exists)
            yield process
        finally:
            process.kill()


def suspend(caller, signal_):
    caller.send_signal(signal_)
    assert os.WIFSTOPPED(os.waitpid(caller.pid, os.WUNTRACED)[1])


def test_ranks_print_on_through_ctrl_z_and_nothing_is_lost(caller, tmp_path):
    suspend(caller, signal.SIGTSTP)
    (tmp_path / "go").touch()
    assert eventually((tmp_path / "over").exists)
    caller.send_signal(signal.SIGCONT)
    assert caller.communicate()[0].splitlines() == [f"[rank 0] {n} {'x' * 500}" for n in range(500)]
    assert caller.returncode == 0


def test_a_caller_killed_while_suspended_leaves_nothing(caller):
    suspend(caller, signal.SIGTSTP)
    family = descendants(caller.pid)
    caller.kill()
    assert family and eventually(lambda: not any(map(alive, family)))


def test_a_timeout_while_the_caller_was_stopped_outright_is_no_deadlock(caller, tmp_path):
    suspend(caller, signal.SIGSTOP)
    (tmp_path / "go").touch()
    assert eventually((tmp_path / "over").exists)
    caller.send_signal(signal.SIGCONT)
    report = caller.communicate()[0]
    assert "the caller of dp.run was stopped" in report and "deadlock" not in report
