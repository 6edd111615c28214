"""Which parameters travel together, and where each one lies in its bucket's flat buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

_ALIGNMENT = 16  # bytes: GPU kernels slow down on weights that start elsewhere
_SMALL = 5 * 2**20  # bytes: a collective of its own for less costs more than it hides

Kind = tuple[torch.dtype, torch.dtype, torch.dtype, bool]  # what a bucket's parameters share


class Slot:
    """One parameter's place in a flat buffer, and the state of its gradient.

    Backward makes a gradient `unreduced`, the bucket's reduction turns it `reduced`, and clearing
    `.grad` forgets both. While accumulating, a slot can have one of each.
    """

    def __init__(self, name: str, param: nn.Parameter, offset: int) -> None:
        self.name, self.param, self.offset = name, param, offset
        self.shape, self.numel = param.shape, param.numel()
        # A transposed or channels-last parameter keeps its order in memory.
        self.strides = torch.empty_like(param, device="meta").stride()
        self.unreduced = False  # the bucket holds a gradient that only this rank has seen
        self.reduced = False  # the bucket holds a mean over all ranks
        self.generation = 0  # how often the gradient has been cleared

    def forget_gradient(self) -> None:
        self.unreduced = self.reduced = False
        self.generation += 1

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.offset)

    def lies_at(self, tensor: Tensor, flat: Tensor) -> bool:
        """Whether `tensor` starts where `view(flat)` does. Any empty tensor may as well."""
        return not self.numel or tensor.data_ptr() == flat.data_ptr() + self.offset * flat.itemsize

    def flatten(self, whole: Tensor) -> Tensor:
        """The elements of a tensor shaped like the parameter, in the flat buffer's order."""
        slowest_first = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        return whole.permute(slowest_first).reshape(-1)


@dataclass(eq=False)
class Layout:
    """Parameters of one unit and one kind, end to end."""

    unit: nn.Module
    label: str  # no two buckets have the same, so that headers can tell them apart
    dtype: torch.dtype  # as the user made them
    compute_dtype: torch.dtype
    master_dtype: torch.dtype
    trainable: bool
    slots: list[Slot] = field(default_factory=list)
    numel: int = 0

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def add(self, name: str, param: nn.Parameter) -> None:
        offset = round_up(self.numel, _ALIGNMENT // self.compute_dtype.itemsize)
        self.slots.append(Slot(name, param, offset))
        self.numel = offset + param.numel()


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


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


def assign_buckets(
    model: nn.Module,
    units: Sequence[nn.Module],
    capacity: float,
    compute_dtypes: Mapping[nn.Parameter, torch.dtype],
    label_suffix: str = "",
    *,
    sharded_weights: bool,
) -> list[Layout]:
    """Cut the parameters, in the model's order, into buckets of at most `capacity` bytes.

    A bucket never spans units. A parameter larger than `capacity` gets one to itself.

    Backward ends at the model's first parameters, and nothing is left to hide their reduction.
    So a bucket also ends where this tail does, unless its unit is gathered and reduced as one.
    """
    unnamed = {module: name for name, module in model.named_modules() if name}
    owners = _owners(model, set(units))
    layouts: list[Layout] = []
    filling: dict[tuple[nn.Module, Kind], Layout] = {}
    tail = math.inf if sharded_weights else max(capacity / 5, _SMALL)
    passed = 0
    for name, param in model.named_parameters():
        unit, kind = owners[param], _kind(param, compute_dtypes.get(param))
        leaves_tail = passed <= tail < passed + param.nbytes
        passed += param.nbytes
        layout = filling.get((unit, kind))
        # A bucket that resumes after other units waits for them, so it may only be a small one.
        room = capacity if layouts and layouts[-1].unit is unit else min(capacity, _SMALL)
        if layout is None or leaves_tail or layout.nbytes + param.nbytes > room:
            label = f"unit {unnamed.pop(unit)}" if unit in unnamed else f"bucket {name}"
            layout = filling[unit, kind] = Layout(unit, label + label_suffix, *kind)
            layouts.append(layout)
        layout.add(name, param)
    return layouts


def _kind(param: nn.Parameter, compute_dtype: torch.dtype | None) -> Kind:
    master_dtype = param.dtype
    if compute_dtype is not None and param.requires_grad:
        master_dtype = torch.promote_types(param.dtype, torch.float32)
    return param.dtype, compute_dtype or param.dtype, master_dtype, param.requires_grad


def _owners(model: nn.Module, units: set[nn.Module]) -> dict[nn.Parameter, nn.Module]:
    """Each parameter's innermost unit; for a tied one, the innermost around all its uses."""
    enclosing: dict[nn.Parameter, list[nn.Module]] = {}

    def visit(module: nn.Module, path: list[nn.Module]) -> None:
        path = [*path, module] if module in units else path
        for param in module.parameters(recurse=False):
            enclosing[param] = [unit for unit in enclosing.get(param, path) if unit in path]
        for child in module.children():
            visit(child, path)

    visit(model, [model])
    return {param: path[-1] for param, path in enclosing.items()}
