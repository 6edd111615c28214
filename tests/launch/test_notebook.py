"""`dp.run` in real Jupyter kernels."""

import json
import sys
from contextlib import contextmanager

import pytest

from tests.launch.processes import ROOT, alive, descendants, environment, eventually, needs_proc

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")
pytestmark = [pytest.mark.slow, needs_proc]

SLEEPERS = """
import time
def sleep():
    dp.communicator().barrier()
    print("up")
    time.sleep(3600)
dp.run(sleep)
"""


class Kernel:
    def __init__(self, folder):
        self.manager = manager.KernelManager(transport="ipc", connection_file=str(folder / "k"))
        self.manager.start_kernel(cwd=folder, env=environment())
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, cell, on_text=lambda text: None):
        """The cell's stdout and its error, if any."""
        texts, errors = [], [None]

        def collect(message):
            if message["msg_type"] == "error":
                errors.append(message["content"])
            elif message["content"].get("name") == "stdout":
                texts.append(message["content"]["text"])
                on_text("".join(texts))

        self.client.execute_interactive(cell, output_hook=collect, stop_on_error=False, timeout=200)
        return "".join(texts), errors[-1]


@contextmanager
def started(folder):
    kernel = Kernel(folder)
    try:
        assert kernel.run("import torch, dpcourse as dp") == ("", None)
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with started(tmp_path_factory.mktemp("a b")) as kernel:
        announced = "dpcourse: gloo on the CPU (DPCOURSE_DEVICE=cpu)\n"
        assert kernel.run("dp.run(int);") == (announced, None)
        yield kernel


def test_functions_classes_and_closures_from_cells(kernel):
    kernel.run("class Net(torch.nn.Linear):\n    def size(self): return k * self.weight.numel()")
    kernel.run("k = 1\ndef builder(n): return lambda: Net(n, dp.rank() + 1)")
    cell = "nets = dp.run(builder(3)); k = 10; print([(type(n) is Net, n.size()) for n in nets])"
    assert kernel.run(cell) == ("[(True, 30), (True, 60)]\n", None)


def test_an_error_shows_the_cells_line_and_no_path(kernel):
    kernel.run("def fn():\n    x = torch.ones(3)\n    torch.nn.Linear(3 + dp.rank(), 1)(x)")
    number = int(kernel.run("print(len(In) - 2)")[0])
    _, error = kernel.run("dp.run(fn)")
    (shown,) = error["traceback"]
    assert error["ename"] == "RankError" and error["evalue"].startswith("rank 1 raised Runtime")
    assert f"Cell In[{number}], line 3, in fn\n    torch.nn.Linear(" in shown
    assert "  torch/nn/modules/linear.py, line" in shown
    assert not any(path in json.dumps(error) for path in ("ipykernel", sys.prefix, str(ROOT)))


def test_an_interrupt_stops_all_ranks_and_the_next_cell_works(kernel):
    family = set()

    def interrupt_once_up(text):
        if text.count("up") == 2:
            family.update(descendants(kernel.pid))
            kernel.manager.interrupt_kernel()

    _, error = kernel.run(SLEEPERS, interrupt_once_up)
    assert error["ename"] == "KeyboardInterrupt" and "All ranks were stopped" in str(error)
    assert len(family) == 4 and eventually(lambda: sum(map(alive, family)) == 1)  # the server
    assert kernel.run("print(dp.run(dp.rank))") == ("[0, 1]\n", None)


def test_two_notebooks_at_once_and_a_restart(kernel, tmp_path_factory):
    with started(tmp_path_factory.mktemp("other")) as other:
        other.client.execute(SLEEPERS)
        while "up" not in other.client.get_iopub_msg(timeout=200)["content"].get("text", ""):
            pass
        assert kernel.run("print(dp.run(dp.rank))") == ("[0, 1]\n", None)
        family = descendants(other.pid)
        assert len(family) == 4
        other.manager.restart_kernel(now=True)
        assert eventually(lambda: not any(map(alive, family)))
