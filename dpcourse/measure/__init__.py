"""Meters for traffic, memory and time. Their results are plain data that a rank can return."""

from dpcourse.measure.clock import Span, Timeline, Timer, span, timeline, timer
from dpcourse.measure.storage import Memory, live_bytes, memory
from dpcourse.measure.wire import Traffic, traffic

__all__ = [
    "Memory",
    "Span",
    "Timeline",
    "Timer",
    "Traffic",
    "live_bytes",
    "memory",
    "span",
    "timeline",
    "timer",
    "traffic",
]
