"""Right answers that are written differently from the solutions. Bounds must admit them all."""

PRELUDE = """
import math, zlib
import torch
import torch.nn.functional as F
from torch import nn
import dpcourse as dp
from dpcourse.course.gpt import next_token_loss
"""

OTHER = {}

# All to one, merging each rank's count, mean and scatter in a single round.
OTHER["01_batch_statistics"] = """
def batch_statistics(x):
    comm, n = dp.communicator(), len(x)
    mean = x.sum(0) / max(n, 1)
    own = torch.cat([x.new_full((1,), n), mean, (x - mean).square().sum(0)])
    result = x.new_empty(2, x.shape[1])
    if comm.rank:
        comm.exchange(send=own, to=0)
        comm.exchange(recv=result, source=0)
        return result
    rows = own.repeat(comm.size, 1)
    for peer in range(1, comm.size):
        comm.exchange(recv=rows[peer], source=peer)
    counts, means, scatters = rows.split([1, len(mean), len(mean)], dim=1)
    result[0] = (counts * means).sum(0) / counts.sum()
    result[1] = (scatters + counts * (means - result[0]) ** 2).sum(0) / counts.sum()
    for peer in range(1, comm.size):
        comm.exchange(send=result, to=peer)
    return result
"""

# The last chunk takes the remainder, and the sums end on other ranks.
OTHER["02_uneven_ring"] = """
def ring_all_reduce(flat):
    comm = dp.communicator()
    r, d, size = comm.rank, comm.size, len(flat) // comm.size
    chunks = flat.split([size] * (d - 1) + [len(flat) - size * (d - 1)])
    for hop in range(2 * (d - 1)):
        target = chunks[(r - hop - 1) % d]
        inbox = target.clone()
        comm.exchange(send=chunks[(r - hop) % d], to=(r + 1) % d, recv=inbox, source=(r - 1) % d)
        target.add_(inbox) if hop < d - 1 else target.copy_(inbox)
"""

# Even and odd elements, which are strided, in a submitted job.
OTHER["02_two_way_ring"] = """
def two_way_all_reduce(flat):
    dp.communicator().submit(both_ways, flat).wait()

def both_ways(flat):
    comm = dp.communicator()
    r, d = comm.rank, comm.size
    rings = {-1: flat[0::2].chunk(d), 1: flat[1::2].chunk(d)}
    for hop in range(2 * (d - 1)):
        inboxes = [flat.new_empty(len(flat) // 2 // d) for _ in rings]
        comm.exchange(
            send=[rings[s][(r - s * hop) % d] for s in rings], to=[(r + s) % d for s in rings],
            recv=inboxes, source=[(r - s) % d for s in rings],
        )
        for s, inbox in zip(rings, inboxes):
            target = rings[s][(r - s * (hop + 1)) % d]
            target.copy_(inbox + target * (hop < d - 1))
"""

# Twice as many chunks, on a clock that all ranks share.
OTHER["02_ring_broadcast"] = """
def ring_broadcast(flat, root):
    comm = dp.communicator()
    d, chunks = comm.size, flat.chunk(2 * comm.size)
    place = (comm.rank - root) % d
    for tick in range(len(chunks) + d):
        out = [chunks[tick - place]] if place < d - 1 and 0 <= tick - place < len(chunks) else []
        i = tick - place + 1
        back = [chunks[i]] if place and 0 <= i < len(chunks) else []
        comm.exchange(send=out, to=[(comm.rank + 1) % d] * len(out),
                      recv=back, source=[(comm.rank - 1) % d] * len(back))
"""

# Loops, nearest partners first, and spare ranks folded into their neighbours.
OTHER["03_halving_doubling"] = """
def all_reduce(flat):
    comm = dp.communicator()
    r, p = comm.rank, 2 ** int(math.log2(comm.size))
    spare = list(range(1, 2 * (comm.size - p), 2))
    core = [rank for rank in range(comm.size) if rank not in spare]
    if r in spare:
        comm.exchange(send=flat, to=r - 1)
        return comm.exchange(recv=flat, source=r - 1)
    if r + 1 in spare:
        comm.exchange(recv=(inbox := flat.clone()), source=r + 1)
        flat += inbox
    me, part, steps = core.index(r), flat, []
    for bit in range(int(math.log2(p))):
        peer, halves, side = core[me ^ 1 << bit], part.chunk(2), me >> bit & 1
        part, given = halves[side], halves[1 - side]
        comm.exchange(send=given, to=peer, recv=(inbox := part.clone()), source=peer)
        steps.append((peer, part.add_(inbox), given))
    for peer, kept, given in reversed(steps):
        comm.exchange(send=kept, to=peer, recv=given, source=peer)
    if r + 1 in spare:
        comm.exchange(send=flat, to=r + 1)
"""

# A dtype at a time, packed from the front.
OTHER["04_bucket_assignment"] = """
def assign_buckets(parameters, cap):
    buckets = []
    for dtype in {p.dtype for p in parameters}:
        left = [i for i, p in enumerate(parameters) if p.dtype == dtype and p.requires_grad]
        while left:
            n = 1
            while n < len(left) and sum(parameters[i].nbytes for i in left[: n + 1]) <= cap:
                n += 1
            buckets.append(tuple(left[:n]))
            left = left[n:]
    return sorted(buckets, reverse=True)
"""

# Every tensor sharded by itself, with a copy of its weights.
OTHER["05_sharded_adam"] = """
def rows(tensor):
    d = dp.world_size()
    return F.pad(tensor.detach().flatten(), (0, -tensor.numel() % d)).view(d, -1)

class ShardedAdamW:
    def __init__(self, parameters, lr, betas, eps, weight_decay):
        self.settings, self.t = (lr, *betas, eps, weight_decay), 0
        own = [rows(p)[dp.rank()].clone() for p in parameters]
        self.state = [(p, w, w * 0, w * 0) for p, w in zip(parameters, own)]

    def step(self):
        lr, b1, b2, eps, decay = self.settings
        self.t += 1
        for p, w, m, v in self.state:
            dp.ring_reduce_scatter(g := w.clone(), rows(p.grad) / dp.world_size())
            m.mul_(b1).add_((1 - b1) * g)
            v.mul_(b2).add_((1 - b2) * g * g)
            w *= 1 - lr * decay * (p.dim() > 1)
            w -= lr * m / (1 - b1**self.t) / ((v / (1 - b2**self.t)).sqrt() + eps)
            dp.ring_all_gather(whole := rows(p).clone(), w)
            p.data = whole.flatten()[: p.numel()].view_as(p).clone()
"""

# Powers in FP32, with the replicated tensors on one rank, and a maximum by summing one-hots.
OTHER["06_global_norm"] = """
def global_norm(shards, replicated, p):
    own = shards + (replicated if dp.rank() == 0 else [])
    sizes = F.pad(torch.cat([t.float().abs().flatten() for t in own]), (0, 1))
    table = torch.zeros(dp.world_size(), device=dp.device())
    table[dp.rank()] = sizes.max() if p == math.inf else (sizes**p).sum()
    dp.ring_all_reduce(table)
    return table.max() if p == math.inf else table.sum() ** (1 / p)
"""

# The weights stay, and the activations travel.
OTHER["07_streamed_linear"] = """
def streamed_linear(x, shard):
    comm = dp.communicator()
    output = x.new_empty(len(x), comm.size, len(shard))
    for step in range(comm.size):
        ahead, behind = (comm.rank + step) % comm.size, (comm.rank - step) % comm.size
        comm.exchange(send=x, to=ahead, recv=(theirs := x.clone()), source=behind)
        comm.exchange(send=theirs @ shard.T, to=behind, recv=output[:, ahead], source=ahead)
    return output.flatten(1)
"""

# Two units ahead, with handles in dicts.
OTHER["08_backward_prefetch"] = """
def backward(units, gradient):
    comm, last = dp.communicator(), len(units) - 1
    gathers = {i: comm.submit(units[i].gather) for i in (last, last - 1)}
    reductions = []
    for i in range(last, -1, -1):
        if i >= 2:
            gathers[i - 2] = comm.submit(units[i - 2].gather)
        gradient, whole = units[i].backward(gathers.pop(i).wait(), gradient)
        reductions.append(comm.submit(lambda unit, g: unit.reduce(g), units[i], whole))
        if len(reductions) > 2:
            reductions.pop(0).wait()
    for handle in reductions:
        handle.wait()
    return gradient
"""

# A stable sort into a grid, and the all-reduce in its two halves.
OTHER["08_hybrid_groups"] = """
from torch.distributed import get_world_size

def hybrid_groups(hosts):
    grid = torch.tensor(sorted(range(len(hosts)), key=hosts.__getitem__)).view(len(set(hosts)), -1)
    return grid.tolist(), grid.T.tolist()

def hybrid_reduce(gradient, shard_group, replica_group):
    shard = gradient.chunk(get_world_size(shard_group))[0].clone()
    dp.ring_reduce_scatter(shard, gradient / get_world_size(), shard_group)
    piece = shard.chunk(replica_group.size())[0].clone()
    dp.ring_reduce_scatter(piece, shard, replica_group)
    dp.ring_all_gather(shard, piece, replica_group)
    return shard
"""

# Counted first, and reduced as one flat tensor.
OTHER["09_token_weighted_accumulation"] = """
def accumulate(model, micro_batches):
    batches, parameters = list(micro_batches), list(model.parameters())
    count = torch.tensor(sum(int((y >= 0).sum()) for _, y in batches), device=dp.device())
    dp.ring_all_reduce(count)
    flat = parameters[0].new_zeros(1 + sum(p.numel() for p in parameters))
    for x, y in batches:
        loss = next_token_loss(model(x), y, reduction="sum") / count
        parts = loss.detach(), *torch.autograd.grad(loss, parameters)
        flat += torch.cat([part.flatten() for part in parts])
    dp.ring_all_reduce(flat)
    for p, part in zip(parameters, flat[1:].split([p.numel() for p in parameters])):
        p.grad = part.view_as(p)
    return flat[0].item()
"""

# One all-to-all hop.
OTHER["09_bf16_reduce_scatter"] = """
def reduce_scatter(gradient):
    comm = dp.communicator()
    table, peers = torch.empty_like(gradient).view(comm.size, -1), list(range(comm.size))
    comm.exchange(send=list(gradient.view_as(table)), to=peers, recv=list(table), source=peers)
    return table.double().sum(0).float()
"""

# A checksum of the values as text, exchanged pair by pair.
OTHER["10_odd_replica"] = """
def odd_ranks(weights):
    comm = dp.communicator()
    own = torch.tensor(zlib.crc32(str([w.tolist() for w in weights]).encode()), device=dp.device())
    sums, peers = own.repeat(comm.size), list(range(comm.size))
    comm.exchange(send=[own] * comm.size, to=peers, recv=list(sums), source=peers)
    return (sums != sums.median()).nonzero().flatten().tolist()
"""

# An autograd function, on stretches of eight.
OTHER["11_recompute"] = """
class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stretch):
        ctx.stretch = stretch
        ctx.save_for_backward(x)
        return stretch(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.stretch(x).backward(gradient)
        return x.grad, None

def backpropagate(blocks, x, loss_of):
    x = x.clone().requires_grad_()
    for i in range(0, len(blocks), 8):
        x = Again.apply(x, nn.Sequential(*blocks[i : i + 8]))
    (loss_of(x) / dp.world_size()).backward()
    for block in blocks:
        for p in block.parameters():
            dp.ring_all_reduce(p.grad)
"""

# Masks over the positions, and a pair of ranks at a time.
OTHER["12_reshard_checkpoint"] = """
def reshard(shard, total, old, new):
    comm = dp.communicator()
    r, before, after = comm.rank, -(-total // old), -(-total // new)
    result = shard.new_zeros(after * (r < new))
    for step in range(comm.size):
        ahead, behind = (r + step) % comm.size, (r - step) % comm.size
        out = [i % before for i in range(total) if (i // before, i // after) == (r, ahead)]
        back = [i % after for i in range(total) if (i // before, i // after) == (behind, r)]
        inbox = shard.new_empty(len(back))
        comm.exchange(send=shard[out], to=ahead, recv=inbox, source=behind)
        result[back] = inbox
    return result
"""

# No hooks: parts are called on gathered weights, and run again in backward. AdamW is written out.
OTHER["12_zero3_capstone"] = """
def lap(rows, add):
    comm = dp.communicator()
    r, d = comm.rank, comm.size
    for hop in range(add, d - 1 + add):
        inbox, target = torch.empty_like(rows[0]), rows[(r - hop - 1) % d]
        comm.exchange(send=rows[(r - hop) % d], to=(r + 1) % d, recv=inbox, source=(r - 1) % d)
        target.add_(inbox) if add else target.copy_(inbox)
    return rows

def rows_of(flat):
    return F.pad(flat, (0, -len(flat) % dp.world_size())).view(dp.world_size(), -1)

class Part:
    def __init__(self, name, module):
        self.name, self.shapes = name, {n: p.shape for n, p in module.named_parameters()}
        flat = nn.utils.parameters_to_vector(module.parameters()).detach()
        self.w = rows_of(flat)[dp.rank()].clone()
        self.m, self.v, self.module = self.w * 0, self.w * 0, module.to("meta")

    def whole(self):
        return lap(self.w.repeat(dp.world_size(), 1), add=False).flatten()

    def named(self, flat):
        sizes = [shape.numel() for shape in self.shapes.values()]
        parts = flat[: sum(sizes)].split(sizes)
        return {n: part.view(shape) for (n, shape), part in zip(self.shapes.items(), parts)}

    def call(self, flat, x, tokens):
        def run(argument):
            return torch.func.functional_call(self.module, self.named(flat), (argument,))
        if self.name == "token_embedding":
            return x + run(tokens)
        if self.name == "position_embedding":
            return x + run(torch.arange(tokens.shape[1], device=x.device))
        return run(x)

class Zero3:
    def __init__(self, model, lr):
        names = ["token_embedding", "position_embedding"]
        names += [f"blocks.{i}" for i in range(len(model.blocks))] + ["norm", "head"]
        self.parts, self.lr, self.t = [Part(n, model.get_submodule(n)) for n in names], lr, 0

    def step(self, tokens, targets):
        self.t += 1
        xs = [self.parts[0].w.new_zeros(())]
        for part in self.parts:
            xs.append(part.call(part.whole(), xs[-1], tokens))
        logits = xs.pop().requires_grad_()
        loss = next_token_loss(logits, targets)
        (gradient,) = torch.autograd.grad(loss / dp.world_size(), logits)
        for part in reversed(self.parts):
            inputs = part.whole().requires_grad_(), xs.pop().requires_grad_()
            g, gradient = torch.autograd.grad(part.call(*inputs, tokens), inputs, gradient)
            g = lap(rows_of(g), add=True)[dp.rank()]
            m = part.m.lerp_(g, 0.1) / (1 - 0.9**self.t)
            v = part.v.lerp_(g * g, 0.001) / (1 - 0.999**self.t)
            part.w -= self.lr * (0.01 * part.w + m / (v.sqrt() + 1e-8))
        return loss.item()

    def full_state_dict(self):
        return {f"{p.name}.{n}": w for p in self.parts for n, w in p.named(p.whole()).items()}
"""
