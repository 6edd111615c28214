"""Figures for the limits of data parallelism."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dpcourse.course.figures import style
from dpcourse.course.figures.compare import draw_bars
from dpcourse.course.figures.style import Picture, Unit, canvas, scale
from dpcourse.planner import Plan
from dpcourse.quantities import format_count


def plot_predictions(plans: Sequence[Plan], runs: Sequence[Mapping[str, float]]) -> Picture:
    """Each stage's plan beside its run, whose keys are the plan's names for three figures."""
    panels: dict[str, tuple[Unit, str]] = {
        "wire_bytes": ("bytes", "sent in a step"),
        "state_bytes": ("bytes", "model state"),
        "step_seconds": ("seconds", "step time"),
    }
    names = [style.STAGE_NAMES[plan.job.stage] for plan in plans]
    title = "Paper against real ranks"
    with canvas(title, ["emulated", "computed"], columns=3, sharey=True) as (picture, all_axes):
        for axes, (key, (unit, label)) in zip(all_axes, panels.items(), strict=True):
            measured = {name: run[key] for name, run in zip(names, runs, strict=True)}
            predicted = {name: getattr(plan, key) for name, plan in zip(names, plans, strict=True)}
            draw_bars(axes, measured, predicted, unit=unit, label=label)
            axes.margins(x=0.36)
            axes.locator_params(axis="x", nbins=3)
    return picture


def plot_critical_batch(steps: Mapping[int, int], fewest_steps: float, critical: float) -> Picture:
    """Steps and tokens to reach one loss, by batch size, with the curve fitted to them."""
    low, high = min(steps), max(steps)
    sizes = [low * (high / low) ** (point / 50) for point in range(51)]
    title = "Past the critical batch, more tokens buy few steps"
    with canvas(title, ["measured", "computed"], columns=2, height=3.7) as (picture, panels):
        for power, axes in enumerate(panels):  # steps, then steps × batch
            label = ("steps", "tokens")[power]
            scale(axes.xaxis, "count", "tokens in a batch", log=2)
            scale(axes.yaxis, "count", f"{label} to reach the target", log=10)
            perfect = [fewest_steps * critical / size * size**power for size in sizes]
            fitted = [fewest_steps * (1 + critical / size) * size**power for size in sizes]
            measured = [count * size**power for size, count in steps.items()]
            axes.plot(list(steps), measured, "o", color=style.MEASURED, label="sweep", zorder=3)
            axes.plot(sizes, fitted, color=style.PREDICTED, label="fit")
            axes.plot(sizes, perfect, ":", color=style.MUTED, label="perfect scaling")
            knee = f"critical batch, {format_count(critical)}"
            axes.axvline(critical, color=style.WAITING, linewidth=1, dashes=(6, 3), label=knee)
            axes.set_xticks(list(steps)[::2])
    return picture


def plot_scaling(plans: Sequence[Plan]) -> Picture:
    """One job on more and more ranks: what a rank holds, and how it spends its time."""
    ranks = [plan.job.world_size for plan in plans]
    title = f"One batch of {format_count(plans[0].batch_tokens)} tokens, on more and more ranks"
    with canvas(title, "computed", columns=2, height=3.7) as (picture, (memory, time)):
        scale(memory.yaxis, "bytes", "held by one rank", log=10)
        scale(time.yaxis, "seconds", "one step", log=10)
        lines = [
            (memory, "state_bytes", "o-", style.OPTIMIZER, "model state"),
            (memory, "activation_bytes", "s-", style.ACTIVATIONS, "activations"),
            (time, "compute_seconds", "^-", style.COMPUTE, "compute"),
            (time, "comm_seconds", "v-", style.COMMUNICATION, "communication"),
            (time, "step_seconds", ":", style.INK, "whole step"),
        ]
        for axes, key, look, colour, label in lines:
            axes.plot(ranks, [getattr(p, key) for p in plans], look, color=colour, label=label)
        memory.axhline(plans[0].job.memory, color=style.INK, lw=1, ls="--", label="GPU memory")
        for axes in (memory, time):
            scale(axes.xaxis, "count", "data-parallel ranks", log=2)
            axes.set_xticks(ranks[::2])
    return picture
