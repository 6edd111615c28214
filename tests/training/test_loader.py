import pytest
import torch
from torch.utils.data import IterableDataset

import dpcourse as dp
from dpcourse.training.loader import Loader

DATA = list(range(50))


def steps(loader):
    return [batch.tolist() for batch in loader]


def joined(by_rank):
    return [[i for share in shares for i in share] for shares in zip(*by_rank, strict=True)]


def test_each_pass_is_a_new_order_of_distinct_samples():
    loader = Loader(DATA, 4)
    first, second = steps(loader), steps(loader)
    assert len(first) == len(second) == len(loader) == 12 and loader.epoch == 2
    assert first != second
    assert len({i for batch in first for i in batch}) == 48
    assert steps(Loader(DATA, 4, seed=1)) not in (first, second)
    assert steps(Loader(DATA, 25, shuffle=False)) == [DATA[:25], DATA[25:]]


def test_a_pass_left_early_still_ends_its_epoch():
    whole, cut = Loader(DATA, 4), Loader(DATA, 4)
    steps(whole), next(iter(cut))
    assert steps(cut) == steps(whole)


def test_the_ranks_together_get_the_batches_of_one_process():
    def two_epochs():
        torch.manual_seed(dp.rank())
        loader = Loader(DATA, 2)
        return steps(loader) + steps(loader)

    alone = Loader(DATA, 6)
    assert joined(dp.run(two_epochs, world_size=3, device="cpu")) == steps(alone) + steps(alone)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [3, 8])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_it_resumes_after_the_last_batch_that_the_loop_saw(workers, taken):
    alone = Loader(DATA, 6)
    expected = [*steps(alone), *steps(alone), *steps(alone)]
    stopped = Loader(DATA, 6, num_workers=workers)
    steps(stopped)
    for _ in zip(range(taken), stopped, strict=False):
        state = stopped.state_dict()

    def resume():
        loader = Loader(DATA, 2)
        loader.load_state_dict(state)
        return steps(loader) + steps(loader)

    assert joined(dp.run(resume, world_size=3, device="cpu")) == expected[8 + taken :]


def test_it_leaves_the_random_state_of_dropout_alone():
    before, loader = torch.get_rng_state(), Loader(DATA, 4)
    steps(loader), list(loader.each_once())
    assert torch.equal(before, torch.get_rng_state())


def test_evaluation_counts_each_sample_once_in_equally_many_batches(device, ranks):
    sizes = range(14)

    def evaluate():
        results = []
        for size in sizes:
            pairs = list(Loader(DATA[:size], 2).each_once())
            counted = [i for batch, mask in pairs for i in batch[mask.cpu()].tolist()]
            results.append((len(pairs), counted))
        return results

    by_rank = dp.run(evaluate, world_size=ranks(3), device=device)
    for size, results in zip(sizes, zip(*by_rank, strict=True), strict=True):
        assert len({batches for batches, _ in results}) == 1
        assert sorted(i for _, counted in results for i in counted) == DATA[:size]


@pytest.mark.parametrize("fault", ["seed", "peek"])
def test_ranks_that_disagree_on_the_order_are_told(fault):
    def train():
        loader = Loader(DATA, 2, seed=dp.rank() if fault == "seed" else 0)
        if fault == "peek" and dp.rank() == 0:
            next(iter(loader))
        steps(loader), dp.communicator().barrier()

    with pytest.raises(dp.RankError, match="Loader starting epoch"):
        dp.run(train, world_size=2, device="cpu")


def test_refusals():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(DATA)

    with pytest.raises(dp.Unsupported, match="Stream"):
        Loader(Stream(), 4)
    with pytest.raises(ValueError, match="batch_size"):
        Loader(DATA, 0)
    with pytest.raises(TypeError, match="no sampler="):
        Loader(DATA, 4, sampler=DATA)
    with pytest.raises(ValueError, match="50 samples do not fill one step of 64"):
        steps(Loader(DATA, 64))
    with pytest.raises(ValueError, match="length was 50, and is now 49"):
        Loader(DATA[1:], 4).load_state_dict(Loader(DATA, 4).state_dict())
