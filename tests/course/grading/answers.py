"""Grade answers that are made from a solution, never from the learner's own file."""

from dpcourse.course.folder import shipped
from dpcourse.course.grading.catalog import catalog
from dpcourse.course.grading.runner import first_failure


def solution(name):
    return (shipped() / "solutions" / f"{name}.py").read_text("utf-8")


def edited(name, *edits):
    """The solution with each old text replaced by the new one that follows it."""
    source = solution(name)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, f"{old!r} is no longer in solutions/{name}.py"
        source = source.replace(old, new)
    return source


def failure(name, source, seed=0):
    return first_failure(catalog()[name], source.encode(), f"/exercises/{name}.py", seed)
