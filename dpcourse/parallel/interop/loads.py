"""Follow `load_state_dict` on a wrapped model.

By itself it writes only the weights, which may be rounded or about to be freed, and nothing would
notice if ranks loaded different values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from dpcourse import _torch
from dpcourse.parallel.bucket import Bucket
from dpcourse.parallel.checks.agreement import checksum
from dpcourse.parallel.interop import edits
from dpcourse.parallel.layout import Slot


class Loads:
    def __init__(self, model: nn.Module, places: Mapping[Tensor, tuple[Bucket, Slot]]) -> None:
        self._places = places
        self._held: dict[Bucket, dict[Slot, Tensor]] = {}
        self._checksums: dict[str, int] = {}
        for module in model.modules():
            if _torch.has_parameter_slots(module):
                nn.Module.register_load_state_dict_pre_hook(module, self._before_load)

    def take_checksum(self) -> int:
        """Of all that was loaded since the last call."""
        checksums, self._checksums = self._checksums, {}
        return checksum(str(sorted(checksums.items())))

    @contextmanager
    def held_back(self, buckets: Sequence[Bucket]) -> Iterator[dict[Slot, Tensor]]:
        """Collect what is loaded into these buckets, and leave their masters alone."""
        loaded: dict[Slot, Tensor] = {}
        before, self._held = self._held, self._held | dict.fromkeys(buckets, loaded)
        try:
            yield loaded
        finally:
            self._held = before

    def _before_load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, param in module.named_parameters(recurse=False):
            value = state.get(prefix + name)
            if param in self._places and isinstance(value, Tensor) and value.shape == param.shape:
                bucket, slot = self._places[param]
                if bucket in self._held:
                    self._held[bucket][slot] = value
                else:
                    edits.load(bucket, slot, value)
                    self._checksums[slot.name] = checksum(value)
