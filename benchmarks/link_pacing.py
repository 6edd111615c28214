"""Time the same transfers over the emulated link and over a link that the kernel rate-limits.

Linux only. The real link is a network namespace's loopback, so the limit touches nothing else.
All ranks share that one limited loopback: with s of them sending at once, each has
1/s of the rate, and that is the bandwidth the emulated link is given.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch

import dpcourse as dp
from dpcourse.course.bench.namespace import on_own_loopback
from dpcourse.quantities import format_bandwidth, format_bytes, parse_bandwidth

SIZES = (300_000, 3_000_000)
TRIALS, TRIAL_SECONDS = 3, 0.15


def one_way(tensor: torch.Tensor) -> None:
    if dp.rank() == 0:
        dp.communicator().exchange(send=tensor, to=1)
    else:
        dp.communicator().exchange(recv=tensor, source=0)


# What runs, on how many ranks, how many send at once, and the bytes on the wire per byte of tensor.
CASES = {
    "one way": (one_way, 2, 1, 1),
    "ring all-reduce, 2 ranks": (dp.ring_all_reduce, 2, 2, 2),
    "ring all-reduce, 3 ranks": (dp.ring_all_reduce, 3, 3, 4),
}


def median_seconds(transfer: Callable[[torch.Tensor], None], size: int, pace: float) -> float:
    """`pace` is the bytes of tensor expected a second, and sets how many transfers make a trial."""
    tensor, trials = torch.zeros(size // 4), []
    repeats = max(1, round(TRIAL_SECONDS * pace / size))
    transfer(torch.zeros(SIZES[0] // 4))  # spends the burst that an idle limiter saves up
    for _ in range(TRIALS):
        with dp.measure.timer() as timer:
            for _ in range(repeats):
                transfer(tensor)
        trials.append(timer.seconds / repeats)
    return statistics.median(trials)


def time_sizes(transfer: Callable[[torch.Tensor], None], pace: float) -> list[float]:
    return [median_seconds(transfer, size, pace) for size in SIZES]


def time_cases(rate: float, *, emulate: bool) -> dict[tuple[str, int], float]:
    seconds = {}
    for name, (transfer, ranks, senders, load) in CASES.items():
        link = dp.Link(rate / senders) if emulate else None
        by_rank = dp.run(
            time_sizes, transfer, rate / load, world_size=ranks, device="cpu", link=link
        )
        # The last rank's times: a sender is done as soon as the socket has its bytes.
        seconds |= {(name, size): each for size, each in zip(SIZES, by_rank[-1], strict=True)}
    return seconds


def time_real_link(rate: float) -> dict[tuple[str, int], float]:
    script = (
        f"import json, runpy; own = runpy.run_path({os.path.abspath(__file__)!r}); "
        f"print(json.dumps(list(own['time_cases']({rate}, emulate=False).items())))"
    )
    output = subprocess.check_output(on_own_loopback([sys.executable, "-c", script], rate))
    return {(name, size): seconds for (name, size), seconds in json.loads(output)}


def compare(rate: float) -> None:
    real, emulated = time_real_link(rate), time_cases(rate, emulate=True)
    print(f"{format_bandwidth(rate)} in all; median of {TRIALS} trials")
    print(f"{'transfer':26}{'tensor':>9}{'real':>12}{'emulated':>12}{'error':>8}")
    errors = {case: emulated[case] / real[case] - 1 for case in real}
    for (name, size), error in errors.items():
        times = "".join(f"{each[name, size] * 1e3:9.1f} ms" for each in (real, emulated))
        print(f"{name:26}{format_bytes(size):>9}{times}{error:+8.1%}")
    print(f"largest error: {max(map(abs, errors.values())):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=parse_bandwidth, default="200Mb/s")
    try:
        compare(parser.parse_args().rate)
    except dp.Unsupported as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
