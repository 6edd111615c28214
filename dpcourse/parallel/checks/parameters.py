"""The model must keep the parameters that it was wrapped with, and give them plain gradients."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter

import torch
from torch import nn

from dpcourse import _torch
from dpcourse.core.bucket import Bucket
from dpcourse.core.ddp import DDP
from dpcourse.errors import Unsupported

_KIND = attrgetter("shape", "dtype")


class SameParameters:
    def __init__(self, engine: DDP, model: nn.Module) -> None:
        self._model = model
        self._slots = {id(slot.param): slot for bucket in engine.buckets for slot in bucket.slots}
        self._params = [slot.param for slot in self._slots.values()]
        self._has_seen_backward = False  # since the last step
        self._remember()
        engine.hooks.pre_backward.extend([_refuse_create_graph, self._before_backward])
        engine.hooks.pre_flatten.append(_refuse_sparse_gradients)

    def before_step(self) -> None:
        """A cast removes our hooks, and then no backward is seen."""
        has_seen_backward, self._has_seen_backward = self._has_seen_backward, False
        if not has_seen_backward:
            self.check()

    def _before_backward(self) -> None:
        self.check()
        self._has_seen_backward = True

    def check(self) -> None:
        """It runs in every step, so it looks closely only if something has changed."""
        if self._glance() == self._seen:
            return
        for name, param in self._model.named_parameters():
            if (slot := self._slots.get(id(param))) is None:
                raise _changed(name, "added or replaced")
            if param.shape != slot.shape:
                raise _changed(name, "resized")
            if param.dtype != slot.bucket.compute_dtype and param.requires_grad:
                raise _changed(name, "cast")
        self._remember()

    def _remember(self) -> None:
        self._tables = _torch.tables_of_parts(self._model)
        self._seen = self._glance()

    def _glance(self) -> object:
        with _torch.as_plain_tensors():
            parts = list(chain.from_iterable(map(dict.values, self._tables)))
            self._parts = parts  # kept alive, so that no id is used again
            return [*map(id, parts)], [*map(_KIND, self._params)]


def _changed(name: str, change: str) -> Unsupported:
    return Unsupported(
        f"{name} was {change} after the model was wrapped, so its gradient would never be "
        "reduced: make the change first, then wrap the model"
    )


def _refuse_create_graph() -> None:
    if torch.is_grad_enabled() and _torch.in_backward():
        raise Unsupported(
            "backward(create_graph=True) cannot differentiate through the reduction: "
            "use torch.autograd.grad(..., create_graph=True) for the inner gradient"
        )


def _refuse_sparse_gradients(bucket: Bucket) -> None:
    for slot in bucket.slots:
        if (grad := slot.param.grad) is not None and grad.layout != torch.strided:
            raise Unsupported(f"{slot.name} has a sparse gradient: build it with sparse=False")
