"""The models that people bring."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpcourse as dp
from tests.marks import slow_but_for
from tests.parallel.parity import WIDTH, Block, Net, Recipe, Training, batch

RECIPES = {}


def case(build=None, **settings):
    if build is None:
        return lambda build: case(build, **settings)
    RECIPES[build.__name__] = Recipe(build, **settings)
    return build


def pass_rank_and_step(job):
    for step in range(4):
        job.backward(lambda rank: job.model(batch(step, rank), rank, step).square().mean())
        job.step()


@case
def tied_within_and_across_units():
    model = Net()
    model.last.weight = model.first.weight
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].down.bias = model.blocks[1].norm.bias
    return model


@case
def one_block_listed_twice():
    model = Net()
    model.blocks.append(model.blocks[0])
    return model


@case
def frozen_and_integer_parameters():
    model = Net(depth=4)
    for part in (model.first, model.blocks[0], model.blocks[2], model.blocks[1].up.weight):
        part.requires_grad_(False)
    model.blocks[3].count = nn.Parameter(torch.randint(99, (5,)), requires_grad=False)
    return model


@case
def unused_by_all():
    model = Net()
    model.spare = Block()
    model.blocks[2].spare = nn.Linear(3, 3)
    return model


class Sometimes(Block):
    def __init__(self, width):
        super().__init__(width)
        self.extra = nn.Linear(width, width)

    def forward(self, x, extra):
        return super().forward(self.extra(x) if extra else x)


@case(loop=pass_rank_and_step)
class UsedOnSomeRanks(Net):
    def __init__(self):
        super().__init__(Sometimes)

    def forward(self, x, rank, step):
        x = self.first(x) if rank != 1 else x
        for index, block in enumerate(self.blocks):
            x = block(x, extra=rank == step + index)
        return self.last(x) if (rank + step) % 2 else x


@case(loop=pass_rank_and_step)
class UnitWhoseOutputSomeRanksDrop(Net):
    def forward(self, x, rank, step):
        outputs = [block(self.first(x)) for block in self.blocks]
        return self.last(outputs[(rank + step) % 3])


@case(loop=pass_rank_and_step)
class UnitsTwiceNeverAndOutOfOrder(Net):
    def forward(self, x, rank, step):
        for index in [[0, 1, 0], [2], [2, 1, 0, 0], []][step]:
            x = self.blocks[index](x)
        return self.last(x)


@case
class RegisteredBackwards(Net):
    def forward(self, x):
        x = self.last(x)
        for block in reversed(self.blocks):
            x = block(x)
        return self.first(x)


@case
class CheckpointedUnits(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)

    def forward(self, x):
        x = checkpoint(self.first, x, use_reentrant=False)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.last(x)


@case
class CheckpointOverSeveralUnits(Net):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@case
def checkpoint_inside_a_unit():
    class Inner(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    return Net(Inner)


@case(loop=lambda job: _checkpoint_whole(job))
def checkpoint_around_the_model():
    return Net()


def _checkpoint_whole(job):
    for step in range(2):
        job.backward(
            lambda rank: checkpoint(job.model, batch(step, rank), use_reentrant=False).norm()
        )
        job.step()


@dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


@case
class StructuredOutputs(Net):
    class Structured(Block):
        def forward(self, given):
            hidden = super().forward(given.hidden)
            return Output(hidden, {"pair": (hidden.sin(), None)})

    def __init__(self):
        super().__init__(self.Structured)

    def forward(self, x):
        output = Output(self.first(x), {})
        for block in self.blocks:
            output = block(output)
        return self.last(output.extras["pair"][0])


@case
class LossesThatLeaveByASideDoor(Net):
    class Router(Block):
        def forward(self, x):
            output = super().forward(x)
            self.penalty = self.up(x).square().mean() + self.down.weight.square().sum()
            return output

    def __init__(self):
        super().__init__(self.Router)

    def forward(self, x):
        return super().forward(x) + 0.01 * sum(block.penalty for block in self.blocks)


@case
class UnitReturningAViewOfItsWeight(Net):
    class Table(Block):
        def forward(self, x):
            return self.up.weight[: len(x)]

    def __init__(self):
        super().__init__()
        self.table = self.Table()

    def forward(self, x):
        rows = self.table(x)
        return super().forward(x * rows) * rows


@case
class InPlaceOnAUnitsOutput(Net):
    def forward(self, x):
        x = self.first(x.view(2, 2, WIDTH))
        for block in self.blocks:
            x = block.down(block.up(x).relu_()).relu_() + block(x).mul_(0.5)
        return x


@case
class OddParameters(Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))
        self.nothing = nn.Parameter(torch.randn(0, 3))
        self.transposed = nn.Parameter(torch.randn(5, WIDTH).t())
        self.gapped = nn.Parameter(torch.randn(2 * WIDTH)[::2])
        self.conv = nn.Conv2d(3, 3, 2, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = super().forward(x * self.gapped) * self.scale + self.nothing.sum()
        return (
            self.conv(x.view(2, 3, 2, 2)).mean() + 0.1 * x @ self.transposed.t().view(5, WIDTH).t()
        )


@case
class FewerElementsThanRanks(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1))

    def forward(self, x):
        return x * self.weight


@case(tolerance=1e-5)
class MixedDtypes(Net):
    def __init__(self):
        super().__init__()
        self.last.float()

    def forward(self, x):
        return self.last(self.blocks[0](self.first(x)).float())


@case(options={"units": [nn.Linear, nn.TransformerEncoderLayer]})
def attention_reads_a_childs_weights():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


@case(options={"units": [nn.LSTM, nn.Embedding]})
class RecurrentWithATiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2)

    def forward(self, x):
        hidden, _ = self.lstm(self.embed((x.abs() * 4).long().clamp(max=8)))
        return F.linear(hidden, self.embed.weight)


@case
def parametrized_weights():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.blocks[0].up)
    nn.utils.parametrizations.orthogonal(model.last)
    return model


@case
def custom_autograd_functions():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, ignored):
            ctx.save_for_backward(x)
            ctx.weight = weight
            return x @ weight.t()

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.weight, grad.t() @ ctx.saved_tensors[0], None

    class Custom(Block):
        def forward(self, x):
            return self.down(Product.apply(x, self.up.weight, self.up.bias).tanh())

    return Net(Custom)


@case
class DifferentiatesInsideForward(Net):
    def forward(self, x):
        x = x.clone().requires_grad_()
        (force,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return self.blocks[1](force)


@case(loop=lambda job: _through_methods(job))
def parts_called_from_outside():
    model = Net()
    model.encode = lambda x: model.blocks[0](model.first(x))
    return model


def _through_methods(job):
    model = job.model
    for step in range(3):
        job.backward(
            lambda rank: model.last(model.blocks[2](model.encode(batch(step, rank)))).norm()
        )
        job.step()


@case(loop=lambda job: (job.model.eval(), Training.train(job)))
def buffers_start_from_rank_zero():
    model = Net()
    model.first = nn.BatchNorm1d(WIDTH)
    model.first.running_mean.normal_()
    model.register_buffer("mask", torch.rand(3) > 0.5)
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    return model


@case
class MomentumCopyEditedInForward(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].requires_grad_(False)

    def forward(self, x):
        if self.edits:
            for own, other in zip(self.blocks[2].parameters(), self.blocks[0].parameters()):  # noqa: B905
                own.data = 0.9 * own.data + 0.1 * other.data
            self.last.weight.data.clamp_(-0.3, 0.3)
        self.edits = False
        return super().forward(x)

    edits = True


@case(stages=(0, 3))
def sparse_buffer_and_raw_sends_inside_a_unit():
    class Halo(Block):
        def forward(self, x):
            if dist.is_initialized() and (size := dist.get_world_size()) > 1:
                incoming, rank = x.new_empty(3), dist.get_rank()
                send = dist.P2POp(dist.isend, x.new_ones(3), (rank + 1) % size)
                receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % size)
                for work in dist.batch_isend_irecv([send, receive]):
                    work.wait()
                x = x * incoming.mean()
            return super().forward(x)

    model = Net(Halo)
    if dp.device().type != "hostgpu":  # which has no sparse tensors
        model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
    return model


@pytest.mark.parametrize("name", slow_but_for(["UsedOnSomeRanks"], RECIPES))
def test_model_trains_as_in_one_process(name, device, ranks):
    if device == "cuda":
        for each in RECIPES[name].with_each_kind_of_collectives():
            each.check(ranks(3), device)
    else:
        RECIPES[name].check_in_turn(list(RECIPES).index(name), device, ranks)
