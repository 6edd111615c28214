"""What each stage shards, gathers and frees.

stage   a rank keeps 1/d of    backward ends with   weights are gathered   freed after use
0       nothing                all-reduce           never
1       the optimizer's state  reduce-scatter       after the update
2       and the gradients      reduce-scatter       after the update       whole gradients
3       and the parameters     reduce-scatter       for each unit's pass   whole weights too
"""

from __future__ import annotations

from typing import NamedTuple


class Stage(NamedTuple):
    shards_optimizer: bool
    shards_gradients: bool
    shards_parameters: bool


STAGES = (
    Stage(shards_optimizer=False, shards_gradients=False, shards_parameters=False),
    Stage(shards_optimizer=True, shards_gradients=False, shards_parameters=False),
    Stage(shards_optimizer=True, shards_gradients=True, shards_parameters=False),
    Stage(shards_optimizer=True, shards_gradients=True, shards_parameters=True),
)
