"""An optimizer's groups and state: by the model's parameters outside a step, by masters inside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpcourse.errors import Unsupported
from dpcourse.parallel.bucket import Bucket
from dpcourse.parallel.checks.elementwise import is_per_element
from dpcourse.parallel.checks.refusals import foreign_parameter
from dpcourse.parallel.interop import edits
from dpcourse.parallel.layout import Slot

_SHARD_KEY = "dpcourse_shard"

Places = Mapping[Tensor, tuple[Bucket, Slot]]


class Member(NamedTuple):
    group: int
    bucket: Bucket
    slot: Slot

    @property
    def master(self) -> Tensor:
        return edits.master(self.bucket, self.slot)


def members_of(optimizer: Optimizer, places: Places) -> list[Member]:
    members = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if (place := places.get(param)) is None:
                raise foreign_parameter(param)
            members.append(Member(index, *place))
    return members


@contextmanager
def seeing_masters(
    optimizer: Optimizer, members: Sequence[Member], all_groups: bool
) -> Iterator[None]:
    """Show the optimizer these parameters' masters, with their state, and no others.

    With `all_groups` it also sees the groups that are then empty, and state of no parameter.
    """
    groups, state = optimizer.param_groups, optimizer.state
    shown = range(len(groups)) if all_groups else sorted({member.group for member in members})
    params = [groups[index]["params"] for index in shown]
    optimizer.param_groups = [groups[index] for index in shown]
    optimizer.state = defaultdict(dict, _take_other_state(state) if all_groups else {})
    for group in optimizer.param_groups:
        group["params"] = []
    for member in members:
        groups[member.group]["params"].append(member.master)
        if member.slot.param in state:
            optimizer.state[member.master] = state.pop(member.slot.param)
    try:
        yield
    finally:
        for member in members:
            if member.master in optimizer.state:
                state[member.slot.param] = optimizer.state[member.master]
        state.update(_take_other_state(optimizer.state))
        for index, group, own in zip(shown, optimizer.param_groups, params, strict=True):
            group["params"], groups[index] = own, group  # a load replaces the groups
        optimizer.param_groups, optimizer.state = groups, state


def _take_other_state(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}


def shard_state(optimizer: Optimizer, places: Places) -> None:
    """Cut its state down to this rank's, and have its state dicts say whose they are."""
    for member in members_of(optimizer, places):
        if (param := member.slot.param) in optimizer.state:
            optimizer.state[param] = _own_state(member, optimizer.state[param])
    vars(optimizer)["load_state_dict"] = lambda state_dict: _load(optimizer, places, state_dict)
    optimizer.register_state_dict_post_hook(lambda _, state: state | _shard_tag(optimizer, places))


def _shard_tag(optimizer: Optimizer, places: Places) -> dict[str, list[int]]:
    """Which elements this rank's state is for. At stage 0 that is all, and needs no saying."""
    members = [each for each in members_of(optimizer, places) if each.bucket.sharding.is_sharded]
    ranges = [bucket.sharding.own_range(slot) for _, bucket, slot in members]
    return {_SHARD_KEY: [end for own in ranges for end in (own.start, own.stop)]} if ranges else {}


def _load(optimizer: Optimizer, places: Places, state_dict: dict[str, Any]) -> None:
    """Accept this rank's own state dict, or a plain optimizer's whole one."""
    members = members_of(optimizer, places)
    if _SHARD_KEY not in state_dict:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, members, strict=False))
        own = {
            key: _own_state(owners[key], value) if key in owners else value
            for key, value in state_dict["state"].items()
        }
        state_dict = state_dict | {"state": own}
    elif state_dict[_SHARD_KEY] != _shard_tag(optimizer, places).get(_SHARD_KEY):
        raise Unsupported(
            "this optimizer state dict holds another rank's shard, or another layout's: "
            "use dp.save and dp.load, which work on any world size and stage"
        )
    with seeing_masters(optimizer, members, True):  # or it would be cast to the compute dtype
        type(optimizer).load_state_dict(optimizer, state_dict)


def _own_state(member: Member, state: dict[str, Any]) -> dict[str, Any]:
    _, bucket, slot = member
    return {
        key: torch.empty_like(member.master).copy_(bucket.sharding.piece_of(slot, value))
        if is_per_element(key, value, slot.param)
        else value
        for key, value in state.items()
    }
