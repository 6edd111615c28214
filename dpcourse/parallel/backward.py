"""What we ask of autograd's engine. Most of it is private in torch, so it is kept in one place."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def metadata_only() -> AbstractContextManager[None]:
    """Skip a sharded parameter's own checks, which cost microseconds for each attribute."""
    return torch._C.DisableTorchFunctionSubclass()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class BackwardPass:
    """The backward pass that is running now. `on_end` is called unless it fails."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._task = torch._C._current_graph_task_id()
        callback = partial(on_end)  # held by autograd alone, so it dies with the pass
        torch.autograd.Variable._execution_engine.queue_callback(callback)
        self._callback = weakref.ref(callback)

    @property
    def is_current(self) -> bool:
        return self._task == torch._C._current_graph_task_id()

    @property
    def is_running(self) -> bool:
        """True also inside a second backward that this one has started."""
        return in_backward() and self._callback() is not None


def accumulating_node(param: torch.Tensor) -> Node:
    """The node that writes `param.grad`. It lives only as long as someone holds it."""
    with metadata_only():
        return get_gradient_edge(param).node


def will_accumulate(node: Node) -> bool:
    """Whether the current pass will add to the `.grad` behind this node."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch.autograd.grad, which returns gradients and stores none
        return False


def next_node_number() -> int:
    """Autograd numbers nodes as forward creates them, and runs them from the highest down."""
    return int(torch._C._autograd._get_sequence_nr())


def current_node_number() -> int:
    return int(torch._C._current_autograd_node()._sequence_nr())


def other_views(tensor: torch.Tensor) -> int:
    """How many other tensors share this one's memory."""
    return (
        int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 2
    )  # it, and this call


def active_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
