"""The fork server: it pays for importing torch once, so that each run costs only forks.

The caller itself is never forked, because it may hold threads, autograd's engine or CUDA.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading

from dpcourse.launch import keeper
from dpcourse.launch.allocator import with_tuned_allocator
from dpcourse.launch.channel import socket_pair
from dpcourse.launch.run_spec import RunSpec, python_command

MAX_RANKS = 64  # three descriptors a rank must fit in one message, and Linux allows 253
_REQUEST = 1024  # bytes in a request: a folder's name, padded

# What each rank would otherwise import for itself: the first optimizer pulls in `_dynamo`.
PRELOADED = ("dpcourse._api", "torch._dynamo", "torch.utils.serialization", "numpy.random")

# Read as a process or torch starts, so a change in one of them needs a new server.
_READ_AT_START = ("LD_", "MALLOC_", "GLIBC_", "OMP_", "MKL_", "KMP_", "ATEN_", "TORCH", "PYTORCH_")
_SET_BY_TORCH = ("TORCHINDUCTOR_CACHE_DIR",)


class Server:
    """The caller's handle on a fork server, which ends when this end of its socket closes."""

    def __init__(self, spec: RunSpec) -> None:
        self.settings = _start_settings(spec)
        self._socket, theirs = socket_pair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Imports leave little garbage, so collecting during them would only take time.
        serving = f"s.serve({theirs.fileno()}, preload={spec.fork})"
        statement = f"import gc; gc.disable(); import {__name__} as s; {serving}"
        with theirs:
            self._process = subprocess.Popen(
                python_command(sys.executable, spec.path, statement),
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # an interrupt is for the caller, who then ends the run
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def request(self, spec: RunSpec, descriptors: list[int]) -> None:
        socket.send_fds(
            self._socket, [os.fsencode(spec.folder).ljust(_REQUEST, b"\0")], descriptors
        )

    def log(self) -> str:
        size = 0 if self._log.closed else os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 4000, max(0, size - 4000)) if size else b""
        return tail.decode(errors="replace")

    def close(self, *, serve_requests: bool) -> None:
        """Runs in progress go on: their keepers do not need the server."""
        self._socket.close()
        if not serve_requests:
            self._process.kill()
        self._process.wait()
        self._log.close()


_current: list[Server] = []
_lock = threading.Lock()


def start_ranks(spec: RunSpec, descriptors: list[int]) -> Server:
    """Have a keeper start `job`. See `keeper.keep` for the descriptors."""
    with _lock:
        if _current and not (_current[0].alive() and _current[0].settings == _start_settings(spec)):
            _current.pop().close(serve_requests=True)
        if not _current:
            _current.append(Server(spec))
        _current[0].request(spec, descriptors)
        return _current[0]


def _environment() -> dict[str, str]:
    # Should an import ask whether there is a GPU, this keeps CUDA out of the answer.
    return with_tuned_allocator(os.environ) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def _start_settings(spec: RunSpec) -> tuple[bool, dict[str, str]]:
    return spec.fork, {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_READ_AT_START) and name not in _SET_BY_TORCH
    }


@atexit.register
def _shut_down() -> None:
    while _current:
        _current.pop().close(serve_requests=False)


def _forget() -> None:
    """A fork of the caller starts a server of its own if it wants one."""
    global _lock
    _lock = threading.Lock()
    _current.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def serve(descriptor: int, *, preload: bool) -> None:
    """The server's whole life. It runs no tensor operation and starts no thread."""
    if preload:
        for module in PRELOADED:
            importlib.import_module(module)
    gc.freeze()  # or each rank's first collection would touch, and so copy, all of these pages
    gc.enable()
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    requests = socket.socket(fileno=descriptor)
    while True:
        folder, descriptors, _, _ = socket.recv_fds(requests, _REQUEST, 1 + 3 * MAX_RANKS)
        if not folder:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            with keeper.then_exit():
                keeper.keep(os.fsdecode(folder.rstrip(b"\0")), descriptors)
        for received in descriptors:
            os.close(received)
