"""When stage 3 gathers, releases and reduces.

Forward leaves a trace: one step for each stretch in which the same units were running. Backward
rewinds that trace, so its collectives depend only on which units were called, and not on which
parameters a rank happened to use.

Autograd tells us how far it has got each time it unpacks a saved tensor. A weight is saved as a
note of where it lay, not as a tensor, and so releasing its bucket really frees the memory.

With four blocks and one unit of prefetch (the parameters outside any unit are there throughout):

    running      needed   on its way   released   reduced
    forward 0    0        1
    forward 1    1        2            0
    forward 2    2        3            1
    forward 3    3                                           (2 stays)
    backward 3   3                                           (3 has stayed too)
    backward 2   2        1            3          3
    backward 1   1        0            2          2
    backward 0   0                     1          1
    the end                            0          0
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dpcourse.parallel import backward
from dpcourse.parallel.reducer import Reducer
from dpcourse.parallel.saved import SavedTensors
from dpcourse.parallel.wrapping import around_forward
from dpcourse.parallel.zero3 import Zero3Bucket


@dataclass(eq=False)
class Call:
    """One run of a unit's forward. It grows if the unit reads weights that are not its own."""

    buckets: list[Zero3Bucket]
    recorded: bool  # backward will come back here


class Step(NamedTuple):
    first_node: int
    running: tuple[Call, ...]
    began: Call | None = None
    ended: Call | None = None


@dataclass(eq=False)
class Trace:
    """One call into the model."""

    expected: list[nn.Module]  # the units that the last such call ran, in order
    units: list[nn.Module] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


@dataclass
class Rewind:
    """One backward pass, and how far back in each trace it is."""

    backward_pass: backward.BackwardPass
    trains: bool
    trace: Trace | None = None
    positions: dict[Trace, int] = field(default_factory=dict)
    needed: list[Zero3Bucket] = field(default_factory=list)
    ahead: list[Zero3Bucket] = field(default_factory=list)
    spent: Tensor | None = None  # the buffer of the gradient that was last queued for reduction


class Schedule:
    def __init__(
        self,
        model: nn.Module,
        buckets: Sequence[Zero3Bucket],
        reducer: Reducer,
        prefetch: int,
        reshard_after_forward: bool,
    ) -> None:
        self._model, self._reducer = model, reducer
        self._prefetch, self._reshard = prefetch, reshard_after_forward
        self._owned: dict[nn.Module, list[Zero3Bucket]] = defaultdict(list)
        for bucket in buckets:
            self._owned[bucket.layout.unit].append(bucket)
            bucket.demand = self._demand
        self._saved = SavedTensors(buckets, self._demand)
        self._orders = {model: [unit for unit in self._owned if unit is not model]}
        self._running: list[Call] = []
        self._trace = Trace([])
        self._ahead: list[Zero3Bucket] = []
        self._rewind: Rewind | None = None
        self._wanted: dict[Zero3Bucket, None] = {}  # an ordered set
        self._kept: dict[Zero3Bucket, None] = {}  # gathered, and waiting for backward
        self._calls_left: Counter[Zero3Bucket] = Counter()  # recorded, and not yet rewound
        self._to_reduce: list[Zero3Bucket] = []
        reducer.eager, reducer.on_end = False, self._end_backward
        for module in model.modules():
            if module in self._owned:
                around_forward(module, partial(self._call, module))
            elif module is model or module._parameters:  # the user may call it from outside
                around_forward(module, partial(self._call, module), unless=self._is_running)

    def saving_weights(self) -> AbstractContextManager[None]:
        """For code outside the model that differentiates through gathered weights."""
        return self._saved.hooks(lambda: None) if torch.is_grad_enabled() else nullcontext()

    def release_all(self) -> None:
        self._wanted |= self._kept
        self._kept.clear()
        self._calls_left.clear()
        self._rewind = None
        self._hold()

    def _hold(self) -> None:
        """Gather what is needed now or soon, and release all else."""
        needed, ahead = self._want()
        for bucket in ahead:
            bucket.start_gather()
        for bucket in needed:
            bucket.gather()

    def _want(self) -> tuple[list[Zero3Bucket], list[Zero3Bucket]]:
        """Release what is not wanted, start on what is needed now, and say what is ahead."""
        needed, ahead = _buckets_of(self._running), self._ahead
        if self._rewind is not None:
            needed, ahead = needed + self._rewind.needed, ahead + self._rewind.ahead
        wanted = dict.fromkeys(needed + ahead)
        for bucket in self._wanted:
            if bucket not in wanted and bucket not in self._kept:
                bucket.release()
        self._wanted = wanted
        for bucket in needed:  # first in the queue, since compute is waiting for these
            bucket.start_gather()
        return needed, ahead

    def _demand(self, bucket: Zero3Bucket) -> bool:
        """Gather a bucket that the schedule did not foresee, if a pass is running."""
        if self._running:
            call = self._running[-1]
            call.buckets.append(bucket)
            self._calls_left[bucket] += call.recorded
        elif backward.in_backward():
            self._join_backward().needed.append(bucket)
        else:
            return False
        self._hold()
        return True

    # Forward

    def _is_running(self) -> bool:
        return bool(self._running)

    @contextmanager
    def _call(self, module: nn.Module, inputs: Any) -> Iterator[None]:
        outermost = not self._running
        # Inside backward, this is activation checkpointing running a unit again.
        live = torch.is_grad_enabled() and not backward.in_backward()
        if outermost:
            self._trace = Trace(self._orders.get(module, []))
            if not backward.in_backward():
                self._rewind = None  # left by a pass that raised
            self._ahead = self._buckets_of_units(self._trace.expected[: self._prefetch])
        else:
            self._look_ahead_from(module)

        buckets = list(self._owned.get(module, ()))
        call = Call(buckets, live and (outermost or _needs_backward(buckets, inputs)))
        self._running.append(call)
        try:
            if call.recorded:
                self._calls_left.update(buckets)
                self._record(began=call)
            self._hold()
            watch = partial(self._follow_backward, self._trace)
            with self._saved.hooks(watch) if live else nullcontext():
                yield
        finally:
            self._running.pop()
            if call.recorded:
                self._record(ended=call)
                if not self._reshard or self._is_needed_first(module, outermost):
                    self._kept |= dict.fromkeys(call.buckets)
            if outermost:
                self._orders[module], self._ahead = self._trace.units, []
            self._hold()
            if outermost and not backward.in_backward():
                for bucket in self._kept:  # autograd must never save a weight behind our back
                    bucket.detach()

    def _look_ahead_from(self, unit: nn.Module) -> None:
        expected, position = self._trace.expected, len(self._trace.units)
        self._trace.units.append(unit)
        on_course = position < len(expected) and expected[position] is unit
        following = expected[position + 1 : position + 1 + self._prefetch] if on_course else []
        self._ahead = self._buckets_of_units(following)

    def _is_needed_first(self, module: nn.Module, outermost: bool) -> bool:
        """Whether backward will need this module's weights, or prefetch them, as it starts."""
        if outermost:
            return module is self._model
        expected, position = self._trace.expected, len(self._trace.units) - 1
        among_last = 0 <= len(expected) - 1 - position <= self._prefetch
        return among_last and expected[position] is module

    def _record(self, began: Call | None = None, ended: Call | None = None) -> None:
        running = tuple(call for call in self._running if call.recorded)
        self._trace.steps.append(Step(backward.next_node_number(), running, began, ended))

    def _buckets_of_units(self, units: Iterable[nn.Module]) -> list[Zero3Bucket]:
        return [bucket for unit in units for bucket in self._owned[unit]]

    # Backward

    def _join_backward(self) -> Rewind:
        if self._rewind is None or not self._rewind.backward_pass.is_running:
            self._to_reduce = []
            self._rewind = Rewind(backward.BackwardPass(self._end_backward), self._reducer.begin())
        return self._rewind

    def _follow_backward(self, trace: Trace) -> None:
        if not backward.in_backward():
            return
        rewind = self._join_backward()
        if rewind.backward_pass.is_current:
            if trace is not rewind.trace:
                self._leave_trace(rewind)
                rewind.trace = trace
                rewind.positions.setdefault(trace, len(trace.steps))
            self._rewind_to(rewind, backward.current_node_number())

    def _rewind_to(self, rewind: Rewind, node: int) -> None:
        """Step back through the trace to the stretch that created autograd's node `node`."""
        assert rewind.trace is not None
        steps, position = rewind.trace.steps, rewind.positions[rewind.trace]
        while position == len(steps) or (position > 0 and steps[position].first_node > node):
            if position < len(steps) and (call := steps[position].began) and rewind.trains:
                self._finish_call(call)
            rewind.positions[rewind.trace] = position = position - 1
            if steps[position].running:
                coming = (steps[i].ended for i in range(position, -1, -1) if steps[i].ended)
                rewind.needed = _buckets_of(steps[position].running)
                rewind.ahead = _buckets_of(islice(filter(None, coming), self._prefetch))
                for bucket in rewind.needed:
                    self._kept.pop(bucket, None)
                if rewind.trains:
                    self._reduce_and_hold(rewind)
                else:
                    self._hold()
        rewind.spent = None

    def _reduce_and_hold(self, rewind: Rewind) -> None:
        """Queue the due reductions before the prefetches, which can then land in a spent buffer."""
        _, ahead = self._want()
        due, self._to_reduce = self._to_reduce, []
        for bucket in due:
            grads = bucket.grads
            if self._reducer.reduce_if_full(bucket):
                rewind.spent = grads
            else:
                self._to_reduce.append(bucket)
        for bucket in ahead:
            if bucket.start_gather(rewind.spent):
                rewind.spent = None
        self._hold()

    def _finish_call(self, call: Call) -> None:
        self._calls_left.subtract(call.buckets)
        done = (b for b in call.buckets if b.layout.trainable and self._calls_left[b] <= 0)
        self._to_reduce += done

    def _leave_trace(self, rewind: Rewind) -> None:
        """Go through what is left of a trace, because other ranks may have had work there."""
        if rewind.trace is not None and rewind.trains and rewind.positions[rewind.trace] >= 0:
            self._rewind_to(rewind, -1)
            outermost = rewind.trace.steps[0].began
            assert outermost is not None
            self._finish_call(outermost)
            rewind.positions[rewind.trace] = -1

    def _end_backward(self) -> None:
        rewind = self._rewind
        if rewind is not None and not rewind.backward_pass.is_current:
            return  # an inner pass ended, and ours goes on
        if rewind is not None and not rewind.trains:
            self._rewind = None
            self._hold()
            return
        if rewind is not None:
            self._leave_trace(rewind)
        self.release_all()


def _buckets_of(calls: Iterable[Call]) -> list[Zero3Bucket]:
    return [bucket for call in calls for bucket in call.buckets]


def _needs_backward(buckets: list[Zero3Bucket], inputs: Any) -> bool:
    return any(bucket.layout.trainable for bucket in buckets) or any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(inputs)
    )
