"""What the design cannot honour is refused on every rank, by name."""

import copy
import pickle

import pytest
import torch
from torch import nn

import dpcourse as dp
from tests.marks import slow_but_for
from tests.parallel.parity import STAGES, WIDTH, Block, Net, batch, sgd, wrapped

REFUSALS = {}


def refused(message, stages=STAGES, error=dp.Unsupported):
    def register(misuse):
        REFUSALS[misuse.__name__] = misuse, message, stages, error

    return register


def wrap(model, stage):
    return dp.parallelize(model, sgd(model.parameters()), stage=stage)


@refused("LBFGS needs all parameters at once", stages=(1, 2, 3))
def lbfgs(stage):
    wrapped(stage, make_optimizer=torch.optim.LBFGS)


@refused("weight has a sparse gradient")
def sparse_gradients(stage):
    model, _ = wrap(nn.Embedding(5, 3, sparse=True), stage)
    model(torch.tensor([1])).sum().backward()


@refused("max_norm")
def embedding_that_rewrites_itself(stage):
    wrap(nn.Embedding(5, 3, max_norm=1.0), stage)


@refused("weight is complex")
def complex_parameters(stage):
    wrap(nn.Linear(3, 3, dtype=torch.complex64), stage)


@refused("weight is lazy")
def lazy_parameters(stage):
    wrap(nn.LazyLinear(3), stage)


@refused("over the same memory", stages=(1, 2, 3))
def tied_through_data(stage):
    model = Net()
    model.last.weight.data = model.first.weight.data
    wrap(model, stage)


@refused("already wrapped")
def wrapping_twice(stage):
    dp.DDP(nn.Sequential(wrapped(stage).model.blocks[0]))


@refused(r"last\.weight was added or replaced")
def replacing_a_parameter(stage):
    job = wrapped(stage)
    job.model.last = nn.Linear(WIDTH, WIDTH).double()
    job.train()


@refused("was cast", stages=(0, 1, 2))
def casting_between_backward_and_the_step(stage):
    job = wrapped(stage)
    job.backward(job.loss)
    job.model.float()
    job.step()


@refused("first.weight was cast")
def casting_after_wrapping(stage):
    job = wrapped(stage)
    job.model.float()(batch(0).float()).sum().backward()
    job.step()


@refused("not one of this model's parameters")
def another_models_optimizer(stage):
    dp.parallelize(Net(), sgd(Net().parameters()), stage=stage)


@refused("not one of this model's parameters", stages=(0,))
def ddp_with_a_parameter_outside_the_model(stage):
    model, temperature = dp.DDP(Net().double()), nn.Parameter(torch.ones(()))
    (model(batch(0)).sum() * temperature).backward()
    sgd([*model.parameters(), temperature]).step()


@refused("SGD was built before the model was wrapped", stages=(1, 2, 3))
def an_optimizer_that_was_not_shown(stage):
    model = Net().double()
    optimizer = sgd(model.parameters())
    dp.parallelize(model, stage=stage)(batch(0)).sum().backward()
    optimizer.step()


@refused("sharded in different ways", stages=(1, 2, 3))
def one_optimizer_for_models_at_odds(stage):
    models = dp.DDP(Net()), dp.parallelize(Net(), stage=stage)
    sgd([param for model in models for param in model.parameters()]).step()


@refused("wrapped again, by DistributedDataParallel")
def a_second_wrapper(stage):
    nn.parallel.DistributedDataParallel(wrapped(stage).model)


@refused("different models")
def different_shapes(stage):
    wrap(Net(width=WIDTH + (dp.rank() == 1)), stage)


@refused("different models")
def different_depths(stage):
    wrap(Net(depth=2 + (dp.rank() == 2)), stage)


@refused("different models or settings")
def different_settings(stage):
    wrapped(stage, bucket_mb=dp.rank())


@refused("deep-copied", stages=STAGES)
def deep_copy(stage):
    copy.deepcopy(wrapped(stage).model)


@refused("pickled")
def pickling(stage):
    pickle.dumps(wrapped(stage).model)


@refused(r"last\.bias was (cast or )?resized")
def resizing_through_data(stage):
    job = wrapped(stage)
    with job.gathered():
        job.model.last.bias.data = job.model.last.bias.data[:1].clone()
    job.train()


@refused("is in dp.full_state_dict")
def full_state_dict_on_one_rank(stage):
    job = wrapped(stage)
    dp.full_state_dict(job.model) if dp.rank() == 0 else job.step()


@refused("dp.gathered", stages=(3,))
def penalty_outside_forward(stage):
    wrapped(stage).model.last.weight.square()


@refused("never reduced")
def stepping_after_no_sync(stage):
    job = wrapped(stage)
    with job.no_sync():
        job.backward(job.loss)
    job.step()


@refused("never reduced", stages=(0,))
def ddp_stepping_after_no_sync(stage):
    model = dp.DDP(Net().double())
    with model.no_sync():
        model(batch(0)).sum().backward()
    sgd(model.parameters()).step()


@refused("clipping would use")
def clipping_before_the_reduction(stage):
    job = wrapped(stage)
    with job.no_sync():
        job.backward(job.loss)
    job.clip(1.0)


@refused("during backward")
def stepping_inside_backward(stage):
    job = wrapped(stage)
    job.model.first.bias.register_post_accumulate_grad_hook(lambda _: job.step())
    job.backward(job.loss)


@refused("create_graph")
def differentiable_backward(stage):
    wrapped(stage).loss(0).backward(create_graph=True)


@refused(r"gradient of last\.bias is sharded", stages=(1, 2, 3))
def reading_a_sharded_gradient(stage):
    job = wrapped(stage)
    job.backward(job.loss)
    job.model.last.bias.grad.cumsum(0)


@refused("another rank's shard", stages=(1,))
def loading_another_layouts_optimizer_state(stage):
    wrapped(stage).optimizer.load_state_dict(wrapped(stage, bucket_mb=0).optimizer.state_dict())


@refused("modified by an inplace operation", error=RuntimeError)
def stepping_between_forward_and_backward(stage):
    job = wrapped(stage)
    stale = job.loss(0)
    job.train([0])
    stale.backward()


@refused(r"unit blocks\.\d", stages=(3,))
def unit_skipped_on_one_rank(stage):
    class Skipping(Net):
        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = x if (index, dp.rank()) == (1, 2) else block(x)
            return self.last(x)

    wrapped(stage, lambda: Skipping(depth=5)).train()


@refused("different settings, such as the learning rate")
def scheduler_fed_each_ranks_own_loss(stage):
    job = wrapped(stage)
    job.optimizer.param_groups[0]["lr"] *= 0.1 if dp.rank() == 1 else 1
    job.train()


@refused("optimizer.step")
def loss_that_touches_no_parameter_on_one_rank(stage):
    job = wrapped(stage, units=[])
    loss = job.loss(0)
    job.backward(lambda rank: torch.ones(1, requires_grad=True) if rank == 1 else loss)
    job.step()


@refused("load_state_dict gave the ranks different weights")
def loading_on_rank_zero_alone(stage):
    job = wrapped(stage)
    if dp.rank() == 0:
        job.model.load_state_dict(Net().state_dict())
    job.train()


@refused("in model")
def twin_models_in_different_orders(stage):
    first, second = wrapped(stage).model, wrapped(stage).model
    first, second = (second, first) if dp.rank() == 1 else (first, second)
    second(first(batch(0))).sum().backward()


@refused("already wrapped")
def two_models_that_share_a_parameter(stage):
    first, second = wrapped(stage).model, Net()
    second.last.bias = first.last.bias
    dp.DDP(second)


@refused("before they were averaged")
def stock_clipping_of_assigned_gradients(stage):
    job = wrapped(stage)
    params = list(job.model.parameters())
    for param, grad in zip(params, torch.autograd.grad(job.loss(dp.rank()), params), strict=True):
        param.grad = grad
    nn.utils.clip_grad_norm_(params, 0.01)
    job.step()


@refused("removed our hooks", stages=(0, 1, 2))
def casting_there_and_back(stage):
    job = wrapped(stage)
    job.model.float().double()
    job.train()


@refused("rank 1 has no micro-batch", error=ValueError)
def accumulating_nothing(stage):
    model = wrapped(stage).model
    dp.accumulate(model, [] if dp.rank() == 1 else [batch(0)], model, tokens=len)


@pytest.mark.parametrize("name", slow_but_for(["lbfgs", "unit_skipped_on_one_rank"], REFUSALS))
def test_refused_by_name(name):
    misuse, message, stages, error = REFUSALS[name]

    def work():
        for stage in stages:
            with pytest.raises(error, match=message):
                misuse(stage)

    dp.run(work, world_size=3, device="cpu")


def test_nonsense_settings_are_named_and_leave_the_model_usable():
    nonsense = {
        "stage": [4, "3", True],
        "bucket_mb": [-1, float("nan"), "25"],
        "units": [Block, [Block()], ["Block"], [nn.Conv2d]],
        "prefetch": [-1, 0.5],
        "shard_size": [0, 2],
        "compute_dtype": [torch.int8, "bf16"],
        "grad_dtype": [torch.bool],
        "collectives": ["tree"],
    }

    def work():
        model = Net()
        optimizer = sgd(model.parameters())
        for name, values in nonsense.items():
            for value in values:
                with pytest.raises(ValueError, match=f"^{name} "):
                    dp.parallelize(model, optimizer, **{name: value})
        dp.parallelize(model, optimizer)

    dp.run(work, world_size=3, device="cpu")


def test_outside_a_process_group_the_error_says_how_to_get_one():
    with pytest.raises(RuntimeError, match=r"dp\.run.*dp\.init"):
        dp.DDP(Net())
