"""Start ranks, supervise them and report their failures."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from dpcourse.comm.communicator import communicator
from dpcourse.comm.world import world
from dpcourse.launch import shipping


class RankError(RuntimeError):
    """A rank failed. str() is the report; its first line names the rank and the cause.

    rank: the rank at fault.  summary: that first line.
    kind: "raised", "died", "frozen", "stuck", "returned", "mismatch" or "deadlock".
    error_type, error_message, traceback: of the rank's exception, as text ("" if none).
    rows: one line of text per rank: what it was in or waiting for, and the user's line.
    """

    def __init__(self, rank, error_type, message, trace):
        self.rank, self.kind, self.rows = rank, "raised", ()
        self.error_type, self.error_message, self.traceback = error_type, message, trace
        self.summary = f"rank {rank} raised {error_type}: {message}"
        super().__init__(f"{self.summary}\n{trace}")


def init(timeout=600, link=None):
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if "RANK" in os.environ:
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
        else:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    world().link = link
    communicator()


def run(fn, *args, world_size=2, device="auto", timeout=60, link=None):
    data, call = shipping.pack_call(fn, args)
    with tempfile.TemporaryDirectory() as d:
        with open(f"{d}/call", "wb") as f:
            pickle.dump((data, world_size, timeout, link, sys.path), f)
        code = f"import dpcourse.launch as l; l._main({d!r})"
        out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        sys.stdout.write(out.stdout)
        sys.stderr.write(out.stderr)
        if os.path.exists(f"{d}/error"):
            raise RankError(*pickle.load(open(f"{d}/error", "rb")))
        return [shipping.unpack_result(open(f"{d}/{r}", "rb").read(), call) for r in range(world_size)]


def _main(d):
    data, size, timeout, link, sys.path[:] = pickle.load(open(f"{d}/call", "rb"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch._dynamo

    pids = set()
    for rank in range(size):
        if pid := os.fork():
            pids.add(pid)
            continue
        try:
            torch.set_num_threads(1)
            torch.seed()
            store = dist.FileStore(f"{d}/store", size)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
            init(link=link)
            call = shipping.unpack_call(data, torch.device("cpu"))
            result = call.fn(*call.args)
            world().queue.drain()
            with open(f"{d}/{rank}", "wb") as f:
                f.write(shipping.pack_result(result, call))
            sys.stdout.flush()
            os._exit(0)
        except BaseException as e:
            sys.stdout.flush()
            try:
                with open(f"{d}/error", "xb") as f:
                    pickle.dump((rank, type(e).__name__, str(e), traceback.format_exc()), f)
            finally:
                os._exit(1)
    while pids:
        pid, status = os.wait()
        pids.discard(pid)
        if status:
            import time

            time.sleep(0.2)
            for pid in pids:
                os.kill(pid, 9)
    os._exit(0)
