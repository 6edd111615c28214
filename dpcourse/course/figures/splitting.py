"""Figures for splitting a batch: the ranks' gradients, their replicas, and the errors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dpcourse.course.figures import style
from dpcourse.course.figures.style import Picture, canvas, scale


def plot_gradients(by_rank: Sequence[Tensor], whole_batch: Tensor, count: int = 16) -> Picture:
    """A few elements of each rank's flat gradient, their mean, and one process's."""
    elements, shown = range(count), slice(len(whole_batch) // 2, len(whole_batch) // 2 + count)
    title = "No rank has the batch's gradient, but their mean does"
    with canvas(title, "measured", height=3.6) as (picture, (axes,)):
        for rank, gradient in enumerate(by_rank):
            marker, colour = style.MARKERS[rank % len(style.MARKERS)], style.rank_colour(rank)
            axes.plot(elements, gradient[shown], marker, color=colour, label=f"rank {rank}")
        mean = torch.stack(list(by_rank)).mean(0)
        axes.plot(elements, mean[shown], "+", color=style.INK, ms=9, label="mean of the ranks")
        hollow = {"color": style.INK, "markerfacecolor": "none", "markersize": 11}
        axes.plot(elements, whole_batch[shown], "o", label="one process", **hollow)  # type: ignore[arg-type]
        scale(axes.yaxis, "number", "gradient")
        scale(axes.xaxis, "number", f"{count} of the model's {len(whole_batch):,} parameters")
        axes.set_xticks(elements, [""] * count)
    return picture


def plot_replicas(weights: Mapping[str, Sequence[Tensor]], one_process: Tensor) -> Picture:
    """One weight through training: a panel for each named run, and a line for each rank."""
    title = "One weight, followed through training on every rank"
    with canvas(title, "measured", columns=len(weights), sharey=True) as (picture, panels):
        for axes, (name, by_rank) in zip(panels, weights.items(), strict=True):
            for rank, path in enumerate(by_rank):
                # Markers take turns, so that lines which coincide can all be seen.
                axes.plot(
                    path,
                    marker=style.MARKERS[rank % len(style.MARKERS)],
                    markevery=(rank, len(by_rank)),
                    color=style.rank_colour(rank),
                    label=f"rank {rank}",
                )
            axes.plot(one_process, "--", color=style.INK, linewidth=1.2, label="one process")
            axes.set_title(name)
            axes.locator_params(axis="x", integer=True)
            scale(axes.xaxis, "number", "step")
            scale(axes.yaxis, "number", "value of the weight" if axes is panels[0] else "")
    return picture


def plot_errors(errors: Mapping[str, float]) -> Picture:
    """Relative errors on a logarithmic axis, where rounding and mistakes lie far apart."""
    title, floor = "How far the ranks' gradient is from one process's", 1e-17
    with canvas(title, "measured", height=1.4 + 0.34 * len(errors)) as (picture, (axes,)):
        lengths = [max(error, floor) - floor for error in errors.values()]
        bars = axes.barh(list(errors), lengths, 0.66, left=floor, color=style.MEASURED)
        labels = [f"{error:.0%}" if error > 0.01 else f"{error:.0e}" for error in errors.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8.5)
        scale(axes.xaxis, "number", "relative error", log=10)
        axes.set(xlim=(floor, 30), xticks=[10.0**power for power in range(-16, 1, 4)])
        axes.invert_yaxis()
    return picture
