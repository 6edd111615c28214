"""Sharded gradients, weights and optimizer state behave as whole tensors do, or say why not."""

import copy

import pytest
import torch
from safetensors.torch import save_file

import dpcourse as dp
from tests.launch.test_failures import failure
from tests.marks import slow_but_for
from tests.parallel.parity import Net, Recipe, adamw, sgd, wrapped


def moments_edited(job):
    job.train()
    for param in job.model.blocks.parameters():
        state = job.optimizer.state[param]
        assert state["exp_avg"].shape == param.shape
        state["exp_avg"].mul_(state["exp_avg"].abs() > state["exp_avg"].abs().max() / 2)
        job.seen.append(state["exp_avg_sq"].sum())
    kept = job.optimizer.state[job.model.last.weight]
    kept["exp_avg"] = torch.zeros_like(job.model.last.weight)
    del job.optimizer.state[job.model.first.bias]
    job.train([3, 4])
    job.seen += [kept["exp_avg"].norm(), kept["step"].cpu()]


def rewound_to_the_best(job):
    job.train()
    best = copy.deepcopy((job.model.state_dict(), job.optimizer.state_dict()))
    for _ in range(2):
        job.train([7, 8])
        job.model.load_state_dict(best[0])
        job.optimizer.load_state_dict(copy.deepcopy(best[1]))
    job.train([3])


def gradients_by_axis(job):
    job.backward(job.loss)
    grad = job.model.blocks[0].up.weight.grad
    job.seen += [grad.abs().sum(0), grad.norm(dim=1, keepdim=True), grad.amax(-1), grad.mean(0)]


def head_first():
    model = Net().requires_grad_(False)
    model.last.requires_grad_(True)
    return model


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def unfrozen_in_stages(job):
    job.train()
    job.model.blocks[2].up.requires_grad_(True)
    job.optimizer.add_param_group({"params": list(job.model.blocks[2].up.parameters()), "lr": 0.02})
    job.train([3, 4])
    job.optimizer = sgd(job.model.requires_grad_(True).parameters())
    job.train([5, 6])


class RateForEachTensor(torch.optim.Optimizer):
    def __init__(self, params):
        params = list(params)
        super().__init__(params, {"rates": [0.01 * index for index in range(len(params))]})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param, rate in zip(group["params"], group["rates"], strict=True):
                if param.grad is not None:
                    param.sub_(param.grad, alpha=rate)


RECIPES = {
    "moments_edited": Recipe(loop=moments_edited, optimizers=(adamw,)),
    "rewound_to_the_best": Recipe(loop=rewound_to_the_best, optimizers=(adamw,)),
    "gradients_by_axis": Recipe(loop=gradients_by_axis, optimizers=(sgd,)),
    "unfrozen_in_stages": Recipe(head_first, unfrozen_in_stages, trainable, optimizers=(adamw,)),
}


@pytest.mark.parametrize("name", slow_but_for(["moments_edited"], RECIPES))
def test_it_trains_as_in_one_process(name, device, ranks):
    RECIPES[name].check_in_turn(list(RECIPES).index(name), device, ranks)


def test_an_optimizer_with_a_list_beside_params_is_refused_by_that_lists_name():
    def work():
        for stage in (1, 2, 3):
            model = torch.nn.Linear(3, 3)
            with pytest.raises(dp.Unsupported, match=r'group\["rates"\]'):
                dp.parallelize(model, RateForEachTensor(model.parameters()), stage=stage)

    dp.run(work, world_size=2, device="cpu")


def rank_zero_alone(job, path):
    if dp.rank() == 0:
        torch.save({"optimizer": job.optimizer.state_dict()}, path)


def built_by_all_and_written_by_one(job, path):
    state = job.optimizer.state_dict()
    if dp.rank() == 0:
        torch.save(state, path)


def weights_by_torch(job, path):
    torch.save(job.model.state_dict(), path)


def weights_by_safetensors(job, path):
    save_file(job.model.state_dict(), path)


@pytest.mark.parametrize(
    ("save", "stage"),
    [(rank_zero_alone, 1), (built_by_all_and_written_by_one, 2), (weights_by_torch, 3),
     (weights_by_safetensors, 3)],
)  # fmt: skip
@pytest.mark.slow
def test_saving_one_shard_stops_the_job_and_names_dp_save(save, stage, tmp_path):
    def work():
        job = wrapped(stage, make_optimizer=adamw)
        job.train([0])
        save(job, tmp_path / "state")
        job.train([1])

    assert "dp.save" in failure(work, world_size=3).error_message


def test_one_rank_has_the_whole_state_and_may_save_it(tmp_path):
    def work():
        job = wrapped(3, make_optimizer=adamw)
        job.train()
        torch.save([job.model.state_dict(), job.optimizer.state_dict()], tmp_path / "state")

    dp.run(work, world_size=1, device="cpu")
    model, optimizer = Recipe().start(adamw, seed=1)
    for target, state in zip((model, optimizer), torch.load(tmp_path / "state"), strict=True):
        target.load_state_dict(state)
    assert optimizer.state[model.last.weight]["exp_avg"].shape == model.last.weight.shape
    expected, _ = Recipe().in_one_process(adamw, size=1)
    torch.testing.assert_close(dict(model.state_dict()), expected)
