"""Puts the parts together for one model: buckets, the reducer and, at stage 3, the schedule."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpcourse.comm.world import world
from dpcourse.errors import Unsupported
from dpcourse.parallel import meta, precision
from dpcourse.parallel.backward import metadata_only
from dpcourse.parallel.ddp import Bucket
from dpcourse.parallel.layout import Layout, Slot, assign_buckets, repeated_blocks
from dpcourse.parallel.loads import Loads
from dpcourse.parallel.masters import MasterBucket
from dpcourse.parallel.optimizer import MasterOptimizer
from dpcourse.parallel.reducer import Reducer
from dpcourse.parallel.refusals import foreign_parameter, refuse_copy
from dpcourse.parallel.schedule import Schedule
from dpcourse.parallel.settings import Settings
from dpcourse.parallel.step_guard import guard_steps
from dpcourse.parallel.topology import Topology
from dpcourse.parallel.zero1 import Zero1Bucket
from dpcourse.parallel.zero2 import Zero2Bucket
from dpcourse.parallel.zero3 import ShardedParameter, Zero3Bucket

_ATTRIBUTE = "_dpcourse_engine"


class Engine:
    def __init__(
        self, model: nn.Module, settings: Settings, init: meta.Initializer | None = None
    ) -> None:
        self.model, self.settings = model, settings
        self.optimizer: Optimizer | None = None
        self.topology = Topology.build(settings.ranks_per_copy, settings.collectives)
        self.comm = self.topology.everyone.comm

        dtypes = precision.compute_dtypes(model, settings.compute_dtype)
        self._unset = {name for name, tensor in self._named_tensors() if tensor.is_meta}
        number = world().models_wrapped = world().models_wrapped + 1
        suffix = f" in model {number}" if number > 1 else ""
        capacity = settings.bucket_mb * 2**20
        layouts = assign_buckets(
            model, self._units(), capacity, dtypes, suffix, sharded_weights=settings.stage == 3
        )
        self.buckets = self._build_buckets(layouts, init)
        self.places = {s.param: (bucket, s) for bucket in self.buckets for s in bucket.slots}
        for name, buffer in model.named_buffers():
            first = self.from_first_rank(buffer, name)
            if first is not buffer and not torch.equal(first, buffer):
                buffer.data.copy_(first)

        self.loads = Loads(model, self.places)
        self.reducer = Reducer(self.buckets, self.comm)
        self.reducer.on_begin = self._check_parameters
        self.schedule = None
        if settings.stage == 3:
            buckets = cast(list[Zero3Bucket], self.buckets)
            self.schedule = Schedule(
                model, buckets, self.reducer, settings.prefetch, settings.reshard_after_forward
            )
        precision.cast_inputs(model, dtypes, self.comm.device)
        for module in model.modules():
            vars(module).update({_ATTRIBUTE: self, "__reduce_ex__": refuse_copy})
        if self._unset:
            self._first_forward = model.register_forward_pre_hook(self._check_initialised)
        vars(model)["no_sync"] = self.no_sync
        guard_steps(self)

    def _units(self) -> list[nn.Module]:
        if self.settings.units is None:
            return list(repeated_blocks(self.model)) if self.settings.stage == 3 else []
        return [m for m in self.model.modules() if isinstance(m, self.settings.units)]

    def _build_buckets(self, layouts: list[Layout], init: meta.Initializer | None) -> list[Bucket]:
        settings = self.settings
        stage_zero = MasterBucket if settings.has_masters else Bucket
        kind = (stage_zero, Zero1Bucket, Zero2Bucket, Zero3Bucket)[settings.stage]
        ready: Iterable[Layout] = layouts
        if self._unset:
            ready = meta.materialize(self.model, layouts, init, self.comm.device)
            if settings.stage < 3:  # every rank will hold all the weights anyway
                ready = list(ready)
        built = {
            layout: kind(layout, self.topology, settings.grad_dtype or layout.master_dtype)
            for layout in ready
        }
        return [built[layout] for layout in layouts]

    def place_of(self, param: Tensor) -> tuple[Bucket, Slot]:
        if param not in self.places:
            raise foreign_parameter(param)
        return self.places[cast(nn.Parameter, param)]

    def adopt(self, optimizer: Optimizer) -> None:
        """Make `optimizer` the model's own, starting from rank 0's state if it has any."""
        self.optimizer = optimizer
        for param, (_, slot) in self.places.items():
            for key, value in optimizer.state.get(param, {}).items():
                if isinstance(value, Tensor) and not value.is_meta:
                    own = value.to(self.comm.device)
                    value.copy_(self.from_first_rank(own, f"{key} of {slot.name}"))
        if self.settings.has_masters:
            MasterOptimizer(self, optimizer)

    def from_first_rank(self, tensor: Tensor, name: str) -> Tensor:
        """A copy of rank 0's version of `tensor`. A sparse one stays this rank's own."""
        if tensor.layout != torch.strided:
            return tensor
        first = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.topology.everyone.broadcast(first.view(-1), name)
        return first

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside send nothing, and add to a whole gradient on this rank."""
        before, self.reducer.syncing = self.reducer.syncing, False
        try:
            yield
        finally:
            self.reducer.syncing = before

    def before_step(self) -> None:
        with metadata_only():
            self._check_parameters()
            self.reducer.settle("optimizer.step()")
        if self.schedule is not None:
            self.schedule.release_all()

    def _check_parameters(self) -> None:
        for param in _parameters_of(self.model):
            if (place := self.places.get(param)) is None:
                change = "added or replaced"
            elif param.requires_grad and not place[0].layout.trainable:
                change = "unfrozen"
            elif param.requires_grad and param.dtype != place[0].layout.compute_dtype:
                change = "cast"
            else:
                continue
            name = next(name for name, each in self.model.named_parameters() if each is param)
            raise Unsupported(
                f"{name} was {change} after the model was wrapped, so its gradient would never be "
                "reduced: make the change first, then wrap the model"
            )

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.model.named_parameters(), *self.model.named_buffers()]

    def _check_initialised(self, *_: object) -> None:
        tensors = {name: tensor for name, tensor in self._named_tensors() if name in self._unset}
        sharded = [name for name, tensor in tensors.items() if isinstance(tensor, ShardedParameter)]
        for name in sharded:
            bucket, slot = self.place_of(tensors[name])
            tensors[name] = bucket.master(slot)
        blank = [int(meta.is_blank(tensor)) for tensor in tensors.values()]
        if sharded:  # a rank may hold none of the blank elements
            blank = self.comm.agree(blank, "the first forward")
        if any(blank):
            raise Unsupported(
                f"{list(tensors)[blank.index(1)]} was built on the meta device and has no values "
                "yet: load them with dp.load, or set them in the init= function of dp.parallelize"
            )
        self._first_forward.remove()


def _parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()` with repeats. That builds every name, which shows twice a step."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return [p for module in modules for p in module._parameters.values() if p is not None]


def find_engine(module: nn.Module) -> Engine | None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected the model, not {type(module).__name__}")
    return vars(getattr(module, "_orig_mod", module)).get(_ATTRIBUTE)  # through torch.compile


def engine_of(module: nn.Module) -> Engine:
    """The engine of a wrapped model, or of any module inside one."""
    if (engine := find_engine(module)) is None:
        raise ValueError("this model has not been through dp.parallelize or dp.DDP")
    return engine
