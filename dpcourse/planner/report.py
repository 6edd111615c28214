"""A plan in words."""

from __future__ import annotations

from dpcourse.planner.costs import Costs
from dpcourse.quantities import format_bandwidth, format_bytes, format_count, format_duration


def report(costs: Costs, shape_assumed: bool) -> str:
    job = costs.job
    memory = {
        **costs.state,
        "= model state": costs.state_bytes,
        "buffers": costs.buffer_bytes,
        "activations": costs.activation_bytes,
        "= peak": costs.peak_bytes,
    }
    time = {
        "compute": costs.compute_seconds,
        "communication": costs.comm_seconds,
        "of it exposed": costs.exposed_seconds,
        "= step": costs.step_seconds,
    }
    sections = {
        "Memory of one rank": {name: format_bytes(size) for name, size in memory.items()},
        "Traffic of one rank, a step": {
            "sent": format_bytes(costs.wire_bytes),
            "of it between nodes": format_bytes(costs.slow_bytes),
            f"hops of one {'layer' if job.stage == 3 else 'bucket'}": f"{costs.hops:,}",
        },
        "Time": {name: format_duration(seconds) for name, seconds in time.items()}
        | {"tokens a second": format_count(costs.tokens_per_second)},
    }
    lines = ["Computed, not measured, for", *(f"  {line}" for line in _given(costs, shape_assumed))]
    for heading, rows in sections.items():
        lines += ["", heading, *(f"  {name:<20}{value:>10}" for name, value in rows.items())]
    return "\n".join([*lines, "", *verdict(costs)])


def verdict(costs: Costs) -> list[str]:
    """Whether the job fits, and a sentence for each wall that it hits."""
    peak, room = format_bytes(costs.peak_bytes), format_bytes(costs.job.memory)
    largest = "activations" if costs.activation_bytes > costs.state_bytes else "model state"
    batch, critical = format_count(costs.batch_tokens), format_count(costs.job.critical_batch or 0)
    walls = {
        "memory": f"It does not fit. Memory wall: {peak} in {room}, most of it {largest}.",
        "batch": f"Batch wall: {batch} tokens a step is past the critical {critical}.",
        "communication": f"Communication wall: {costs.exposed_share:.0%} of the step is waiting.",
    }
    fits = [f"It fits: {peak} of {room}."] if costs.fits else []
    clear = [f"No wall is hit: {costs.exposed_share:.0%} of the step is waiting."]
    return fits + ([walls[wall] for wall in costs.walls] or clear)


def _given(costs: Costs, shape_assumed: bool) -> list[str]:
    job = costs.job
    model = f"{format_count(job.params)} parameters, {job.layers} layers of width {job.width}"
    model += " (shape assumed)" * shape_assumed
    model += f", cut {job.tensor_parallel} ways" * (job.tensor_parallel > 1)
    layout = f"stage {job.stage} on {job.world_size:,} rank{'s' * (job.world_size > 1)}"
    layout += f", sharded within {job.shard_size}" * bool(
        job.stage and job.shard_size < job.world_size
    )
    layout += f", {job.micro_batches} × {job.tokens:,} tokens each"
    gpu = f"{format_bytes(job.memory)} and {job.flops / 1e12:,.4g} TFLOP/s a GPU"
    link = f"{format_bandwidth(job.bandwidth)} and {format_duration(job.latency)} a hop"
    if job.node_size > 1:
        inside = format_bandwidth(job.inside_bandwidth)
        link += f" between nodes, {inside} inside a node of {job.node_size}"
    return [model, layout, f"{gpu}, used at {job.mfu:.0%}", link]
