import pytest
import torch
from torch import nn

from dpcourse.parallel.bucketing import assign_buckets
from dpcourse.parallel.layout import Layout, Sharding

MIB = 2**20


def layer(mib):
    return nn.Linear(mib * MIB // 4, 1, bias=False, device=torch.device("meta"))


def sizes(model, units=(), bucket_mb=25, sharded_weights=False):
    layouts = assign_buckets(model, units, bucket_mb * MIB, {}, sharded_weights=sharded_weights)
    return [layout.nbytes // MIB for layout in layouts]


@pytest.mark.parametrize(
    ("bucket_mb", "expected"),
    [(25, [4, 24, 12]), (100, [20, 20]), (4, [4] * 10), (float("inf"), [40])],
)
def test_the_bucket_that_backward_ends_with_is_small(bucket_mb, expected):
    assert sizes(nn.Sequential(*(layer(2) for _ in range(20))), bucket_mb=bucket_mb) == expected


def test_a_unit_that_is_gathered_as_one_is_not_cut_for_that():
    blocks = [nn.Sequential(layer(4), layer(8)) for _ in range(2)]
    assert sizes(nn.Sequential(*blocks), blocks) == [4, 8, 12]
    assert sizes(nn.Sequential(*blocks), blocks, sharded_weights=True) == [12, 12]


@pytest.mark.parametrize(("head", "expected"), [(1, [2, 8]), (6, [1, 8, 6])])
def test_only_a_small_head_waits_for_the_embedding(head, expected):
    block = nn.Sequential(layer(8))
    assert sizes(nn.Sequential(layer(1), block, layer(head)), [block]) == expected


@pytest.mark.parametrize("count", [1, 3, 7, 64])
def test_the_ranks_pieces_make_up_each_parameter_once(count):
    layout = Layout(nn.Module(), "all", *[torch.float32] * 3, True)
    for index, value in enumerate(
        [torch.rand(3, 5).t(), torch.rand(()), torch.rand(0), torch.rand(9)]
    ):
        layout.add(str(index), nn.Parameter(value))
    ranks = [Sharding(layout, torch.device("cpu"), index, count) for index in range(count)]
    flat = ranks[0].pack(torch.float32)
    for slot in layout.slots:
        pieces = [rank.piece(slot, rank.shard_of(flat)) for rank in ranks]
        assert torch.equal(torch.cat(pieces), slot.flatten(slot.param))
        assert all(map(torch.equal, pieces, (rank.piece_of(slot, slot.param) for rank in ranks)))
