"""The order of reductions, with stand-ins for the buckets and the other ranks."""

from dpcourse.comm.runtime.queue import Handle
from dpcourse.parallel.reducer import Reducer


class Bucket:
    def __init__(self, name, log):
        self.name, self.slots, self.log = name, [f"{name}1", f"{name}2"], log
        self.unreduced, self.used = set(), {}

    def start_reduction(self):
        self.log.append(f"start {self.name}")
        return Handle(lambda: self.log.append(f"wait {self.name}"))

    def finish_reduction(self, slot, used_anywhere):
        self.unreduced.discard(slot)
        self.used[slot] = used_anywhere


class Rank:
    def __init__(self, one_in_flight=False, others=(0,) * 9):
        self.log = []
        self.buckets = {name: Bucket(name, self.log) for name in "abc"}

        def agree(values, _name):
            return Handle(lambda: self.log.append("agreed") or list(map(max, values, others)))

        self.reducer = Reducer(list(self.buckets.values()), agree, one_in_flight)

    def backward(self, arrivals):
        self.log.clear()
        self.reducer.begin(arrivals.split())
        for slot in arrivals.split():
            self.log.append(slot)
            self.buckets[slot[0]].unreduced.add(slot)
            self.reducer.count_gradient(self.buckets[slot[0]])
            self.reducer.reduce_in_order()
        self.reducer.finish()
        return " ".join(self.log)


def test_a_bucket_starts_as_soon_as_it_is_full_and_the_host_does_not_wait_to_agree():
    log = Rank().backward("c2 c1 b2 b1 a2 a1")
    assert log == "c2 c1 start c b2 b1 start b a2 a1 start a wait c wait b wait a"


def test_one_in_flight_waits_before_the_next_starts():
    log = Rank(one_in_flight=True).backward("c2 c1 b2 b1 a2 a1")
    assert log == "c2 c1 start c b2 b1 wait c start b a2 a1 wait b start a wait a"


def test_an_unused_parameter_stalls_nothing_and_counts_if_another_rank_used_it():
    rank = Rank(others=(0, 0, 0, 0, 1, 0, 0, 0, 0))
    log = rank.backward("b1 a2 a1")
    assert log.startswith("b1 start c start b a2 a1 start a") and log.endswith("agreed")
    assert rank.buckets["c"].used == {"c1": True, "c2": False}


def test_the_order_holds_until_it_is_learnt_and_then_follows_the_latest_rank():
    rank = Rank(others=(0,) * 6 + (0, 4, 0))
    for _ in range(2):
        assert "c2 start c start b start a" in rank.backward("a1 a2 b1 b2 c1 c2")
    rank.reducer.learn_order()
    assert [bucket.name for bucket in rank.reducer.order] == ["a", "c", "b"]
