"""Check the arguments that `run` and `init` share, and choose between gloo and NCCL."""

from __future__ import annotations

import numbers
import os
import socket
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

from dpcourse.comm.link import Link
from dpcourse.errors import Unsupported

_DEVICES = ("auto", "cpu", "cuda")
_LONGEST_TIMEOUT = 10_000_000  # gloo's clock overflows on much more
_announced = [""]


class Backend(NamedTuple):
    gpus: int  # how many the ranks of this machine spread over; 0 for gloo on the CPU
    description: str
    shared: bool = False

    def announce(self) -> None:
        """Say what "auto" chose, unless that is what it chose last time."""
        if _announced != [self.description]:
            _announced[0] = self.description
            # Jupyter paints stderr as a warning, which this is not.
            in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
            stream = sys.stdout if in_notebook else sys.stderr
            print(f"dpcourse: {self.description}", file=stream, flush=True)


def choose_backend(device: str | torch.device, local_ranks: int, link: Link | None) -> Backend:
    if not isinstance(device, str | torch.device) or str(device) not in _DEVICES:
        raise ValueError(
            f'device must be "auto", "cpu" or "cuda", not {device!r}. '
            "To pick GPUs, set CUDA_VISIBLE_DEVICES"
        )
    insists = str(device) == "cuda"
    if str(device) == "cpu":
        return Backend(0, "gloo on the CPU")
    if not insists and option("DPCOURSE_DEVICE", *_DEVICES) == "cpu":
        return Backend(0, "gloo on the CPU (DPCOURSE_DEVICE=cpu)")
    if insists and link is not None:
        raise Unsupported('link= emulates a network on the CPU only: leave out device="cuda"')

    gpus = count_gpus()
    if gpus and link is not None:
        return Backend(0, "gloo on the CPU (link= is emulated there)")
    if gpus >= local_ranks:
        return Backend(gpus, "NCCL, one GPU a rank")
    if gpus and option("DPCOURSE_SHARE_GPU", "0", "1") == "1":
        return Backend(gpus, "NCCL, with ranks sharing GPUs (experimental)", shared=True)
    if insists:
        raise Unsupported(
            f'device="cuda" needs a GPU for each rank, but has {gpus} for {local_ranks}: '
            + ('use fewer ranks or device="cpu"' if gpus else 'use device="cpu"')
        )
    return Backend(0, f"gloo on the CPU ({'more ranks than GPUs' if gpus else 'no GPU found'})")


def count_gpus() -> int:
    usable = dist.is_nccl_available() and torch.cuda.is_available()
    return torch.cuda.device_count() if usable else 0


def check_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0.001 <= timeout <= _LONGEST_TIMEOUT:  # the backends count milliseconds; 0 is for ever
        raise ValueError(f"timeout must be from 0.001 to {_LONGEST_TIMEOUT} seconds, not {timeout}")
    return float(timeout)


def check_link(link: Link | None) -> None:
    if link is not None and not isinstance(link, Link):
        raise TypeError(f'link must be a dp.Link, such as dp.Link("1Gb/s", "200us"), not {link!r}')


def option(name: str, default: str, *others: str) -> str:
    """An environment variable that takes one of a few values."""
    value = os.environ.get(name) or default
    if value not in (default, *others):
        raise ValueError(f"{name} must be {' or '.join((default, *others))}, not {value!r}")
    return value


def loopback_variables() -> dict[str, str]:
    """Left alone, both backends listen on the host name's address, and need it to resolve."""
    name = "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
