"""Notice an answer that has the task done for it, however it imported the function.

This keeps an honest learner on the task. It is no sandbox: an answer is ordinary code.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

import dpcourse
from dpcourse import _torch, accelerator, callsite, measure
from dpcourse.accelerator.simulation import nccl
from dpcourse.comm import communicator, world
from dpcourse.comm.communicator import Communicator
from dpcourse.comm.runtime import activity, probes, queue
from dpcourse.course import gpt
from dpcourse.course.grading import holdings
from dpcourse.course.grading.catalog import Code, Exercise

_GRADING = sys.modules[__package__]
_MOVES_DATA = re.compile("reduce|gather|scatter|broadcast|send|recv|all_?to_?all|barrier")
_BACKENDS = (dist, _torch.C10D)
_CONTROL_CALLS = (
    Communicator.agree,
    Communicator.start_agreement,
    Communicator.gather_numbers,
    Communicator.sum_on_device,
)
# These act on behalf of whoever called them.
_GO_BETWEENS = (_torch, queue, Communicator.submit, nccl, holdings, sys.modules[__name__])
_BASICS = (
    vars(dpcourse)["__getattr__"],
    _GRADING,
    _torch,
    accelerator,
    activity,
    callsite,
    communicator,
    gpt,
    measure,
    probes,
    queue,
    world,
)

_UNMETERED = (
    "uses torch.distributed's own communication. The meter cannot see that, and building it is "
    "what the course is for: use dp.communicator()"
)
_CONTROL = "is control traffic, which the meter leaves out. Send data with comm.exchange"


class Refused(BaseException):
    """Not an Exception, so that an answer's own `except Exception` does not hide it."""


@contextmanager
def enforcing(exercise: Exercise, file: str) -> Iterator[None]:
    """Raise Refused when the code in `file` calls what `exercise` rules out."""

    @functools.cache
    def objection(module: str, function: str) -> str | None:
        is_raw = _among(module, function, _BACKENDS) and _MOVES_DATA.search(function)
        if is_raw or _among(module, function, [nccl.Nccl.transfer]):
            return _UNMETERED
        if _among(module, function, _CONTROL_CALLS):
            return _CONTROL
        allowed = _among(module, function, (*_BASICS, *exercise.allows))
        ours = _among(module, function, [dpcourse]) and not allowed
        if ours or _is_torchs_wrapper(module) or _among(module, function, exercise.forbids):
            return f"calls the finished version in {module}. The task is to write your own"
        return None

    def inspect_call(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            reason, caller = objection(*_named(frame)), frame.f_back
        elif event in ("c_call", "c_return"):  # Python 3.12.1 reports only a method's return
            reason, caller = objection(callee.__module__ or "", callee.__name__), frame
        else:
            return
        if reason is not None and made_by(file, caller):
            refusals.append(Refused(reason))
            raise refusals[-1]

    refusals: list[Refused] = []
    previous = sys.getprofile()
    sys.setprofile(inspect_call)
    try:
        yield
    finally:
        sys.setprofile(previous)
    if refusals:  # the answer caught it
        raise refusals[0]


def made_by(file: str, frame: FrameType | None) -> bool:
    """Whether a call is the answer's own, and not one for the package, an import or a warning."""
    while frame is not None:
        if frame.f_code.co_filename == file:
            return True
        if (verdict := _calls_for_the_answer(*_named(frame))) is not None:
            return verdict
        frame = frame.f_back
    return False


@functools.cache
def _calls_for_the_answer(module: str, function: str) -> bool | None:
    """None if that depends on who called it."""
    if _among(module, function, _GO_BETWEENS):
        return None
    if _among(module, function, [_GRADING]):  # the answer may have given its name to another's code
        return True
    return False if _among(module, function, (dpcourse, importlib, warnings)) else None


def _named(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__") or "", frame.f_code.co_name


def _among(module: str, function: str, parts: Sequence[Code]) -> bool:
    return any(
        f"{module}.".startswith(f"{part.__name__}.")
        if isinstance(part, ModuleType)
        else (module, function) == (part.__module__, part.__name__)
        for part in parts
    )


def _is_torchs_wrapper(module: str) -> bool:
    """DDP, and the packages in torch.distributed, such as FSDP, which are slow to import."""
    inner = module.removeprefix(f"{dist.__name__}.").partition(".")[0]
    is_package = hasattr(sys.modules.get(f"{dist.__name__}.{inner}"), "__path__")
    return _among(module, "", [torch.nn.parallel]) or (_among(module, "", [dist]) and is_package)
