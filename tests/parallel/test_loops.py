"""The training loops that people bring."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import dpcourse as dp
from dpcourse import _torch
from dpcourse.comm.world import accelerator
from tests.marks import slow_but_for
from tests.parallel.parity import STAGES, WIDTH, Block, Net, Recipe, adamw, batch, sgd, wrapped

RECIPES = {}


def case(loop=None, **settings):
    if loop is None:
        return lambda loop: case(loop, **settings)
    RECIPES[loop.__name__] = Recipe(loop=loop, **settings)
    return loop


@case
def several_forwards_before_one_backward(job):
    def loss(step, rank):
        first = job.loss(step, rank)
        with torch.no_grad():
            target = job.model(batch(7, rank))
        with torch.inference_mode():
            job.model(batch(8, rank))
        job.loss(9, rank)  # never reaches backward
        return first + (job.model(job.model(batch(step, rank))) - target).square().mean()

    for step in range(3):
        job.backward(partial(loss, step))
        job.step()


@case
def several_backwards_through_retained_graphs(job):
    for step in range(2):
        first = {rank: job.loss(step, rank) for rank in job.ranks}
        second = {rank: job.loss(step, rank, 1) for rank in job.ranks}
        for rank in job.ranks:
            (first[rank] / len(job.ranks)).backward(retain_graph=True)
        job.backward(second.get)
        job.backward(first.get)
        job.step()


def _each(action):
    return lambda job: [action(p) for p in job.model.parameters() if p.grad is not None]


CLEARINGS = [
    lambda job: job.model.zero_grad(),
    lambda job: job.model.zero_grad(set_to_none=False),
    lambda job: job.optimizer.zero_grad(set_to_none=False),
    lambda job: job.model.blocks[1].zero_grad(),
    lambda job: None,
    lambda job: [setattr(p, "grad", None) for p in job.optimizer.param_groups[0]["params"]],
    _each(lambda p: p.grad.zero_()),
    _each(lambda p: p.grad.data.zero_()),
    _each(lambda p: p.grad.detach_().fill_(0)),
    _each(lambda p: p.grad.mul_(0.5)),
    _each(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    _each(lambda p: setattr(p, "grad", torch.zeros_like(p.grad))),
    _each(lambda p: delattr(p, "grad")),
    lambda job: torch._foreach_zero_([p.grad for p in job.model.parameters()]),
]


@case
def every_way_of_clearing(job):
    for step, clear in enumerate(CLEARINGS):
        job.backward(lambda rank: job.loss(step, rank))
        job.optimizer.step()
        clear(job)
        job.optimizer.step()  # on zeros it decays; on None it does nothing
        with job.no_sync():
            job.backward(lambda rank: job.loss(step, rank, 1))
        clear(job)


@case
def used_in_an_early_micro_batch_only(job):
    for step in range(3):
        with job.no_sync():
            job.backward(lambda rank: job.loss(step, rank))
        job.backward(lambda rank: job.model.blocks[step](batch(rank)).square().mean())
        job.step()


def _by_shape(model):
    return [
        {"params": [p for p in model.parameters() if p.dim() == 2]},
        {"params": [], "lr": 0.5},
        {"params": [p for p in model.blocks.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]


@case(groups=_by_shape)
def groups_and_a_scheduler(job):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(job.optimizer, [0.1, 0.2, 0.3], total_steps=6)
    for step in range(4):
        job.train([step])
        scheduler.step()
        job.seen.append([(g["lr"], len(g["params"])) for g in job.optimizer.param_groups])
    job.optimizer.add_param_group({"params": [job.model.last.bias], "lr": 0.01})
    job.train()


def _with_scheduler(params):
    optimizer = sgd(params)
    optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return optimizer


@case(optimizers=(_with_scheduler,))
def scheduler_built_before_wrapping(job):
    for step in range(3):
        job.train([step])
        job.optimizer.scheduler.step()


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "calls": 0})
        for index, param in enumerate(self.param_groups[0]["params"]):
            param.lr_scale = 1 + index % 3

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                    p.sub_(mean.tanh(), alpha=p.lr_scale * group["lr"] / group["calls"])


STOCK = ["Adam", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"]


@case(
    optimizers=(
        *(getattr(torch.optim, name) for name in STOCK),
        partial(torch.optim.AdamW, fused=True, amsgrad=True),
        partial(torch.optim.AdamW, foreach=True),
        partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
        Lion,
    )
)
def other_optimizers(job):
    job.train(range(2))


@case
def closures_and_step_hooks(job):
    job.optimizer.register_step_pre_hook(lambda *_: job.seen.append(1))
    job.optimizer.register_step_post_hook(lambda *_: job.seen.append(2))
    for step in range(2):
        job.optimizer.zero_grad()
        job.optimizer.step(lambda: job.backward(lambda rank: job.loss(step, rank)))


@case
def clipping(job):
    stock = partial(nn.utils.clip_grad_norm_, list(job.model.parameters()))
    for step, args in enumerate([(0.1,), (100,), (0.05, "inf"), (0.5, 1)]):
        for clip in (job.clip, stock, partial(stock, foreach=False)):
            job.backward(lambda rank: job.loss(step, rank))
            job.seen.append(clip(*args))
            nn.utils.clip_grad_value_(job.model.parameters(), 0.02)
            job.step()


@case
def gradients_from_autograd_grad(job):
    params = list(job.model.parameters())
    for step in range(2):
        loss = sum(job.loss(step, rank) for rank in job.ranks) / len(job.ranks)
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad
        job.step()


@case
def gradient_penalty(job):
    def loss(step, rank):
        x = batch(step, rank).requires_grad_()
        output = job.model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output.square().mean() + 0.1 * slope.square().mean()

    for step in range(2):
        job.backward(partial(loss, step))
        job.step()


@case
def freezing_for_a_while(job):
    job.train()
    job.model.blocks[1].requires_grad_(False)
    job.train()
    job.model.requires_grad_(True)
    job.train()


@case
def backward_for_some_parameters(job):
    for rank in job.ranks:
        (job.loss(rank) / len(job.ranks)).backward(inputs=list(job.model.blocks[1].parameters()))
    job.step()
    job.train()


@case
def reading_and_editing_weights(job):
    job.train()
    with job.gathered():
        job.seen.append(job.model.blocks[0].up.weight.detach().clone())
        job.model.last.weight.data.mul_(0.5)
        torch.manual_seed(dp.rank())  # rank 0's edit must win
        with torch.no_grad():
            job.model.blocks[1].down.bias.copy_(torch.randn(WIDTH))
            for _ in range(dp.rank()):
                job.model(batch(0))
    job.train()


@case
def penalty_on_gathered_weights(job):
    def loss(rank):
        with job.gathered():
            penalty = sum(param.square().sum() for param in job.model.parameters())
        return job.loss(rank) + 0.01 * penalty

    for _ in range(2):
        job.backward(loss)
        job.model.to(dp.device()).double()
        job.step()


def _already_stepped(params):
    optimizer = adamw(params := list(params))
    for param in params:
        param.grad = torch.randn(param.shape, dtype=param.dtype).to(param.device)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@case(optimizers=(_already_stepped,))
def optimizer_with_state_before_wrapping(job):
    job.train()


@case
def training_while_gathered(job):
    with job.gathered():
        job.train()
    job.train()


@case
def loading_after_wrapping(job):
    job.train()
    job.loss(0)  # leaves some weights gathered
    other, _ = Recipe().start(sgd, seed=99)
    job.model.load_state_dict(other.state_dict())
    job.train()
    job.model.blocks[0].load_state_dict(other.blocks[2].state_dict())
    job.train()


@case
def optimizer_state_dict_round_trip(job):
    job.train()
    saved = copy.deepcopy(job.optimizer.state_dict())
    job.train()
    job.optimizer.load_state_dict(saved)
    plain, optimizer = Recipe().start(sgd if "momentum" in job.optimizer.defaults else adamw, 5)
    job.train()
    plain(batch(0)).sum().backward()
    optimizer.step()
    job.optimizer.load_state_dict(optimizer.state_dict())
    job.train()


@case
def printing_at_any_moment(job):
    def show(*_):
        for param in job.model.parameters():
            # DDP's `.grad` may be in flight. Printing it is harmless, but is a race all the same.
            races = job.stage == 0 and _torch.in_backward() and accelerator().has_streams
            assert f"{job.model} {param} {param!r} {races or param.grad} {param.shape}"

    job.model.blocks[1].register_forward_hook(show)
    job.model.blocks[1].register_full_backward_hook(show)
    job.optimizer.register_step_post_hook(show)
    show()
    job.train([0])


@case(stages=(0, 1, 2))
def evaluation_on_rank_zero_alone(job):
    job.train()
    if dp.rank() == 0:
        job.loss(0)
        with torch.no_grad():
            job.loss(1)
        job.model.state_dict()
    job.train()


@case(stages=(0, 1, 2))
def weights_used_and_changed_outside_forward(job):
    params = list(job.model.parameters())
    for step in range(3):
        job.backward(lambda rank: job.loss(step, rank) + 0.01 * sum(p.abs().sum() for p in params))
        job.step()
        params[0].data.clamp_(-0.2, 0.2)
        params[2].data = params[2].data * 0.9


@case(stages=(0,))
def gradients_kept_after_clearing(job):
    job.backward(job.loss)
    kept = [param.grad for param in job.model.parameters()]
    job.model.zero_grad()
    job.backward(lambda rank: job.loss(rank, 1))
    for param, old in zip(job.model.parameters(), kept, strict=True):
        param.grad = param.grad - 0.5 * old
    job.step()


@case
def recovering_from_a_failed_backward(job):
    def fail(*_):
        raise MemoryError

    hook = job.model.blocks[1].register_full_backward_hook(fail)
    with pytest.raises(MemoryError):
        job.backward(job.loss)
    hook.remove()
    job.model.zero_grad()
    job.train()


@case
def unequal_tokens_and_micro_batches(job):
    def rows(step, rank):
        return [[3, 1, 2], [0], [4, 0]][(rank + step) % 3]

    def summed_loss(x):
        return job.model(x).square().sum()

    for step in range(3):
        batches = [batch(step, r, n, rows=n) for r in job.ranks for n in rows(step, r)]
        if job.alone:
            loss = summed_loss(torch.cat(batches)) / sum(map(len, batches))
            loss.backward()
            job.seen.append(loss.item())
        else:
            job.seen.append(dp.accumulate(job.model, batches, summed_loss, tokens=len))
        job.step()


@case
def accumulating_without_blocking(job):
    def summed_loss(x):
        return job.model(x).square().sum()

    for step in range(2):
        batches = [batch(step, r, n, rows=n + r) for r in job.ranks for n in (0, 2)]
        if job.alone:
            (loss := summed_loss(torch.cat(batches)) / sum(map(len, batches))).backward()
        else:
            loss = dp.accumulate(job.model, batches, summed_loss, tokens=len, non_blocking=True)
        job.seen.append(loss.detach().cpu())
        job.step()


@case
def compiled(job):
    model = job.model
    job.model = torch.compile(model, backend="eager")
    job.train(range(2))
    job.backward(job.loss)
    job.seen.append(job.clip(1.0))
    job.model = model


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", slow_but_for(["closures_and_step_hooks"], RECIPES))
def test_loop_trains_as_in_one_process(name, device, ranks):
    RECIPES[name].check_in_turn(list(RECIPES).index(name), device, ranks)


def test_the_model_keeps_its_class_names_and_attributes():
    def work():
        for stage in STAGES:
            model = Net()
            names, optimizer = [n for n, _ in model.named_parameters()], sgd(model.parameters())
            model.describe = lambda: "mine"
            assert dp.parallelize(model, optimizer, stage=stage) == (model, optimizer)
            assert type(model) is Net and isinstance(model.blocks[0], Block)
            assert [name for name, _ in model.named_parameters()] == names
            assert model.describe() == "mine" and model.last.weight.shape == (WIDTH, WIDTH)

    dp.run(work, world_size=3, device="cpu")


def test_check_replicas_names_a_weight_that_drifted():
    def work():
        for stage, shard_size in [(0, None), (1, None), (2, None), (3, 2)]:
            model = wrapped(stage, shard_size=shard_size).model
            dp.check_replicas(model)
            if dp.rank() == 3:
                model.last.load_state_dict({"weight": torch.ones(WIDTH, WIDTH)}, strict=False)
            with pytest.raises(RuntimeError, match=r"different values of last\.weight\. "):
                dp.check_replicas(model)

    dp.run(work, world_size=4, device="cpu")
