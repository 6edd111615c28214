"""glibc's allocator, told to reuse what a step frees and to give back what is beyond that."""

from __future__ import annotations

from collections.abc import Mapping

_TUNABLES = {
    # Unmapping a step's buffers and faulting them in again costs a tenth of the step.
    "mmap_threshold": 32 * 2**20,
    "trim_threshold": 128 * 2**20,
    # Aligning a tensor leaves crumbs beside it. Cached, they keep its block from being reused.
    "tcache_count": 0,
    "mxfast": 0,
}


def with_tuned_allocator(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a new interpreter. Any allocator setting of the user's own wins."""
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in environment):
        return dict(environment)
    tunables = (f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())
    return {**environment, "GLIBC_TUNABLES": ":".join(tunables)}
