"""The package's environment variables, each of which takes one of a few values."""

from __future__ import annotations

import os


def option(name: str, default: str, *others: str) -> str:
    value = os.environ.get(name) or default
    if value not in (default, *others):
        raise ValueError(f"{name} must be {' or '.join((default, *others))}, not {value!r}")
    return value


def switch(name: str, *, default: bool = False) -> bool:
    return option(name, str(int(default)), str(int(not default))) == "1"
