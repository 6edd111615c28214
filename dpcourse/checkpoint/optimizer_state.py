"""An optimizer's settings and state, by the names of its parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpcourse._torch import tree_leaves
from dpcourse.checkpoint.model_state import ModelState, ParamState
from dpcourse.checkpoint.sources import Checkpoint
from dpcourse.checkpoint.together import CheckpointError
from dpcourse.errors import Unsupported
from dpcourse.parallel.checks.elementwise import is_per_element

# These choose the code that runs on this machine, or list the parameters. They are not restored.
_LOCAL_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
_DESCRIBED_APART = ("state", "param_groups", "dpcourse_shard")


def describe(
    optimizer: Optimizer, local: ModelState
) -> tuple[dict[str, Any], dict[str, tuple[ParamState, Tensor]]]:
    """What is the same on all ranks; and, by stream, the state with a value for each element."""
    groups, packed = local.groups_of(optimizer), optimizer.state_dict()
    described: dict[str, Any] = {
        "class": type(optimizer).__name__,
        "groups": [[entry.name for entry in group] for group in groups],
        "settings": [
            {key: value for key, value in group.items() if key not in _LOCAL_SETTINGS}
            for group in packed["param_groups"]
        ],
        "whole": {},  # by parameter: entries such as its count of steps
        "per_element": {},  # by parameter: the dtypes of entries such as its momentum
        # An optimizer of the user's own may keep more, in its state or beside it.
        "more_state": {
            key: value for key, value in packed["state"].items() if type(key) is not int
        },
        "more": {key: value for key, value in packed.items() if key not in _DESCRIBED_APART},
    }
    streams = {}
    for entry in (entry for group in groups for entry in group):
        for key, value in optimizer.state.get(entry.slot.param, {}).items():
            if is_per_element(key, value, entry.master):
                described["per_element"].setdefault(entry.name, {})[key] = value.dtype
                streams[f"state/{key}/{entry.name}"] = entry, value
                continue
            if entry.is_sharded and any(getattr(v, "ndim", 0) for v in tree_leaves(value)):
                raise Unsupported(
                    f"{described['class']}'s state {key!r} of {entry.name} is neither a number "
                    "nor shaped like the parameter, so it cannot be resharded: use stage 0"
                )
            described["whole"].setdefault(entry.name, {})[key] = value
    return described, streams


def check(saved: Checkpoint, optimizer: Optimizer, local: ModelState) -> None:
    described, groups = saved.optimizer, local.groups_of(optimizer)
    if described is None:
        problem = "holds no optimizer"
    elif described["class"] != type(optimizer).__name__:
        problem = f"holds the state of {described['class']}, not of {type(optimizer).__name__}"
    elif len(described["groups"]) != len(groups):
        problem = f"has {len(described['groups'])} parameter groups, the optimizer {len(groups)}"
    else:
        for index, (names, group) in enumerate(zip(described["groups"], groups, strict=True)):
            if differing := set(names) ^ {entry.name for entry in group}:
                problem = (
                    f"and the optimizer differ on whether {min(differing)} is in group {index}"
                )
                break
        else:
            return
    raise CheckpointError(f"{saved.path} {problem}. For its weights alone, pass optimizer=None")


def restore(saved: Checkpoint, optimizer: Optimizer, local: ModelState) -> None:
    described = saved.optimizer
    optimizer.state.clear()  # first, so that the old and the new state never coexist
    packed = optimizer.state_dict() | described["more"] | {"state": described["more_state"]}
    for group, settings in zip(packed["param_groups"], described["settings"], strict=True):
        group.update(settings)
    optimizer.load_state_dict(packed)

    # Not through load_state_dict, which would cast every tensor to its parameter's dtype.
    for group in optimizer.param_groups:
        for param in group["params"]:
            entry = local.parameters[param]
            state = dict(described["whole"].get(entry.name, {}))
            on_device = group.get("fused") or group.get("capturable")
            for key, value in state.items():
                if isinstance(value, Tensor) and (on_device or value.dim()):
                    state[key] = value.to(entry.master.device)
            for key, dtype in described["per_element"].get(entry.name, {}).items():
                whole = saved.whole(entry, entry.own, state=(key, dtype))
                follows_master = dtype == saved.dtype(entry.name)
                piece = torch.empty_like(entry.master, dtype=None if follows_master else dtype)
                state[key] = piece.copy_(entry.piece_of(whole))
            if state:
                optimizer.state[param] = state
