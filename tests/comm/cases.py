"""Seeded tensors of every awkward kind. Any process can rebuild any rank's, for a reference."""

import os
import random
from unittest import mock

import torch

import dpcourse as dp

LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda t: torch.stack([t, t], dim=-1)[..., 1],
    "offset": lambda t: torch.cat([t.new_zeros(3), t.reshape(-1)])[3:].view(t.shape),
}
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.complex64]


def awkward_cases(count):
    """(shape, dtype, layout) triples: the known corners, then `count` random ones."""
    corners = [
        ((), torch.float32, "dense"),
        ((0,), torch.float32, "dense"),
        ((3, 0), torch.int64, "transposed"),
        ((1,), torch.float32, "every other"),
        ((2,), torch.int64, "dense"),
        ((5, 7), torch.float64, "transposed"),
    ]
    rng = random.Random(0)
    shapes = [tuple(rng.randint(1, 6) for _ in range(rng.randint(0, 3))) for _ in range(count)]
    return corners + [(shape, rng.choice(DTYPES), rng.choice(list(LAYOUTS))) for shape in shapes]


def tensor_of(rank, shape, dtype, layout="dense", device="cpu"):
    """Small whole numbers, so that a sum is exact in every dtype and in any order."""
    values = torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(rank))
    return LAYOUTS[layout](values.to(device, dtype))


def sum_of(ranks, shape, dtype, _layout="dense"):
    return sum(tensor_of(rank, shape, dtype) for rank in ranks)


def all_reduce_each(all_reduce, cases):
    """On a rank: the result of `all_reduce` for each case."""
    tensors = [tensor_of(dp.rank(), *case, device=dp.device()) for case in cases]
    for tensor in tensors:
        all_reduce(tensor)
    return [tensor.cpu() for tensor in tensors]


def assert_sums(results, cases):
    for tensors in results:
        for case, tensor in zip(cases, tensors, strict=True):
            assert torch.equal(tensor, sum_of(range(len(results)), *case)), case


def refusal(call, *args, **kwargs):
    """On a rank: the error that a call raises, as text."""
    try:
        call(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def run_cpu(fn, *args, strict=False, **settings):
    with mock.patch.dict(os.environ, DPCOURSE_STRICT=str(int(strict)), DPCOURSE_DEVICE="cpu"):
        return dp.run(fn, *args, device="cpu", **settings)
