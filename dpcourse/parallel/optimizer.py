"""The update: an ordinary optimizer steps this rank's master weights, which are then gathered.

It stays the same object, with the model's own parameters in its groups, so schedulers,
`zero_grad` and GradScaler need to know nothing. Only inside `step` does it see the masters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpcourse import _torch
from dpcourse.parallel.bucket import Bucket
from dpcourse.parallel.checks.elementwise import is_stock_elementwise, watching
from dpcourse.parallel.interop import edits
from dpcourse.parallel.interop.optimizer_state import Member, members_of, seeing_masters
from dpcourse.parallel.layout import Slot


def step(
    optimizer: Optimizer,
    places: Mapping[Tensor, tuple[Bucket, Slot]],
    closure: Callable[[], Any] | None,
) -> Any:
    with torch.enable_grad():
        loss = closure and closure()

    # A bucket at a time: its new weights travel while the next is updated, and 16-bit gradients
    # are never all widened at once. An unknown optimizer may count its calls, and gets just one.
    rounds: dict[Bucket | None, list[Member]] = defaultdict(list)
    in_turn = is_stock_elementwise(optimizer)
    for member in members_of(optimizer, places):
        if member.slot in member.bucket.grads.reduced:
            rounds[member.bucket if in_turn else None].append(member)
    gathers, strays = [], []
    for members in rounds.values():
        buckets = dict.fromkeys(member.bucket for member in members)
        for bucket in buckets:
            strays += edits.adopt(bucket)
        _update(optimizer, members, all_groups=not in_turn)
        for bucket in buckets:
            assert bucket.params is not None and bucket.masters is not None
            gathers.append(bucket.params.refresh(bucket.masters.shard))
    for gather in filter(None, gathers):
        gather.wait()
    edits.write_back(strays)
    return loss


def _update(optimizer: Optimizer, members: Sequence[Member], all_groups: bool) -> None:
    masters = [member.master for member in members]
    try:
        for master, (_, bucket, slot) in zip(masters, members, strict=True):
            master.grad = bucket.grads.mean(slot).to(master.dtype)
        is_sharded = members[0].bucket.sharding.is_sharded
        with seeing_masters(optimizer, members, all_groups), watching(optimizer, is_sharded):
            _torch.unhooked_step(optimizer)
    finally:
        for master in masters:
            master.grad = None
    # So that autograd refuses a graph built on the old weights, as it would in one process.
    torch.autograd.graph.increment_version([member.slot.param for member in members])
