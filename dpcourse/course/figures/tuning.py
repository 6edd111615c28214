"""Figures for tuning stage 3: what a unit's size costs, and which rank holds which weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from torch import Tensor

from dpcourse.course.figures import style
from dpcourse.course.figures.style import FORMATS, Picture, Unit, canvas, scale
from dpcourse.course.figures.timelines import draw_timeline
from dpcourse.measure import Timeline

Setting = tuple[str, bool]  # the unit's size, and whether it is prefetched


@contextmanager
def three_panels(title: str, height: float) -> Iterator[tuple[Picture, list[Axes]]]:
    """A canvas with a wide panel for a timeline, above two others."""
    frame = canvas(title, "emulated", rows=2, columns=2, height=height, height_ratios=(1, 2))
    with frame as (picture, (top, spare, left, right)):
        spare.remove()
        grid = top.get_gridspec()
        assert grid is not None
        top.set_subplotspec(grid[0, :])
        yield picture, [top, left, right]


def plot_unit_size(
    timelines: Mapping[Setting, Timeline], peaks: Mapping[Setting, int], size: str, prefetch: bool
) -> Picture:
    """One setting's step, above the time and memory of every size. The scales suit all settings."""
    title = f"Units of {size}, prefetch {'on' if prefetch else 'off'}"
    seconds = {setting: timeline.seconds for setting, timeline in timelines.items()}
    with three_panels(title, height=4.4) as (picture, (top, time, memory)):
        draw_timeline(top, timelines[size, prefetch], until=max(seconds.values()))
        _draw_sizes(time, seconds, (size, prefetch), "seconds", "one step")
        _draw_sizes(memory, peaks, (size, prefetch), "bytes", "peak memory, over the shards")
    return picture


def _draw_sizes(
    axes: Axes, values: Mapping[Setting, float], chosen: Setting, unit: Unit, label: str
) -> None:
    shown = {size: value for (size, prefetch), value in values.items() if prefetch == chosen[1]}
    colours = [style.MEASURED if size == chosen[0] else style.FAINT for size in shown]
    bars = axes.barh(list(shown), list(shown.values()), 0.7, color=colours)
    axes.bar_label(bars, [FORMATS[unit](v) for v in shown.values()], padding=3, fontsize=8.5)
    axes.invert_yaxis()
    axes.set_xlim(0, max(values.values()) * 1.25)
    axes.locator_params(axis="x", nbins=4)
    scale(axes.xaxis, unit, label)


def plot_owners(layouts: Mapping[str, Mapping[str, Tensor]], title: str) -> Picture:
    """A column for each layout and a row for each matrix, whose elements are ranks."""
    matrices = next(iter(layouts.values()))
    heights = [len(matrix) for matrix in matrices.values()]
    widest = max(matrix.shape[1] for matrix in matrices.values())
    rows, columns = len(matrices), len(layouts)
    frame = canvas(title, "measured", rows=rows, columns=columns, height=4.6, height_ratios=heights)
    with frame as (picture, panels):
        seen: set[int] = set()
        for column, (layout, owners) in enumerate(layouts.items()):
            panels[column].set_title(layout)
            for axes, name in zip(panels[column::columns], matrices, strict=True):
                ranks = owners[name].long().tolist()
                seen.update(*ranks)
                colours = [[to_rgb(style.rank_colour(rank)) for rank in row] for row in ranks]
                axes.pcolormesh(colours, edgecolor="white", linewidth=0.4)
                axes.set(xlim=(0, widest), ylim=(len(ranks), 0), xticks=[], yticks=[])
                axes.set(aspect="equal", frame_on=False, ylabel="" if column else name)
        keys = [Patch(color=style.rank_colour(rank), label=f"rank {rank}") for rank in sorted(seen)]
        picture.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return picture
