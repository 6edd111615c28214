"""Which parameters travel together, and in which dtypes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from dpcourse.core.bucket import Bucket, Named, make_buckets
from dpcourse.core.zero3 import Unit, split_into_units
from dpcourse.parallel import precision
from dpcourse.parallel.gradient_buffers import ReusingBucket
from dpcourse.parallel.meta import BucketInPlace
from dpcourse.parallel.settings import Settings

_LEAST_MB, _MOST_MB = 5, 25

Dtypes = Mapping[nn.Parameter, torch.dtype]


def plan_buckets(
    model: nn.Module, optimizers: Sequence[Optimizer], dtypes: Dtypes, settings: Settings
) -> list[Bucket]:
    """Below stage 3.

    Nothing hides the last bucket's reduction, and stage 2 holds two whole ones. So by default a
    bucket is a small share of the model, though not so small that latency tells.
    """
    share = sum(param.nbytes for param in model.parameters()) / 32 / 2**20
    default = min(max(share, _LEAST_MB), _MOST_MB)
    size = default if settings.bucket_mb is None else settings.bucket_mb
    places = {
        param: (number, index)
        for number, optimizer in enumerate(optimizers if settings.stage else ())
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    return _cut(list(model.named_parameters()), size, dtypes, settings, places)


def plan_units(model: nn.Module, dtypes: Dtypes, settings: Settings) -> list[Unit]:
    """At stage 3. The cuts ignore the optimizer, so that a frozen copy has the same."""
    classes = settings.units
    chosen = (
        set(repeated_blocks(model))
        if classes is None
        else {module for module in model.modules() if isinstance(module, tuple(classes))}
    )
    size = _MOST_MB if settings.bucket_mb is None else settings.bucket_mb
    names, units = {module: name for name, module in model.named_modules()}, []
    for module, named in split_into_units(model, chosen).items():
        units.append(unit := Unit(module, _cut(named, size, dtypes, settings, {})))
        if module is not model:
            unit.buckets[0].label = f"unit {names[module]}"
    return units


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The likely units of a model that names none: entries of its outermost stacks of blocks."""
    children = list(module.children())
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = [type(child) for child in children] if is_stack else []
    for child in children:
        if kinds.count(type(child)) > 1 and any(True for _ in child.children()):
            yield child
        else:
            yield from repeated_blocks(child)


def _cut(
    named: Named,
    bucket_mb: float,
    dtypes: Dtypes,
    settings: Settings,
    places: Mapping[nn.Parameter, tuple[int, int]],
) -> list[Bucket]:
    """A bucket has one dtype and one optimizer, and is frozen or not. Inside it, each of the
    optimizer's groups lies together, and so makes one segment."""
    kinds, position = defaultdict(list), dict[str, int]()
    for name, param in named:
        optimizer = places.get(param, (-1, 0))[0]
        kinds[dtypes.get(param), param.dtype, param.requires_grad, optimizer].append((name, param))
        position[name] = len(position)
    buckets: list[Bucket] = []
    kind = ReusingBucket if settings.stage < 2 else BucketInPlace
    for (compute_dtype, *_), members in kinds.items():
        for cut in make_buckets(members, bucket_mb):
            slots = sorted(cut.slots, key=lambda slot: places.get(slot.param, (-1, 0)))
            bucket = kind([(slot.name, slot.param) for slot in slots], compute_dtype)
            buckets.append(bucket)
            bucket.label = cut.label
            precision.set_dtypes(bucket, settings)
    return sorted(buckets, key=lambda bucket: min(position[slot.name] for slot in bucket.slots))
