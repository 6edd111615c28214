"""One training step of the same GPT under dpcourse, under its peers, and with no communication."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from dpcourse.comm.world import communicator, device, rank, world_size
from dpcourse.course.bench import deepspeed_peer
from dpcourse.course.gpt import GPT, Block, next_token_loss
from dpcourse.parallel.api import parallelize

CONTEXT = 64
_SHARD_ELEMENTS = 2**19  # few enough for the cache, as in a bucket
PYTORCH_NAMES = ("DDP", "ZeroRedundancyOptimizer", "FSDP2, no reshard", "FSDP2")

Step = Callable[[], object]
Wrapped = tuple[nn.Module, Callable[[Tensor], None]]  # a model, and what learns from its loss


@dataclass(frozen=True)
class Workload:
    blocks: int = 4
    width: int = 512
    tokens: int = 128  # on each rank
    unused_parameter: bool = False
    clips: bool = False  # with torch's own function, and decays only the matrices

    def __post_init__(self) -> None:
        if self.width % 8:
            raise ValueError(f"the width must be a multiple of 8, not {self.width}")
        if self.tokens > CONTEXT and self.tokens % CONTEXT:
            raise ValueError(f"tokens above {CONTEXT} must be a multiple of it, not {self.tokens}")

    def model(self) -> GPT:
        model = GPT(width=self.width, blocks=self.blocks, heads=8, context=CONTEXT)
        if self.unused_parameter:
            model.blocks[-1].register_parameter("spare", nn.Parameter(torch.zeros(self.width)))
        return model

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(param.numel() for param in self.model().parameters())

    def step(self, contender: str, stage: int) -> Step:
        """Build the model on this rank, and return what trains it for one step."""
        torch.manual_seed(0)
        model, learn = CONTENDERS[contender](self.model().to(device()), stage, self)
        torch.manual_seed(rank())
        length = min(self.tokens, CONTEXT)
        inputs, targets = torch.randint(256, (2, self.tokens // length, length)).to(device())
        return lambda: learn(next_token_loss(model(inputs), targets))


def contenders_at(stage: int, deepspeed: bool) -> list[str]:
    takes_part = {"dpcourse, overlap_step": stage > 0, "DeepSpeed": deepspeed and stage > 0}
    return [name for name in CONTENDERS if takes_part.get(name, True)]


def _groups(model: nn.Module, workload: Workload) -> list[dict[str, Any]]:
    if not workload.clips:
        return [{"params": list(model.parameters())}]
    return [
        {"params": [param for param in model.parameters() if param.dim() > 1]},
        {"params": [param for param in model.parameters() if param.dim() < 2], "weight_decay": 0.0},
    ]


def _ordinary_loop(model: nn.Module, optimizer: Optimizer, workload: Workload) -> Wrapped:
    def learn(loss: Tensor) -> None:
        loss.backward()
        if workload.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, learn


def _dpcourse(model: GPT, stage: int, workload: Workload, **options: Any) -> Wrapped:
    optimizer = AdamW(_groups(model, workload))
    return _ordinary_loop(*parallelize(model, optimizer, stage=stage, **options), workload)


def _pytorch(model: GPT, stage: int, workload: Workload) -> Wrapped:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if stage >= 2:
        mesh = DeviceMesh.from_group(communicator().group, device().type)
        for block in model.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)
        return _ordinary_loop(model, AdamW(_groups(model, workload)), workload)
    wrapped = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=workload.unused_parameter
    )
    if stage == 0:
        return _ordinary_loop(wrapped, AdamW(_groups(model, workload)), workload)
    groups = _groups(model, workload)
    sharded = ZeroRedundancyOptimizer(groups, AdamW, parameters_as_bucket_view=True)
    return _ordinary_loop(wrapped, sharded, workload)


def _no_communication(model: GPT, stage: int, workload: Workload) -> Wrapped:
    """The plain model, updating as many elements as a rank of this stage does.

    From stage 1 on they are flat tensors of their own, as cheap to update as a shard can be.
    """
    if stage == 0:
        return _ordinary_loop(model, AdamW(_groups(model, workload)), workload)
    params = list(model.parameters())
    share = sum(param.numel() for param in params) // world_size()
    shards = [each.clone() for each in torch.randn(share, device=device()).split(_SHARD_ELEMENTS)]
    for shard in shards:
        shard.grad = torch.randn_like(shard)
    optimizer = AdamW(shards)

    def learn(loss: Tensor) -> None:
        loss.backward()
        if workload.clips:
            nn.utils.clip_grad_norm_(shards, 1.0)
        optimizer.step()
        for param in params:
            param.grad = None

    return model, learn


CONTENDERS: dict[str, Callable[[GPT, int, Workload], Wrapped]] = {
    "dpcourse": partial(_dpcourse, units=[Block]),
    "dpcourse, overlap_step": partial(_dpcourse, units=[Block], overlap_step=True),
    "PyTorch": _pytorch,
    "DeepSpeed": lambda model, stage, _: deepspeed_peer.wrap(model, stage),
    "no communication": _no_communication,
}
