"""The benchmark's results as tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from dpcourse.course.bench.contenders import PYTORCH_NAMES
from dpcourse.course.bench.timing import Row
from dpcourse.quantities import format_bandwidth, format_bytes, format_duration


def tabulate(part: str, rows: Sequence[Row]) -> Table:
    title, lines = _TABLES[part]
    header, *body = lines(rows)
    table = Table(*header, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for line in body:
        table.add_row(*line)
    return table


def _steps(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    yield "stage", "", "step", "dpcourse over it", "sent"
    ours = {row["stage"]: row["seconds"] for row in rows if row["contender"] == "dpcourse"}
    for row in rows:
        ratio = (
            "" if row["contender"] == "dpcourse" else f"{ours[row['stage']] / row['seconds']:.2f}"
        )
        sent = "" if row["bytes_sent"] is None else format_bytes(row["bytes_sent"])
        yield str(row["stage"]), _name(row), _time(row), ratio, sent


def _memory(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    yield "stage", "", "formula", "peak", "allocator as found"
    for row in rows:
        figures = (row[key] for key in ("formula", "peak", "peak_as_started"))
        yield str(row["stage"]), _name(row), *("" if f is None else f"{f:.2f}" for f in figures)


def _collectives(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    yield "", "size", "ring", "backend", "time over backend's"
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        rates = (format_bandwidth(row["bus_bytes_per_second"]) for row in (ours, theirs))
        ratio = f"{ours['seconds'] / theirs['seconds']:.2f}"
        yield ours["collective"], format_bytes(ours["bytes"]), *rates, ratio


def _growth(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    yield "stage", "blocks", "set-up", "step"
    for small, large in zip(rows[::2], rows[1::2], strict=True):
        factors = (f"× {large[key] / small[key]:.1f}" for key in ("set_up_seconds", "seconds"))
        yield str(small["stage"]), f"{small['blocks']} to {large['blocks']}", *factors


def _name(row: Row) -> str:
    return str(PYTORCH_NAMES[row["stage"]] if row["contender"] == "PyTorch" else row["contender"])


def _time(row: Row) -> str:
    low, high = row["quartiles"]
    return f"{format_duration(row['seconds'])} ± {(high - low) / 2 / row['seconds']:.0%}"


_TABLES = {
    "steps": ("Step time: median ± half the interquartile range", _steps),
    "memory": ("Peak memory of a rank, in bytes a parameter", _memory),
    "collectives": ("Bus bandwidth", _collectives),
    "growth": ("Ten times the blocks, at width 64", _growth),
}
