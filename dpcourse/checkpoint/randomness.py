"""The state of the global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from dpcourse.comm.world import accelerator


def random_state() -> dict[str, Any]:
    others = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return accelerator().random_state() | others


def set_random_state(state: dict[str, Any]) -> None:
    """Generators that `state` does not mention stay as they are."""
    accelerator().set_random_state(state)
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
