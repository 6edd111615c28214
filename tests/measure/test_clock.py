import json
import threading
import time

import pytest
import torch
from torch import nn

import dpcourse as dp
from dpcourse.measure import Span, Timeline
from tests.comm.cases import run_cpu


def test_the_timer_includes_jobs_left_in_flight():
    def work():
        with dp.measure.timer() as timer:
            dp.communicator().submit(time.sleep, 0.05)
        return timer.seconds

    assert run_cpu(work, world_size=1)[0] >= 0.05


def test_units_appear_in_the_order_of_both_passes_and_hooks_are_removed(device):
    def work():
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)).to(dp.device())
        timelines = []
        for units in ([nn.Linear], []):
            with dp.measure.timeline(model, units) as timeline:
                model(torch.ones(2, device=dp.device())).sum().backward()
                with dp.measure.span("update"):
                    pass
            timelines.append(timeline)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        return timelines

    [(by_unit, whole)] = dp.run(work, world_size=1, device=device)
    names = [span.name for span in by_unit.spans if span.name != "update"]
    assert names == ["forward 0", "forward 2", "backward 2", "backward 0"]
    assert [span.name for span in whole.spans][:2] == ["forward", "backward"]
    edges = [0, *(edge for span in by_unit.spans for edge in span[2:]), by_unit.seconds]
    assert edges == sorted(edges)


def test_a_direct_call_is_exposed_and_is_cut_out_of_compute():
    def work():
        with dp.measure.timeline() as timeline, dp.measure.span("step"):
            dp.ring_all_reduce(torch.ones(2))
        return timeline

    for timeline in run_cpu(work, link=dp.Link("1GB/s", "10ms")):
        [comm], (before, after) = timeline.lane("comm"), timeline.lane("compute")
        assert comm.name == "ring_all_reduce of 2 × float32"
        assert (before.end, after.start) == (comm.start, comm.end)
        assert timeline.exposed == timeline.busy("comm") >= 0.02


def test_a_job_that_ends_during_compute_is_hidden():
    def work():
        comm, done = dp.communicator(), threading.Event()
        with dp.measure.timeline() as timeline:
            with dp.measure.span("step"):
                handle = comm.submit(lambda: comm.submit(dp.ring_all_reduce, torch.ones(2)).wait())
                comm.submit(done.set)
                done.wait(60)
            handle.wait()
        return timeline

    for timeline in run_cpu(work):
        [comm], [compute] = timeline.lane("comm"), timeline.lane("compute")
        assert compute.start <= comm.start <= comm.end <= compute.end
        assert all(wait.start >= compute.end for wait in timeline.lane("wait"))


@pytest.mark.parametrize("then", ["wait", "direct call", "nothing"])
def test_every_way_of_standing_still_for_a_job_is_exposed(then):
    def work():
        comm = dp.communicator()
        with dp.measure.timeline() as timeline, dp.measure.span("step"):
            handle = comm.submit(dp.ring_all_reduce, torch.ones(2))
            {"wait": handle.wait, "direct call": comm.barrier, "nothing": int}[then]()
        return timeline

    for timeline in run_cpu(work, link=dp.Link("1GB/s", "20ms")):
        job, first_wait = timeline.lane("comm")[0], timeline.lane("wait")[0]
        assert first_wait.name == "wait"
        assert first_wait.end >= job.end


SPANS = [Span("comm", "a", 0, 2), Span("comm", "b", 1, 1.5), Span("wait", '<"c">', 1, 2)]


def test_overlapping_spans_are_counted_once():
    timeline = Timeline(0, 5, [*SPANS, Span("comm", "d", 4, 5)])
    assert (timeline.busy("comm"), timeline.exposed, timeline.busy("compute")) == (3, 1, 0)


def test_chrome_trace():
    events = json.loads(json.dumps(Timeline(3, 5, SPANS).chrome_trace()))
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    bars = [(lanes[e["tid"]], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert bars == [("comm", "a", 0, 2e6), ("comm", "b", 1e6, 5e5), ("wait", '<"c">', 1e6, 1e6)]
    assert {event["pid"] for event in events} == {3}
