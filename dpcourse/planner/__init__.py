"""Memory, traffic and time of a data-parallel job, in closed form. Nothing here is measured."""

from dpcourse.planner.planning import Plan, plan

__all__ = ["Plan", "plan"]
