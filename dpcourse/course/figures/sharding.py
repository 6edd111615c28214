"""Which rank holds what at each ZeRO stage, and what that comes to as ranks are added."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle

from dpcourse.course.figures import style
from dpcourse.course.figures.live import Live, choice, slider
from dpcourse.course.figures.memory import draw_state
from dpcourse.course.figures.style import Picture, Source, canvas, scale
from dpcourse.measure import Memory
from dpcourse.planner.planning import Plan
from dpcourse.quantities import format_bytes

_PARTS = (  # name, bytes a parameter, the first stage that shards it, colour
    ("weights, 2 bytes", 2, 3, style.WEIGHTS),
    ("gradients, 2 bytes", 2, 2, style.GRADIENTS),
    ("optimizer state, 12 bytes", 12, 1, style.OPTIMIZER),
)
_RANKS = [2**power for power in range(13)]
_DASHES = ("-", "--", "-.", ":")


def plot_holdings(stages: Sequence[int], title: str, ranks: int = 4) -> Picture:
    """A row of ranks for each stage. The parameters run across each box, and area is bytes."""
    rows = len(stages)
    with canvas(title, "computed", rows=rows, height=1.0 + 1.35 * rows) as (picture, panels):
        for axes, stage in zip(panels, stages, strict=True):
            top, held = 0, 0.0
            for name, size, sharded_from, colour in _PARTS:
                share = 1 / ranks if stage >= sharded_from else 1
                boxes = [(1.15 * rank, 1) for rank in range(ranks)]
                own = [(x + rank * share % 1, share) for rank, (x, _) in enumerate(boxes)]
                axes.broken_barh(boxes, (top, size), fc=style.FAINT, ec="white")
                axes.broken_barh(own, (top, size), fc=colour, ec="white", label=name)
                top, held = top + size, held + size * share
            axes.set_title(f"{style.STAGE_NAMES[stage]}: {held:g} bytes a parameter on each rank")
            axes.set(xlim=(0, 1.15 * ranks - 0.15), ylim=(top, 0), yticks=[])
            axes.set_xticks([x + 0.5 for x, _ in boxes], [f"rank {r}" for r in range(ranks)])
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
    return picture


def plot_peaks(memories: Mapping[str, Memory], title: str, levels: Mapping[str, float]) -> Picture:
    """Steps one above another, seen close up: the axis starts just below the lowest level."""
    rows = len(memories)
    sizes = [*levels.values(), *(size for m in memories.values() for size in m.samples)]
    margin = 0.1 * (max(sizes) - min(sizes))
    sources: list[Source] = ["measured", "computed"]
    with canvas(title, sources, rows=rows, height=1.2 + 1.9 * rows) as (picture, panels):
        for axes, (name, memory) in zip(panels, memories.items(), strict=True):
            colour = style.series_colour(name, 0)
            axes.step(
                range(len(memory.samples)), memory.samples, where="post", color=colour, lw=1.3
            )
            for (label, level), dashes in zip(levels.items(), cycle(_DASHES[1:])):
                label = f"{label}: {format_bytes(level)}"
                axes.axhline(level, color=style.MUTED, lw=1, linestyle=dashes, label=label)
            axes.set_title(f"{name}: peak {format_bytes(memory.peak)}")
            axes.set(xlim=(0, len(memory.samples)), ylim=(min(sizes) - margin, max(sizes) + margin))
            places = [place for place, _ in memory.marks]
            axes.set_xticks(places, [mark for _, mark in memory.marks], ha="left")
            axes.xaxis.grid(True, color=style.PREDICTED, linestyle=":")
            scale(axes.yaxis, "bytes", "held by one rank")
        panels[-1].set_xlabel("operators, in the order they ran (the memory axis is cut off below)")
    return picture


def explore_state(models: Mapping[str, Plan]) -> Live:
    """Model state at every stage against the number of ranks, for a choice of models."""
    names = style.STAGE_NAMES
    plans = {
        model: {d: [plan.but(stage=stage, world_size=d) for stage in range(4)] for d in _RANKS}
        for model, plan in models.items()
    }

    def draw(model: str, ranks: int) -> Picture:
        here, title = plans[model][ranks], f"Model state: {model}, d = {ranks:,}"
        with canvas(title, "computed", columns=2, height=4.0) as (picture, (left, right)):
            scale(left.xaxis, "number", "ranks, d", log=2)
            scale(left.yaxis, "bytes", "held by one rank", log=10)
            left.axvline(ranks, color=style.MUTED, linewidth=0.8)
            for stage, colour in enumerate(style.STAGES):
                sizes = [plans[model][d][stage].state_bytes for d in _RANKS]
                left.plot(_RANKS, sizes, _DASHES[stage], color=colour, label=names[stage])
                left.plot(ranks, here[stage].state_bytes, style.MARKERS[stage], color=colour)
            left.set_xticks(_RANKS[::2])
            left.legend(loc="lower left")
            capacity = here[0].job.memory
            draw_state(
                right,
                {name: plan.state for name, plan in zip(names, here, strict=True)},
                levels={f"one GPU, {format_bytes(capacity)}": capacity},
            )
            right.locator_params(axis="x", nbins=4)
        return picture

    return Live(draw, model=choice("model", list(models)), ranks=slider("ranks", _RANKS, 64))
