import os
import sys
from pathlib import Path

import pytest

import dpcourse as dp
from dpcourse.launch.allocator import with_tuned_allocator


@pytest.mark.skipif(sys.platform != "linux", reason="reads the environment from /proc")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_a_rank_starts_with_the_tuned_allocator(start, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DPCOURSE_START", start)
    (at_start,) = dp.run(lambda: Path("/proc/self/environ").read_bytes(), world_size=1)
    assert b"glibc.malloc.tcache_count=0" in at_start


@pytest.mark.parametrize("own", [{"GLIBC_TUNABLES": ""}, {"MALLOC_ARENA_MAX": "2"}])
def test_the_users_own_setting_wins(own):
    assert with_tuned_allocator(own) == own
