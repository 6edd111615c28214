"""Stage 3's schedule, with letters for units and no ranks."""

import pytest

from dpcourse.parallel.schedule import Rewind, Schedule, ahead_in_forward


class Run:
    """Each module owns the unit of its own name, and makes one autograd node."""

    def __init__(self, depth=1, reshards=True):
        self.schedule = Schedule("root", {name: [name] for name in "abcd"}, depth, reshards)
        self.node = 0

    def state(self):
        return "".join(self.schedule.needed), "".join(self.schedule.ahead)

    def forward(self, order="abcd"):
        self.schedule.enter("root", True, self.node)
        seen, self.nodes = [], []
        for name in order:
            self.schedule.enter(name, True, self.node)
            seen.append(self.state())
            self.nodes.append(self.node)
            self.node += 1
            self.schedule.leave(name, self.node)
        self.schedule.leave("root", self.node)
        return seen

    def backward(self, nodes=None):
        self.schedule.rewind, seen = Rewind(trains=True), []
        for node in reversed(self.nodes if nodes is None else nodes):
            list(self.schedule.rewind_to(self.schedule.trace, node))
            seen.append((*self.state(), "".join(self.schedule.rewind.finished)))
        list(self.schedule.leave_trace())
        return seen


@pytest.mark.parametrize(
    ("called", "depth", "ahead"),
    [("", 1, "a"), ("a", 2, "bc"), ("abc", 2, "d"), ("abcd", 1, ""), ("a", 0, ""), ("ac", 1, ""),
     ("abcda", 1, "")],
)  # fmt: skip
def test_forward_prefetches_along_the_last_order_until_it_strays(called, depth, ahead):
    assert "".join(ahead_in_forward("abcd", called, depth)) == ahead


def test_a_step_goes_as_the_modules_table_says():
    run = Run()
    assert run.forward() == [("a", "b"), ("b", "c"), ("c", "d"), ("d", "")]
    assert list(run.schedule.kept) == ["c", "d"]
    assert run.backward() == [("d", "c", ""), ("c", "b", "d"), ("b", "a", "dc"), ("a", "", "dcb")]
    assert run.schedule.rewind.finished == list("dcba") and not run.schedule.kept


def test_a_new_order_is_followed_from_its_second_call():
    run = Run()
    assert run.forward("dca") == [("d", ""), ("c", ""), ("a", "")]
    assert run.forward("dca") == [("d", "c"), ("c", "a"), ("a", "")]


def test_a_unit_called_twice_is_finished_after_its_first_call():
    run = Run()
    run.forward("aba")
    assert [finished for *_, finished in run.backward()] == ["", "", "b"]
    assert run.schedule.rewind.finished == ["b", "a"]


def test_a_rank_that_uses_few_of_the_nodes_still_goes_through_every_unit():
    run = Run()
    run.forward()
    run.backward(nodes=run.nodes[2:3])
    assert run.schedule.rewind.finished == list("dcba")


def test_without_resharding_every_unit_is_kept_until_it_is_forgotten():
    run = Run(reshards=False)
    run.forward()
    assert list(run.schedule.kept) == list("abcd")
    run.schedule.forget()
    assert not run.schedule.kept
