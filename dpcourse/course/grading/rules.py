"""Notice an answer that has the task done for it, however it imported the function.

This keeps an honest learner on the task. It is no sandbox: an answer is ordinary code.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from dpcourse.comm.communicator import Communicator
from dpcourse.course.grading.catalog import Exercise

_MOVES_DATA = re.compile("reduce|gather|scatter|broadcast|send|recv|all_?to_?all|barrier")
_BACKENDS = ("torch.distributed", "torch._C._distributed_c10d")
_WRAPPERS = (
    "torch.nn.parallel",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed._composable",
)
# These call on behalf of whoever called them.
_GO_BETWEENS = ("dpcourse.comm.queue", "dpcourse.comm.strict", "dpcourse.course.grading.jobs")
_BASICS = (
    *_GO_BETWEENS,
    "dpcourse.comm.activity",
    "dpcourse.comm.communicator",
    "dpcourse.comm.probes",
    "dpcourse.comm.world",
    "dpcourse.course.gpt",
    "dpcourse.course.grading",
    "dpcourse.measure",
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
        if _within(module, _BACKENDS) and _MOVES_DATA.search(function):
            return _UNMETERED
        if module == "dpcourse.comm.communicator" and function in ("agree", "share"):
            return _CONTROL
        ours = module.startswith("dpcourse.") and not _within(module, (*_BASICS, *exercise.allows))
        if ours or _within(module, (*_WRAPPERS, *exercise.forbids)):
            return f"calls the finished version in {module}. The task is to write your own"
        return None

    def inspect_call(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            reason = objection(frame.f_globals.get("__name__") or "", frame.f_code.co_name)
            caller = frame.f_back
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
    """Whether a call is the answer's own, and not one that the package or an import needs."""
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module not in _GO_BETWEENS and frame.f_code is not Communicator.submit.__code__:
            # A grader's call counts too: the answer may have given its name to another's function.
            if frame.f_code.co_filename == file or _within(module, ("dpcourse.course.grading",)):
                return True
            if _within(module, ("dpcourse", "importlib")):
                return False
        frame = frame.f_back
    return False


def _within(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
