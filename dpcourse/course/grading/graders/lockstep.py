"""Notebook 10."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dpcourse.course.grading.catalog import RING, exercise
from dpcourse.course.grading.trial import Trial


def _flip_last_bit(weights: list[Tensor]) -> None:
    weights[0].view(torch.int32)[17, 3] ^= 1


def _swap_two(weights: list[Tensor]) -> None:
    weights[1][[2, 3]] = weights[1][[3, 2]]


def _negate(weights: list[Tensor]) -> None:
    weights[2].neg_()


@exercise(
    "10_odd_replica",
    "build",
    difficulty=3,
    minutes=20,
    world_sizes=(3, 5),
    allows=RING,
    hints=(
        "Each rank boils its weights down to a fingerprint, and only those are exchanged.",
        "A sum or a norm misses a swap, and rounds a last bit away. Hash the bytes: "
        "`w.reshape(-1).view(torch.uint8).cpu().numpy()` can be fed to `hashlib`.",
        "All-gather the digests as uint8 tensors. Rank 0 may be the odd one, so compare with the "
        "most common digest.",
    ),
)
def odd_replica(t: Trial) -> None:
    last = t.size - 1
    cases: dict[str, dict[int, Callable[[list[Tensor]], None]]] = {
        "with identical replicas": {},
        "with one sign changed on the last rank": {last: _negate},
        "with two elements swapped on rank 1": {1: _swap_two},
        "with one bit flipped on rank 0": {0: _flip_last_bit},
    }
    if t.size >= 5:
        cases["with two ranks astray"] = {0: _swap_two, 3: _flip_last_bit}
    cases["with the same NaN on every rank"] = {}
    for label, damage in cases.items():
        weights = [
            t.randn(40, 30, dtype=torch.float32),
            t.randn(30, dtype=torch.bfloat16),
            t.randn(),
        ]
        if "NaN" in label:
            weights[0][5, 5] = math.nan
        if t.rank in damage:
            damage[t.rank](weights)
        with t.case(label):
            odd = t.answer.odd_ranks(weights)
        t.require(
            odd == sorted(damage), f"Rank {t.rank} returned {odd}; the answer is {sorted(damage)}."
        )
        t.sent_at_most(64 * (t.size - 1), "fingerprints need at most {}")


@exercise(
    "10_clip_by_shard",
    "debug",
    difficulty=2,
    minutes=15,
    world_sizes=(3, 1, 2),
    allows=RING,
    hints=(
        "Write down the vector whose norm one process would compare with `max_norm`. Which vector "
        "is it here?",
        "The square of the norm is the sum of the shards' squares: one number to all-reduce.",
        "The threshold applies to the mean gradient, and the sum is d times as long.",
    ),
)
def clip_by_shard(t: Trial) -> None:
    length = 40 * t.size
    gradients = t.randn(t.size, length) * torch.linspace(0.1, 3, length, device=t.device)
    mean = gradients.mean(0)
    for share in (0.5, 1.2):
        limit, own = share * float(mean.norm()), mean.chunk(t.size)[t.rank]
        with t.case(f"with max_norm {limit:.3g} and a gradient of norm {mean.norm():.3g}"):
            shard = t.answer.clipped_shard(gradients[t.rank].clone(), limit)
        advice = {
            "It was scaled by its own norm.": own * min(1, limit / own.norm().item()),
            "The sum over ranks was clipped, not the mean.": own * min(1, share / t.size),
        }
        t.same(shard, own * min(1, share), "the shard", tolerance=1e-5, mistakes=advice)
        t.sent_at_most(t.lap(length) + 2 * t.lap(1), "a reduce-scatter and one number send {}")


@exercise(
    "10_overflow_hang",
    "debug",
    difficulty=2,
    minutes=15,
    world_sizes=(2, 3),
    allows=RING,
    hints=(
        "For each `if` in the loop, ask whether all ranks are sure to take the same branch.",
        "A sum with an infinity or a NaN in it is not finite, and the all-reduce gives that sum to "
        "every rank.",
    ),
)
def overflow_hang(t: Trial) -> None:
    steps, length, lr = 6, 30, 0.1
    start, gradients = t.randn(length), t.randn(steps, t.size, length)
    gradients[1, 1, 7], gradients[4, 1, 20] = math.inf, math.nan
    gradients[4, 0, 3] = -math.inf
    expected = start - lr * gradients[[0, 2, 3, 5]].mean(1).sum(0)
    weights = start.clone()
    with t.case(f"in {steps} steps, where steps 1 and 4 overflow on some ranks"):
        scale = t.answer.train(weights, lambda i, s: gradients[i, t.rank] * s, steps, lr, 1024.0)
    t.same(weights, expected, "`weights`")
    t.require(scale == 256, f"Rank {t.rank} ended with a scale of {scale}; it should be 256.")
    t.sent_at_most(2 * steps * (t.lap(length) + t.lap(1)), "a gradient and a flag a step send {}")
