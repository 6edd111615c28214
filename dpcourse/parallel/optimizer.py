"""Make an ordinary optimizer update this rank's master weights.

It stays the same object, with the model's own parameters in its groups, so schedulers,
`zero_grad` and GradScaler need to know nothing. Only inside `step` does it see the masters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpcourse.errors import Unsupported
from dpcourse.parallel.elementwise import is_stock_elementwise, unhooked_step
from dpcourse.parallel.layout import Slot
from dpcourse.parallel.masters import MasterBucket

if TYPE_CHECKING:
    from dpcourse.parallel.engine import Engine

_SCALAR_STATE = {"step", "mu_product", "eta", "mu"}  # shaped like a 0-dim parameter, by chance
_SHARD_KEY = "dpcourse_shard"

Member = tuple[int, MasterBucket, Slot]  # a parameter's group, and its place


def is_per_element(key: str, value: object, like: Tensor) -> bool:
    """Whether an entry of optimizer state has one value for each element of its parameter."""
    return isinstance(value, Tensor) and value.shape == like.shape and key not in _SCALAR_STATE


class MasterOptimizer:
    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        self._engine, self._optimizer = engine, optimizer
        for _, bucket, slot in self._members():
            if slot.param in optimizer.state:
                optimizer.state[slot.param] = _own_state(bucket, slot, optimizer.state[slot.param])

        step = Optimizer.profile_hook_step(lambda _self, closure=None: self._step(closure))
        vars(step)["_wrapped_by_lr_sched"] = True  # `_step` tells schedulers that it ran
        vars(optimizer).update(step=MethodType(step, optimizer), load_state_dict=self._load)
        optimizer.register_state_dict_post_hook(lambda _, state: state | self._shard_tag())

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        vars(self._optimizer)["_opt_called"] = True

        # A bucket at a time: its new weights travel while the next is updated, and 16-bit
        # gradients are never all widened at once. An unknown optimizer may count its calls.
        rounds: dict[MasterBucket | None, list[Member]] = defaultdict(list)
        in_turn = is_stock_elementwise(self._optimizer)
        for group, bucket, slot in self._members():
            if slot.reduced:
                rounds[bucket if in_turn else None].append((group, bucket, slot))
        published = []
        for members in rounds.values():
            buckets = dict.fromkeys(bucket for _, bucket, _ in members)
            for bucket in buckets:
                bucket.adopt_edits()
            self._update(members)
            published += [bucket.publish() for bucket in buckets]
        for handle in filter(None, published):
            handle.wait()
        return loss

    def _update(self, members: Sequence[Member]) -> None:
        masters = [bucket.master(slot) for _, bucket, slot in members]
        try:
            for master, (_, bucket, slot) in zip(masters, members, strict=True):
                master.grad = bucket.gradient(slot).to(master.dtype)
            with self._seeing_masters(members):
                unhooked_step(self._optimizer)
        finally:
            for master in masters:
                master.grad = None
        # So that autograd refuses a graph built on the old weights, as it would in one process.
        torch.autograd.graph.increment_version([slot.param for _, _, slot in members])

    def _members(self) -> list[Member]:
        members = []
        for index, group in enumerate(self._optimizer.param_groups):
            for param in group["params"]:
                bucket, slot = self._engine.place_of(param)
                assert isinstance(bucket, MasterBucket)
                members.append((index, bucket, slot))
        return members

    @contextmanager
    def _seeing_masters(self, members: Sequence[Member]) -> Iterator[None]:
        """Show the optimizer these parameters' masters, with their state, and nothing else."""
        optimizer = self._optimizer
        params, state = [group["params"] for group in optimizer.param_groups], optimizer.state
        optimizer.state = defaultdict(dict)
        for group in optimizer.param_groups:
            group["params"] = []
        for index, bucket, slot in members:
            optimizer.param_groups[index]["params"].append(bucket.master(slot))
            if slot.param in state:
                optimizer.state[bucket.master(slot)] = state.pop(slot.param)
        try:
            yield
        finally:
            for _, bucket, slot in members:
                if bucket.master(slot) in optimizer.state:
                    state[slot.param] = optimizer.state[bucket.master(slot)]
            optimizer.state = state
            for group, own in zip(optimizer.param_groups, params, strict=True):
                group["params"] = own

    def _shard_tag(self) -> dict[str, list[int]]:
        """Which elements this rank's state is for. At stage 0 that is all, and needs no saying."""
        if self._engine.settings.stage == 0:
            return {}
        ranges = [bucket.own_range(slot) for _, bucket, slot in self._members()]
        return {_SHARD_KEY: [end for own in ranges for end in (own.start, own.stop)]}

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Accept this rank's own state dict, or a plain optimizer's whole one."""
        members = self._members()
        if _SHARD_KEY not in state_dict:
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            whole = state_dict["state"]
            state_dict = state_dict | {
                "state": {
                    key: _own_state(bucket, slot, whole[key])
                    for key, (_, bucket, slot) in zip(keys, members, strict=False)
                    if key in whole
                }
            }
        elif state_dict[_SHARD_KEY] != self._shard_tag().get(_SHARD_KEY):
            raise Unsupported(
                "this optimizer state dict holds another rank's shard, or another layout's: "
                "use dp.save and dp.load, which work on any world size and stage"
            )
        with self._seeing_masters(members):  # or it would be cast to the compute dtype
            type(self._optimizer).load_state_dict(self._optimizer, state_dict)


def _own_state(bucket: MasterBucket, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
    master = bucket.master(slot)
    return {
        key: torch.empty_like(master).copy_(bucket.piece_of(slot, value))
        if is_per_element(key, value, slot.param)
        else value
        for key, value in state.items()
    }
