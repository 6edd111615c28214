import pickle

import pytest
import torch

import dpcourse as dp

MB = 1_000_000


def megabytes(count, **settings):
    return torch.ones(count * MB // 4, device=dp.device(), **settings)


def growth(device, work):
    """Run `work(mark)` on a rank. Return the MB held at each mark and at the peak."""

    def measured():
        with dp.measure.memory() as memory:
            work(memory.mark)
        return memory

    [memory] = dp.run(measured, world_size=1, device=device)
    held = {name: memory.samples[index] for index, name in memory.marks} | {"peak": memory.peak}
    return {name: round((size - memory.start) / MB) for name, size in held.items()}


def test_views_are_free_and_freeing_shows(device):
    def work(mark):
        x = megabytes(4)
        views = [x[1:], x.view(2, -1), x.detach()]
        mark("views")
        x.untyped_storage().resize_(0)
        mark("resized")
        x.untyped_storage().resize_(4 * MB)
        mark("restored")
        megabytes(3)
        del x, views
        mark("deleted")

    assert growth(device, work) == {
        "views": 4,
        "resized": 0,
        "restored": 4,
        "deleted": 0,
        "peak": 7,
    }


def test_activations_that_only_autograd_holds(device):
    def work(mark):
        weight = megabytes(1, requires_grad=True)
        loss = weight.sin().sin().sin().sin().sum()
        mark("forward")
        loss.backward()
        mark("backward")

    held = growth(device, work)
    assert (held["forward"], held["backward"]) == (1 + 3, 1 + 1)
    assert held["peak"] > held["forward"]


def test_what_a_queued_job_allocates(device):
    def work(_mark):
        dp.communicator().submit(lambda: megabytes(5).sum())  # not even waited for

    assert growth(device, work) == {"peak": 5}


def test_live_bytes_finds_gradients_and_tensors_made_earlier(device):
    def work():
        before = dp.measure.live_bytes()
        weight = megabytes(2, requires_grad=True)
        weight.sin().sum().backward()
        _unowned = [torch.ones(MB, device="meta"), weight[5:]]
        return dp.measure.live_bytes() - before

    assert dp.run(work, world_size=1, device=device) == [pytest.approx(4 * MB, abs=1000)]


def test_it_works_in_one_ordinary_process_and_stops_with_its_block():
    with dp.measure.memory() as memory:
        kept = megabytes(2)
        kept[:3].to_sparse().add_(kept[:3].to_sparse())
        torch.func.vmap(torch.sin)(kept[:3])
    samples = list(memory.samples)
    megabytes(9)
    assert memory.end - memory.start == 2 * MB
    assert pickle.loads(pickle.dumps(memory)).samples == samples
    with pytest.raises(RuntimeError, match="only inside"):
        memory.mark("late")
