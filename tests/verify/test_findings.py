"""A bug is planted in a correct script, and must be found with its cause and its line."""

import pytest

from dpcourse.verify import verify
from dpcourse.verify.source import text_of
from tests.verify.edits import (
    AUGMENTED,
    CONTRASTIVE,
    LOADER,
    LOSS,
    NO_OPTIMIZER,
    SET_EPOCH,
    STREAM,
    UPDATE,
)

pytestmark = pytest.mark.slow

DIVIDE, CLIP = "parameter.grad /= world", "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
BACKWARD = "        loss.backward()\n"
BY_SHARD = """shards = [p.grad.to_local() for p in model.parameters()]
    torch._foreach_mul_(shards, 0.1 / nn.utils.get_total_norm(shards))"""
PLAIN_GATHER = """parts = [torch.empty_like(output) for _ in range(world)]
        dist.all_gather(parts, output)
        parts[rank] = output"""
RARE_LOG = "        if rank == 0 and epoch == {}:\n            dist.all_reduce(loss.detach())\n"

# Words of the cause: (part of the line, the script, its edits).
# fmt: off
BUGS = {
    "goes around DDP": ("model.module(", "ddp", "model(batch", "model.module(batch"),
    "last micro-batch runs under no_sync": (
        "backward", "ddp", "number == len(group)", "number == ACCUMULATE",
        "2, 84", "2, 4004"),  # the remainder of an epoch that is too long to watch whole
    "mean of means": (
        "backward", "ddp", "loss * world / tokens", "loss / (batch[:, 1:] > 0).sum() / len(group)"),
    "never reach the update": (
        "step()", "ddp", "(loss * world", "optimizer.zero_grad()\n                (loss * world"),
    "same shuffle": ("iter(loader)", "ddp", "sampler.set_epoch(epoch)", "next(iter(loader))"),
    "draw the same noise": ("model(", "ddp", "manual_seed(1 + rank)", "manual_seed(1)"),
    "different learning rates": (
        "scheduler.step()", "ddp", "    scheduler.step()", "    if rank == 0: scheduler.step()"),
    "0.weight is never averaged": (
        "DistributedDataParallel", "ddp", "model = nn", "net[0].requires_grad_(False)\nmodel = nn",
        "optimizer = ", "net.requires_grad_()\noptimizer = "),
    "summed, not averaged": ("all_reduce", "by_hand", *NO_OPTIMIZER, DIVIDE, ""),
    "start from different weights": (
        "model(", "by_hand", "model = ", "torch.manual_seed(rank)\nmodel = "),
    "before the ranks average": ("clip", "by_hand", BACKWARD, f"{BACKWARD}        {CLIP}\n"),
    "factors of their own": (
        "all_reduce", "by_hand", "loss.backward()",
        "loss.backward()\n        grads = [p.grad for p in model.parameters()]\n"
        "        torch._foreach_div_(grads, nn.utils.get_total_norm(grads))"),
    "may not have finished": (
        "async_op", "by_hand", "(parameter.grad)", "(parameter.grad, async_op=True)"),
    "train on the same samples": (
        "in loader", "by_hand", *AUGMENTED, SET_EPOCH, "",
        ", sampler=DistributedSampler(data)", ""),
    "samples overlap": ("in loader", "by_hand", "Sampler(data)", "Sampler(data, seed=9 * rank)"),
    "split the data differently": (
        "in loader", "by_hand", "loader = ",
        "seeded = torch.Generator().manual_seed(rank)\n"
        "data, _ = torch.utils.data.random_split(data, [0.5, 0.5], seeded)\nloader = "),
    "workers all yield": ("in loader", "by_hand", *STREAM, "2 * rank + worker", "rank"),
    "augment their samples": (
        "in loader", "by_hand", *AUGMENTED, "manual_seed(1 + rank)", "manual_seed(1)",
        " + 0.1 * torch.randn_like(x)", ""),
    "has no backward": (
        "dist.all_gather", "by_hand", *CONTRASTIVE, "parts = all_gather(output)", PLAIN_GATHER),
    "no gradient flows to other ranks": (
        "dist.all_gather", "by_hand", *CONTRASTIVE, "parts = all_gather(output)",
        PLAIN_GATHER.replace("parts, output", "parts, output.detach()")),
    "that others do not": ("loss.detach", "by_hand", UPDATE, UPDATE + RARE_LOG.format(1)),
    "will hang there": ("loss.detach", "by_hand", UPDATE, UPDATE + RARE_LOG.format(1000)),
    "different numbers of batches": (
        "in loader", "by_hand", SET_EPOCH, "",
        LOADER, "loader = DataLoader([data[i] for i in range(rank, 65, world)], 8)"),
    "skips a batch": (
        "in loader", "by_hand", "output =", "if y[0, 0] > 1: continue\n        output ="),
    "all zero": ("backward", "by_hand", LOSS, "loss = output[:, :1].log_softmax(1).mean()"),
    "scales its shard": ("step()", "fsdp", CLIP, BY_SHARD),
    "No gradient reaches": (
        "step()", "by_hand", "SGD(model.parameters()", "SGD(nn.Linear(1, 1).parameters()"),
    "never initialized": (
        "to_empty", "fsdp", "optimizer = ",
        "model.to_empty(device='cuda')[2].reset_parameters()\noptimizer = "),
    "never divided by their number": ("backward", "fsdp", "loss / micro_batches", "loss"),
    "twice": ("backward", "accelerated", "model(x), y))", "model(x), y) / 2)"),
    "divided by the world size": (
        "world_size()", "ours", "model(x), y)", "model(x), y) / dp.world_size()"),
}
# fmt: on


@pytest.mark.parametrize("cause", BUGS)
def test_a_planted_bug_is_found_with_its_cause_and_line(cause, script):
    line, *edited = BUGS[cause]
    seconds = 3 if cause == "samples overlap" else 1  # which shows only in a whole epoch
    report = verify(script(*edited), seconds=seconds)
    first, *others = report.findings.values()
    assert cause in first.cause and line in text_of(first.line), report
    assert all("because" in each.cause for each in others), report
    assert report.exit_code == 1 and report.error is None


def test_a_wrong_scale_is_named_at_an_odd_world_size(script):
    (finding,) = verify(script("by_hand", DIVIDE, ""), world_size=3).findings.values()
    assert "3 times too large" in finding.cause
