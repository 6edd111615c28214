"""Join the process group, in the same way under `dp.run` and under torchrun."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from dpcourse.comm.communicator import communicator
from dpcourse.comm.link import Link
from dpcourse.comm.world import world
from dpcourse.errors import Unsupported
from dpcourse.launch import settings
from dpcourse.launch.settings import Backend

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


def init(
    *, device: str | torch.device = "auto", timeout: float = 600, link: Link | None = None
) -> None:
    """Join the ranks that torchrun started. Started any other way, be the only rank.

    If there is a process group already, it is used as it is, with its own device and timeout.
    The arguments mean what they do in `dp.run`. A group made here is destroyed at exit.
    """
    timeout = settings.check_timeout(timeout)
    settings.check_link(link)
    if dist.is_initialized():
        _open_communicator(link)
        return

    launched = "RANK" in os.environ or "WORLD_SIZE" in os.environ
    rank, size = (_number("RANK"), _number("WORLD_SIZE")) if launched else (0, 1)
    if not 0 <= rank < size:
        raise ValueError(f"RANK is {rank}, which is not a rank of a WORLD_SIZE of {size}")
    master_is_here = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    local_size = _number("LOCAL_WORLD_SIZE", default=size if master_is_here else 1)
    backend = settings.choose_backend(device, local_size, link)
    if device == "auto" and rank == 0:
        alone = "" if launched else "; one rank, since torchrun did not start this process"
        backend._replace(description=backend.description + alone).announce()
    if local_size == size or master_is_here:
        for name, value in settings.loopback_variables().items():
            os.environ.setdefault(name, value)

    own = claim_device(backend, rank, _number("LOCAL_RANK", default=rank))
    store = None if launched else dist.HashStore()  # type: ignore[attr-defined]
    join(store, rank, size, own, timeout, link)
    atexit.unregister(_leave)
    atexit.register(_leave, os.getpid())


def claim_device(backend: Backend, rank: int, local_rank: int) -> torch.device:
    if not backend.gpus:
        return torch.device("cpu")
    if backend.shared:  # NCCL refuses two ranks on a GPU unless it believes them to be two hosts
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"
    # With this, one issue order is all that NCCL needs to run several groups at once.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    device = torch.device("cuda", local_rank % backend.gpus)
    torch.cuda.set_device(device)
    return device


def join(
    store: Store | None,
    rank: int,
    size: int,
    device: torch.device,
    timeout: float,
    link: Link | None,
) -> None:
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=device if on_gpu else None,
    )
    _open_communicator(link)


def _open_communicator(link: Link | None) -> None:
    if link is not None:
        if world().device.type == "cuda":
            raise Unsupported("link= emulates a network on the CPU only, and this group uses NCCL")
        world().link = link
    communicator()  # now, while every rank is here: opening it needs them all


def _leave(pid: int) -> None:
    crashed = hasattr(sys, "last_value")  # then peers may never come, and NCCL would wait for them
    if os.getpid() == pid and dist.is_initialized() and not crashed:
        try:
            world().queue.drain()
        finally:
            dist.destroy_process_group()


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name)
    if value is None and default is not None:
        return default
    if value is None or not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, as torchrun sets it, not {value!r}")
    return int(value)
