"""Grade the exercises, on cost as well as values."""

from dpcourse.course.grading.report import check, hint

__all__ = ["check", "hint"]
