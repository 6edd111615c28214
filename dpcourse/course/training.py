"""Train the small GPT with the package's public calls: an ordinary loop, on every rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

import dpcourse as dp
from dpcourse.checkpoint.loading import read_extra
from dpcourse.checkpoint.model_state import ModelState
from dpcourse.checkpoint.together import from_each_rank
from dpcourse.course.gpt import GPT, Block, next_token_loss, sample
from dpcourse.course.text import Text, decode, encode

COMPUTE_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Recipe:
    """What a run trains, and how. Its losses do not depend on the stage or the number of ranks."""

    stage: int = 3
    steps: int = 200  # in all, counting those before a resume
    data: str | None = None
    encoding: str | None = None
    batch: int = 32  # sequences a step, over all ranks
    accumulate: int = 1
    lr: float = 5e-3
    clip: float = 1.0  # 0 is none
    precision: str = "fp32"
    seed: int = 0
    width: int = 64
    blocks: int = 4
    heads: int = 4
    context: int = 64
    dropout: float = 0.0

    def __post_init__(self) -> None:
        counts = ("steps", "batch", "accumulate", "width", "blocks", "heads", "context")
        rules = {name: (getattr(self, name) >= 1, "at least 1") for name in counts} | {
            "stage": (0 <= self.stage <= 3, "0, 1, 2 or 3"),
            "lr": (0 < self.lr <= 1e38, "a positive number that FP32 can hold"),
            "clip": (self.clip >= 0, "a norm, or 0 for no clipping"),
            "precision": (self.precision in COMPUTE_DTYPES, "fp32, bf16 or fp16"),
            "seed": (0 <= self.seed < 2**32, "from 0 to 2³² − 1"),
            "dropout": (0 <= self.dropout < 1, "from 0 to below 1"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be divided among {self.heads} heads")


@dataclass
class Report:
    """What one rank measured. Memory and traffic are those of the last step."""

    parameters: int
    losses: list[float]  # of each step, over all ranks' tokens
    skipped: int  # steps in which FP16 overflowed
    tokens_per_second: float  # of all ranks together
    state_bytes: int  # weights, gradients and optimizer state
    peak_bytes: int
    sent_bytes: int
    sent_is_computed: bool
    sample: str


class Trainer:
    def __init__(self, recipe: Recipe, text: Text, shard_size: int | None = None) -> None:
        self.recipe, self.text, self.step = recipe, text, 0
        self._last_saved = ""  # for the message, should the run diverge
        torch.manual_seed(recipe.seed)
        model = GPT(256, recipe.width, recipe.blocks, recipe.heads, recipe.context, recipe.dropout)
        model.to(dp.device())
        self.model, self.optimizer = dp.parallelize(
            model,
            torch.optim.AdamW(model.parameters(), lr=recipe.lr, betas=(0.9, 0.95)),
            stage=recipe.stage,
            units=[Block],
            shard_size=shard_size,
            compute_dtype=COMPUTE_DTYPES[recipe.precision],
        )
        self.scaler = torch.amp.GradScaler(dp.device().type, enabled=recipe.precision == "fp16")
        torch.manual_seed(recipe.seed + 1 + dp.rank())  # each rank drops out its own activations

    def take_step(self) -> float:
        """Return the loss. The gradients stay until the next step, so that they can be measured."""
        if not math.isfinite(loss := float(self.queue_step())):
            self.step -= 1  # the loss is that of the weights before this step
            raise self._divergence()
        return loss

    def queue_step(self) -> Tensor:
        """A whole step, in which the host need not wait for a GPU."""
        recipe = self.recipe
        self.optimizer.zero_grad()
        loss = dp.accumulate(
            self.model,
            self._micro_batches(),
            self._summed_loss,
            tokens=lambda batch: batch[1].numel(),
            scaler=self.scaler,
            non_blocking=True,
        )
        self.step += 1
        if recipe.clip:
            self.scaler.unscale_(self.optimizer)
            dp.clip_grad_norm_(self.model, recipe.clip)
        # Constant after the warm-up, so that a finished run can be extended.
        self.optimizer.param_groups[0]["lr"] = recipe.lr * min(1, self.step / _WARM_UP_STEPS)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    @torch.no_grad()
    def check_health(self) -> None:
        """Raise if the last step ruined the model. Its own loss, taken before, cannot tell."""
        self.model.eval()  # so that dropout draws nothing
        next_losses = [self._summed_loss(batch) for batch in self._micro_batches()]
        self.model.train()
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        weights = [entry.master for entry in ModelState(self.model).parameters.values()]
        tensors = [*next_losses, *state, *weights, *self.model.buffers()]
        if not all(from_each_rank(all(t.isfinite().all() for t in tensors), "checking the model")):
            raise self._divergence()

    def _divergence(self) -> FloatingPointError:
        kept = f". {self._last_saved}" if self._last_saved else ""
        return FloatingPointError(
            f"the run diverged in step {self.step}, after which the loss or the model's state is "
            f"not finite: lower lr{kept}"
        )

    def _micro_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's, for the next step."""
        recipe = self.recipe
        inputs, targets = self.text.batch(
            self.step,
            recipe.batch,
            recipe.context,
            rank=dp.rank(),
            world_size=dp.world_size(),
            seed=recipe.seed,
            device=dp.device(),
        )
        return zip(
            inputs.tensor_split(recipe.accumulate),
            targets.tensor_split(recipe.accumulate),
            strict=True,
        )

    def _summed_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return next_token_loss(self.model(inputs), targets, reduction="sum")

    def save(self, path: Path) -> None:
        scaler = self.scaler.state_dict()
        extra = {"step": self.step, "recipe": asdict(self.recipe), "scaler": scaler}
        dp.save(path, self.model, self.optimizer, extra | {"text": self.text.checksum})
        self._last_saved = f"{path} keeps step {self.step}"

    def load(self, path: Path) -> None:
        extra = dp.load(path, self.model, self.optimizer)
        self.step = extra["step"]  # which is also the place in the data
        self._last_saved = f"{path} keeps step {self.step}"
        if extra["scaler"]:
            self.scaler.load_state_dict(extra["scaler"])

    def write(self, length: int = 240) -> str:
        """The model's continuation of the text's first few characters."""
        prompt = encode(decode(self.text.tokens[:256]).lstrip()[:4] or " ").to(dp.device())
        with dp.gathered(self.model):
            return decode(sample(self.model, prompt, length, seed=self.recipe.seed))


def saved_run(path: Path) -> tuple[Recipe, int]:
    """The recipe of the run in a checkpoint, and the steps that it has taken."""
    extra = read_extra(path)
    try:
        return Recipe(**extra["recipe"]), extra["step"]
    except (LookupError, TypeError):
        raise ValueError(f"{path} is a checkpoint, but not one of `dpcourse train`") from None


def text_has_changed(path: Path, recipe: Recipe, text: Text) -> bool:
    """Whether the run in a checkpoint trained on another text. Some record only its name."""
    extra = read_extra(path)
    if "text" in extra:
        return bool(extra["text"] != text.checksum)
    return bool(extra["recipe"]["data"] != recipe.data)


def train(
    recipe: Recipe,
    text: Text,
    *,
    shard_size: int | None = None,
    resume: Path | None = None,
    save: Path | None = None,
    save_every: int | None = None,
    on_step: Callable[[int, float], None] = lambda step, loss: None,
) -> Report:
    """Train up to step `recipe.steps`. Every rank calls it."""
    baseline = dp.measure.live_bytes()  # the text
    trainer = Trainer(recipe, text, shard_size)
    if resume is not None:
        trainer.load(resume)
    if trainer.step >= recipe.steps:
        raise ValueError(f"{resume} has taken {trainer.step} steps already")
    losses, seconds, skipped = [], [], 0
    while trainer.step < recipe.steps:
        scale, is_last = trainer.scaler.get_scale(), trainer.step == recipe.steps - 1
        with ExitStack() as meters:
            if is_last:
                memory = meters.enter_context(dp.measure.memory())
                traffic = meters.enter_context(dp.measure.traffic())
            timer = meters.enter_context(dp.measure.timer())
            losses.append(trainer.take_step())
        seconds.append(timer.seconds)
        skipped += trainer.scaler.get_scale() < scale
        if is_last or (save and save_every and trainer.step % save_every == 0):
            trainer.check_health()
            if save is not None:
                trainer.save(save)
        on_step(trainer.step, losses[-1])

    timed = seconds[1:-1] or seconds[:1]  # the first step warms up, and the meter slows the last
    return Report(
        parameters=sum(param.numel() for param in trainer.model.parameters()),
        losses=losses,
        skipped=skipped,
        tokens_per_second=recipe.batch * recipe.context * len(timed) / sum(timed),
        state_bytes=memory.end - baseline,
        peak_bytes=memory.peak - baseline,
        sent_bytes=traffic.sent,
        sent_is_computed=traffic.computed,
        sample=trainer.write(),
    )
