"""Run as a module, this fails unless every file in exercises/ is the starter that ships.

This is no test, because a learner's answers must not fail `make test`.
"""

import sys

from dpcourse.course.folder import shipped
from dpcourse.course.grading.derive import starter


def out_of_date() -> list[str]:
    stale = []
    for solution in sorted((shipped() / "solutions").glob("*.py")):
        path = shipped() / "exercises" / solution.name
        if not path.is_file() or path.read_text("utf-8") != starter(solution.read_text("utf-8")):
            stale.append(f"exercises/{solution.name} is not what its solution derives")
    return stale


if __name__ == "__main__":
    sys.exit("\n".join(out_of_date()) or 0)
