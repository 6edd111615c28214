"""Where each all-reduce wins, as the size, the ranks and the link change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from matplotlib.axes import Axes

from dpcourse.comm.link import Link
from dpcourse.course.figures import style
from dpcourse.course.figures.live import Live, choice, slider
from dpcourse.course.figures.style import Picture, canvas, scale
from dpcourse.quantities import format_bandwidth, format_bytes, format_duration

# Seconds by algorithm, for a message's bytes, a number of ranks and a link.
Model = Callable[[float, int, Link], Mapping[str, float]]

_SIZES = [step * 10**power for power in range(2, 10) for step in (1, 3)] + [10**10]
_CURVE = [10 ** (2 + eighth / 8) for eighth in range(65)]
_RANKS = [2**power for power in range(1, 13)]
_DASHES = ("-", "--", "-.", ":")


def explore_all_reduce(model: Model, links: Mapping[str, Link]) -> Live:
    """Time against size and against ranks, by `model`, with a control for each and the link."""

    def draw(size: int, ranks: int, link: Link) -> Picture:
        here = model(size, ranks, link)
        best = min(here, key=here.__getitem__)
        title = f"{format_bytes(size)} on {ranks:,} ranks: {best} wins"
        title += f", in {format_duration(here[best])}"
        by_size = [model(each, ranks, link) for each in _CURVE]
        by_ranks = [model(size, each, link) for each in _RANKS]
        names = list(dict.fromkeys(name for times in by_ranks + by_size for name in times))
        with canvas(title, "computed", columns=2, height=3.9, sharey=True) as (picture, panels):
            left, right = panels
            scale(left.xaxis, "bytes", f"message size, on {ranks:,} ranks", log=10)
            scale(right.xaxis, "number", f"ranks, for {format_bytes(size)}", log=2)
            scale(left.yaxis, "seconds", "time of one all-reduce", log=10)
            right.yaxis.grid(True)
            _draw_curves(left, _CURVE, by_size, names, size, here)
            _draw_curves(right, _RANKS, by_ranks, names, ranks, here)
            left.set_xticks(_SIZES[::4])
            # The same axis for every setting of one link, so that a slider moves only the curves.
            quickest = min(model(_SIZES[0], _RANKS[0], link).values())
            slowest = max(model(_SIZES[-1], _RANKS[-1], link).values())
            left.set_ylim(quickest / 2, slowest * 2)
            right.set_xticks(_RANKS[::2])
            left.set_title(_describe(link), color=style.MUTED, fontsize=9)
            if link.inside is not None:
                inside = f"inside nodes of {link.node_size}: {_describe(link.inside)}"
                right.set_title(inside, color=style.MUTED, fontsize=9)
        return picture

    return Live(
        draw,
        size=slider("message size", _SIZES, 10**6, format_bytes),
        ranks=slider("ranks", _RANKS, 64),
        link=choice("link", links),
    )


def _draw_curves(
    axes: Axes,
    x: Sequence[float],
    times: Sequence[Mapping[str, float]],
    names: Sequence[str],
    chosen: float,
    here: Mapping[str, float],
) -> None:
    axes.axvline(chosen, color=style.MUTED, linewidth=0.8)
    for index, name in enumerate(names):
        colour, y = style.series_colour(name, index), [t.get(name, float("nan")) for t in times]
        axes.plot(x, y, _DASHES[index % len(_DASHES)], color=colour, label=name)
        if name in here:
            axes.plot(chosen, here[name], style.MARKERS[index % len(style.MARKERS)], color=colour)


def _describe(link: Link) -> str:
    return f"{format_bandwidth(link.bandwidth)}, {format_duration(link.latency)} a hop"
