"""Every use of torch's private API, and every patch of it.

These are why torch's version has an upper bound.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial, wraps
from operator import attrgetter, methodcaller
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["PrefixStore", "Store", "tree_leaves", "tree_map_only"]

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Tensors

DISPATCH_ONLY: Any = torch._C._disabled_torch_function_impl  # as a `__torch_function__`


# These three are no Python functions, since they run for each tensor.
# A context that skips the `__torch_function__` of subclasses, such as a sharded parameter's checks:
as_plain_tensors: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass
version: Callable[[Tensor], int] = attrgetter("_version")  # how often it was changed in place
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # if it is a view


def without_memory(kind: type[T], *layout: Any, **options: Any) -> T:
    """An instance of a tensor subclass with a shape, strides, dtype and device, and no values."""
    return Tensor._make_wrapper_subclass(kind, *layout, **options)


def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor)) and tensor.layout == torch.strided


def other_views(tensor: Tensor) -> int:
    """How many other tensors share this one's memory."""
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return int(users) - 2  # the tensor, and the storage object of this call


def are_held_elsewhere(tensors: list[Tensor]) -> bool:
    """Whether anything but this list refers to one of them, from Python or from C++."""
    in_list = next(map(sys.getrefcount, [object()]))
    in_python, in_cpp = map(sys.getrefcount, tensors), map(methodcaller("_use_count"), tensors)
    return bool(max(in_python) > in_list or max(in_cpp) > 1)


def clear_cublas_workspaces() -> None:
    if torch.backends.cuda.is_built():
        torch._C._cuda_clearCublasWorkspaces()


# Operators


class OperatorMode(TorchDispatchMode):
    """Sees each operator that its thread, and any backward pass that the thread starts, runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        """In place of torch's own guard against compiling, which costs more than an operator."""
        never_compiled(cls.__torch_dispatch__)


def unseen_by_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def is_fake(kind: type) -> bool:
    """Whether it is the tensor with which torch works out shapes, and runs no kernel."""
    return issubclass(kind, FakeTensor)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema  # type: ignore[no-any-return]


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in schema_of(operator).arguments]


# Autograd


def backward_pass_id() -> int | None:
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_reached(nodes: Iterable[Node]) -> int:
    """How many of these nodes the current pass will run, to add to the `.grad` behind them."""
    try:
        return sum(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # torch.autograd.grad, which returns gradients and stores none; or no pass
        return 0


def accumulating_node(param: Tensor) -> Node:
    """The one that writes its `.grad`. It lives only as long as someone holds it."""
    with as_plain_tensors():
        return get_gradient_edge(param).node


def is_accumulating(param: Tensor) -> bool:
    """Whether that node is running now."""
    return getattr(torch._C._current_autograd_node(), "variable", None) is param


def saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def open_range(name: str) -> Callable[[], None]:
    """Start a range in this thread's profile. Any thread may call the result to end it."""
    ended: torch.futures.Future[None] = torch.futures.Future()
    with torch.profiler.record_function(name) as opened:
        opened._call_end_callbacks_on_future(ended)
    return lambda: ended.set_result(None)


def in_custom_forward() -> bool:
    """Whether this is the forward of an autograd Function, and not the user's own `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def thread_state() -> Callable[[], AbstractContextManager[None]]:
    """What autograd carries over to a thread of its own, as a context to enter there."""
    modes, hooks = _get_current_dispatch_mode_stack(), saved_tensor_hooks()
    autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    @contextmanager
    def restored() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.autocast("cpu", *autocast))
            if hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            for mode in modes:
                stack.enter_context(mode)
            yield

    return restored


# Modules


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def compile_only_what_it_calls(function: Callable[..., Any]) -> None:
    """Where compiled code starts at `function`, start inside it. This is no break in a graph."""
    _set_compile_strategy(function, "DEFAULT")


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, which imports the compiler at the first call and not at once."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def never_compiled(function: F) -> F:
    """For a hook that torch calls from C++. Unlike `torch.compiler.disable`, it costs nothing."""
    _set_compile_strategy(function, "SKIP")
    return function


def _set_compile_strategy(function: Callable[..., Any], for_its_callees: str) -> None:
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, for_its_callees)
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))


def tables_of_parts(model: nn.Module) -> list[dict[str, Any]]:
    """Where each module keeps its parameters and its children."""
    return [table for each in model.modules() for table in (each._parameters, each._modules)]


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """By attribute. Each is keyed by the ids of hooks, which are never used twice."""
    return {name: vars(module)[name] for name in _HOOK_TABLES if name in vars(module)}


_HOOK_TABLES = [k for k, v in vars(nn.Module()).items() if "_hooks" in k and isinstance(v, dict)]


def has_parameter_slots(module: nn.Module) -> bool:
    return bool(module._parameters)


def has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, _NormBase) and module.track_running_stats


def reset_parameters(module: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(module, name, None)):
            reset()
            return


# Optimizers


def unhooked_step(optimizer: Optimizer) -> None:
    """The class's own `step`, without the hooks that torch wraps around it."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def replace_step(optimizer: Optimizer, step: Callable[[Any], Any]) -> None:
    """Make `optimizer.step(closure)` call `step`. Its hooks and schedulers work as before."""

    def noticed_by_schedulers(_optimizer: Optimizer, closure: Any = None) -> Any:
        vars(optimizer)["_opt_called"] = True
        return step(closure)

    hooked = Optimizer.profile_hook_step(noticed_by_schedulers)
    vars(hooked)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = MethodType(hooked, optimizer)


# Process groups

C10D = torch._C._distributed_c10d  # the module that a process group's methods say they are from


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """The same ranks in one dimension. Every rank of the mesh that it was cut from must ask."""
    return mesh if mesh.ndim == 1 else mesh._flatten()


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def host_of(store: Store) -> str | None:
    """Where its server runs, if it has one."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def gloo_group(store: Store, rank: int, size: int, timeout: timedelta, address: str | None) -> Any:
    """It listens at `address` or, with none, where torch would have it."""
    gloo: Any = ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._timeout, options._devices = timeout, [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def own_store(prefix: str) -> Store:
    """A part of the default process group's store."""
    return PrefixStore(prefix, dist.distributed_c10d._get_default_store())


# Patches. docs/architecture.md lists them, with when each is made.


def route_backward(run: Callable[[partial[Any]], Any]) -> None:
    """For good, hand every backward pass to `run`, as a function that performs it."""
    module: Any = torch.autograd
    engine = module._engine_run_backward
    module._engine_run_backward = lambda *args, **kwargs: run(partial(engine, *args, **kwargs))


def after_add_param_group(callback: Callable[[Optimizer, dict[str, Any]], None]) -> None:
    """For good, and for every optimizer: torch has no hook for when one is built."""
    add = Optimizer.add_param_group

    @wraps(add)
    def add_and_tell(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add(optimizer, param_group)
        callback(optimizer, param_group)

    Optimizer.add_param_group = add_and_tell  # type: ignore[method-assign, assignment]


def allow_in_foreach(kind: type[Tensor]) -> None:
    """As for DTensor, so that stock clipping makes one call for a whole list of them."""
    if kind not in _foreach_supported_types:
        _foreach_supported_types.append(kind)


def set_default_timeouts(timeout: timedelta) -> None:
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, default, timeout)


def wrap_storage_resize(wrapper: Callable[..., Any]) -> Callable[[], None]:
    """`storage.resize_` is no operator, so no mode sees it. Returns what undoes this."""
    return _wrap("resize_", wrapper, torch.UntypedStorage)


def wrap_tensor_method(name: str, wrapper: Callable[..., Any]) -> None:
    """For the simulated GPU: on the CPU, `.cpu()` and the like run no operator."""
    _wrap(name, wrapper, Tensor)


def wrap_distributed(name: str, wrapper: Callable[..., Any]) -> None:
    """For the simulated GPU: a method of every process group, or else a function."""
    is_method = hasattr(dist.ProcessGroup, name)
    _wrap(name, wrapper, *([dist.ProcessGroup] if is_method else [dist.distributed_c10d, dist]))


def _wrap(name: str, wrapper: Callable[..., Any], *owners: object) -> Callable[[], None]:
    """`wrapper` is called with the original, and then the call's arguments."""
    original = getattr(owners[0], name)

    def put(function: object) -> None:
        for owner in owners:
            setattr(owner, name, function)

    put(wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
    return partial(put, original)
