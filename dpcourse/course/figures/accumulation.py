"""The figure for accumulation: one step of k micro-batches, at each stage."""

from __future__ import annotations

from collections.abc import Mapping

from dpcourse.course.figures import style
from dpcourse.course.figures.compare import draw_lines
from dpcourse.course.figures.style import Picture, scale
from dpcourse.course.figures.timelines import draw_timeline
from dpcourse.course.figures.tuning import three_panels
from dpcourse.measure import Timeline
from dpcourse.quantities import format_bytes

Setting = tuple[int, int]  # the stage, and the number of micro-batches


def plot_accumulation(
    timelines: Mapping[Setting, Timeline], sent: Mapping[Setting, int], stage: int, k: int
) -> Picture:
    """One setting's step, above the traffic and waiting of all, among which it is ringed."""
    title = f"{style.STAGE_NAMES[stage]}, k = {k}: {format_bytes(sent[stage, k])} sent"
    stages, ks = (sorted(set(values)) for values in zip(*timelines, strict=True))
    shares = {setting: each.exposed / each.seconds for setting, each in timelines.items()}
    with three_panels(title, height=5.1) as (picture, (top, traffic, waiting)):
        draw_timeline(top, timelines[stage, k], until=max(t.seconds for t in timelines.values()))
        scale(traffic.yaxis, "bytes", "sent in a step")
        scale(waiting.yaxis, "percent", "exposed share of the step")
        for axes, values in ((traffic, sent), (waiting, shares)):
            scale(axes.xaxis, "number", "micro-batches, k")
            series = {style.STAGE_NAMES[s]: [values[s, each] for each in ks] for s in stages}
            draw_lines(axes, ks, series)
            axes.plot(k, values[stage, k], "o", ms=13, mfc="none", mec=style.INK, clip_on=False)
    return picture
