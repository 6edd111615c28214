"""Extras come back exactly as they went in, or are refused before anything is written."""

from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import dpcourse as dp


@pytest.fixture
def round_trip(tmp_path):
    def through_a_checkpoint(extra):
        dp.save(tmp_path, model := torch.nn.Linear(1, 1), extra=extra)
        return dp.load(tmp_path, model)

    return through_a_checkpoint


def test_values_keep_their_types(round_trip):
    grid = torch.arange(6.0).view(2, 3)
    values = [
        *(None, True, 2**80, 0.1 + 0.2, -0.0, float("inf"), float("nan"), 1 - 2j),
        *("Ψ\0\ud800", b"\xff\0", Path("a b"), torch.bfloat16, torch.device("cpu")),
        *((1, [2, ()]), {3}, frozenset({4}), torch.Size([5]), Counter({30: 2, 80: 1})),
        *({1: "a", "1": "b", (1, 2): None}, {"tuple": [1]}, OrderedDict(b=1, a=2)),
        *(grid, grid.T, grid[:, 1], grid[:1, 1], grid[0, 0], grid[:0], grid.bfloat16(), grid > 2),
        *(grid.to(torch.complex128), torch.ones(1).expand(3)),
        *(np.float64(0.1), np.int32(3), np.bool_(True), grid.numpy().T, np.zeros((0, 2))),
    ]
    assert list(map(repr, round_trip(values))) == list(map(repr, values))


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: schedulers.MultiStepLR(optimizer, [1, 5]),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: np.cos(step / 9)),
        lambda optimizer: schedulers.ReduceLROnPlateau(optimizer),
        lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [3]
        ),
        lambda _: torch.amp.GradScaler("cpu"),
    ],
)
def test_the_state_of_schedulers_and_scalers(round_trip, build):
    state = build(torch.optim.AdamW([torch.zeros(1)])).state_dict()
    assert repr(round_trip(state)) == repr(state)


@pytest.mark.parametrize(
    "value",
    [object(), defaultdict(list), namedtuple("Pair", "a b")(1, 2), torch.eye(2).to_sparse()],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_by_name(round_trip, tmp_path, value):
    with pytest.raises(dp.Unsupported, match=rf"extra\['a'\]\[1\] is a {type(value).__name__}"):
        round_trip({"a": (0, value)})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("unit", [b"\xff", "\n"], ids=["bytes", "text"])
def test_more_than_fits_in_a_safetensors_header(round_trip, unit):
    extra = {"long": unit * 55_000_000, "step": 3}
    came_back = round_trip(extra) == extra  # outside the assert, which would print a diff
    assert came_back
