import gc
import os
import signal

import pytest
import torch

from dpcourse.accelerator.device import count_gpus

SHARED_GPU = os.environ.get("DPCOURSE_SHARE_GPU") == "1"


def pytest_configure():
    # A script's background job starts with interrupts ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # After each operation, torch's idle threads spin on the cores that the ranks need.
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that the tests have imported


@pytest.fixture(autouse=True, scope="session")
def folder_for_torchruns_logs(tmp_path_factory):
    """It would leave one in the temporary folder at each start."""
    os.environ["PET_LOG_DIR"] = str(tmp_path_factory.mktemp("torchrun"))


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("simulated", marks=[pytest.mark.slow, pytest.mark.simulated]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    if request.param == "cuda" and not count_gpus():
        pytest.skip("needs a CUDA device")
    return request.param


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        return device == "simulated" and item.get_closest_marker("not_simulated")

    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def ranks(device):
    """The world size for a test written for `wanted` ranks: on CUDA, every GPU present.

    A test whose numbers need exactly that many passes `exactly=True`.
    """

    def world_size(wanted, exactly=False):
        if device != "cuda":
            return wanted
        gpus = count_gpus()
        if not exactly:
            return max(gpus, wanted) if SHARED_GPU else gpus
        if gpus < wanted and not SHARED_GPU:
            pytest.skip(f"needs {wanted} GPUs, or DPCOURSE_SHARE_GPU=1")
        return wanted

    return world_size
