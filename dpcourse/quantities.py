"""Numbers as people type them: `7.5B`, `400Gb/s`, `200us`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

_NUMBER_AND_UNIT = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*")
_PREFIXES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_PREFIXES |= {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_BYTES_A_SECOND = {"": 1.0} | {
    prefix + unit: scale * size
    for prefix, scale in _PREFIXES.items()
    for unit, size in {"B/s": 1, "b/s": 1 / 8, "bit/s": 1 / 8, "bps": 1 / 8}.items()
}
_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}


def parse_bandwidth(value: float | str, name: str = "bandwidth") -> float:
    """Bytes a second. A capital B is bytes and a small one bits."""
    return _parse(value, name, _BYTES_A_SECOND, "50GB/s or 400Gb/s")


def parse_duration(value: float | str, name: str = "duration") -> float:
    """Seconds."""
    return _parse(value, name, _SECONDS, "200us or 1.5ms", allow_zero=True)


def _parse(
    value: object, name: str, units: Mapping[str, float], example: str, allow_zero: bool = False
) -> float:
    number = math.nan
    if isinstance(value, str):
        if (match := _NUMBER_AND_UNIT.fullmatch(value)) and match[2] in units:
            number = float(match[1].replace("_", "")) * units[match[2]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be a positive amount such as {example}, not {value!r}")
    return number
