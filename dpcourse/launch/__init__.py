"""Start ranks, supervise them and report their failures.

    caller ── fork server ── keeper (one a run) ── ranks ── their DataLoader workers

The caller's `Supervisor` talks to each rank directly. The keeper is there to end the ranks, which
it does as soon as its line to the caller closes, however that came about.
"""

from dpcourse.launch.group import init
from dpcourse.launch.local import run
from dpcourse.launch.report import RankError

__all__ = ["RankError", "init", "run"]
