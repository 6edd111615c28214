"""Whether an optimizer can be sharded: it must treat each element of a weight on its own.

An unknown one is tried on small tensors first. A rule may act only past a threshold, or only every
so many steps, so its real steps are watched too.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from dpcourse import _torch
from dpcourse.errors import Unsupported

SCALAR_STATE = {"step", "mu_product", "eta", "mu"}  # shaped like a 0-dim parameter, by chance
_STOCK = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)
_TRIAL_SHAPES = ((160, 130), (5, 4, 3, 3))  # some rules start at a size, or at a rank
_COMBINING = frozenset(
    """sum nansum mean prod max min amax amin aminmax argmax argmin all any count_nonzero equal
    allclose norm linalg_vector_norm powsum linalg__powsum dist var std var_mean std_mean logsumexp
    median nanmedian kthvalue mode topk sort cumsum cumprod _softmax histc
    dot vdot mv addmv mm addmm bmm""".split()  # noqa: SIM905
)
_WAY_OUT = "Use stage 0, or an optimizer such as AdamW or SGD"


def is_stock_elementwise(optimizer: Optimizer) -> bool:
    return type(optimizer) in _STOCK


def is_per_element(key: str, value: object, like: Tensor) -> bool:
    """Whether an entry of optimizer state has one value for each element of its parameter."""
    return isinstance(value, Tensor) and value.shape == like.shape and key not in SCALAR_STATE


def watching(optimizer: Optimizer, sees_shards: bool) -> AbstractContextManager[object]:
    """Refuse, as it happens, any operator that combines elements of the optimizer's tensors."""
    return (
        _Watch(optimizer) if sees_shards and not is_stock_elementwise(optimizer) else nullcontext()
    )


class _Watch(_torch.OperatorMode):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._name = type(optimizer).__name__
        self._pieces: WeakSet[torch.UntypedStorage] = WeakSet()  # and all that is made from them
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            state = optimizer.state.get(param, {}).items()
            own = [value for key, value in state if is_per_element(key, value, param)]
            self._pieces.update(_storages([param, param.grad, own]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removeprefix("_foreach_")
        uses_pieces = any(storage in self._pieces for storage in _storages((args, kwargs)))
        if uses_pieces and name in _COMBINING and torch.Tag.pointwise not in func.tags:
            raise Unsupported(
                f"{self._name} needs whole tensors: its step combines their elements with "
                f"`{name}`, as a norm or an adapted step size does, and stages 1 to 3 give each "
                f"rank only a shard. {_WAY_OUT}. To clip, call dp.clip_grad_norm_ before the step"
            )
        result = func(*args, **(kwargs or {}))
        if uses_pieces and not name.startswith(("new_", "_fused_")):
            self._pieces.update(_storages(args[0] if result is None else result))
        return result


def _storages(tree: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    if is_stock_elementwise(optimizer):
        return
    name = type(optimizer).__name__
    _require_no_weights_of_its_own(optimizer)
    groups = [group for group in optimizer.param_groups if group["params"]]
    for group, shape in ((group, shape) for group in groups for shape in _TRIAL_SHAPES):
        start = torch.arange(math.prod(shape), dtype=torch.float64, device=device).sin()
        try:
            (whole,) = _trial(optimizer, group, [start.view(shape).clone()])
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(
                f"{name} cannot be shown to work on shards: its step failed in a trial on a small "
                f"matrix, with {type(error).__name__}: {error}. {_WAY_OUT}"
            ) from error
        if torch.equal(whole.view(-1), start):
            raise Unsupported(
                f"{name} cannot be shown to work on shards: in a trial, three steps left a small "
                f"matrix as it was. {_WAY_OUT}"
            )
        problem = None
        try:
            pieces = _trial(optimizer, group, [each.clone() for each in start.tensor_split([7, 7])])
            if torch.allclose(whole.view(-1), torch.cat(pieces)):
                continue
        except Exception as error:
            problem = error
        raise Unsupported(
            f"{name} needs whole tensors: in a trial it did not update a matrix in pieces as it "
            f"does whole, and stages 1 to 3 give it pieces. {_WAY_OUT}"
        ) from problem


def _require_no_weights_of_its_own(optimizer: Optimizer) -> None:
    """Only what is in its groups' `params` and in its `state` is swapped for shards."""
    name, params = (
        type(optimizer).__name__,
        [p for g in optimizer.param_groups for p in g["params"]],
    )
    if isinstance(optimizer, optim.LBFGS):
        raise Unsupported(f"{name} needs whole tensors, and all of them at once. {_WAY_OUT}")
    shapes = {param.shape for param in params if param.numel() > 1}
    settings = [item for group in optimizer.param_groups for item in group.items()]
    for key, value in (*vars(optimizer).items(), *settings):
        if key in ("params", "param_groups", "state"):
            continue
        if isinstance(value, Optimizer):
            raise Unsupported(
                f"{name} steps another optimizer, `{key}`, which would not see the shards. "
                f"{_WAY_OUT}"
            )
        tensors = (leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor))
        if any(type(tensor) is Tensor and tensor.shape in shapes for tensor in tensors):
            raise Unsupported(
                f"{name} keeps a second copy of the weights in `{key}`, which cannot be sharded "
                "there: keep it in `self.state[parameter]`, or use stage 0"
            )


def _trial(optimizer: Optimizer, group: dict[str, Any], params: list[Tensor]) -> list[Tensor]:
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: copy.copy(value) for name, value in vars(optimizer).items()})
    twin.param_groups = [group | {"params": params, "lr": 0.1}]
    others = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    twin.state = defaultdict(dict, copy.deepcopy(others))
    model = group["params"][0]
    for param in params:
        vars(param).update(vars(model))
        for key, value in optimizer.state.get(model, {}).items():  # its constructor may make some
            is_like = is_per_element(key, value, model)
            twin.state[param][key] = param.square() if is_like else copy.deepcopy(value)
    for step in range(1, 4):
        for param in params:
            param.grad = (param * 5 * step).cos()
        with watching(twin, sees_shards=True):
            _torch.unhooked_step(twin)
    return params
