"""What the ranks compare before any weight changes."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from dpcourse.comm.communicator import Communicator
from dpcourse.errors import Unsupported
from dpcourse.parallel.checks.agreement import checksum, disagreements


def check_same_step(optimizer: Optimizer, loads: list[int], comm: Communicator) -> None:
    """Equal gradients keep replicas equal only if every rank does the same with them.

    This is a step's one wait for its peers, and so also where all earlier headers are confirmed.
    """
    settings = [
        (key, value.tolist() if isinstance(value, Tensor) else value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, float | int | Tensor) or key == "betas"
    ]
    facts = [checksum(str(settings)), *loads]
    differing = disagreements(facts, comm, "optimizer.step")
    if 0 in differing:
        raise Unsupported(
            "ranks are about to step with different settings, such as the learning rate: step the "
            "scheduler on every rank, and give it a metric that is averaged over the ranks"
        )
    if differing:
        raise Unsupported(
            "load_state_dict gave the ranks different weights: load the same on every rank, or "
            "load on rank 0 inside `with dp.gathered(model):`"
        )
