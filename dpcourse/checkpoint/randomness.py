"""The state of the global random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from dpcourse.comm.world import device


def random_state() -> dict[str, Any]:
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if device().type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device())
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Generators that `state` does not mention stay as they are."""
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "cuda" in state and device().type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device())
