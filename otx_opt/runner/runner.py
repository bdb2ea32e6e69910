"""The only training loop. Everything else attaches to it as a hook."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from otx_opt.data.loader import View
from otx_opt.errors import InputError, JobFailed
from otx_opt.search.job import Job


@dataclass
class Batch:
    images: torch.Tensor
    views: list[View]


@dataclass
class Augmentation:
    smallest_area: float = 0.6
    flip: bool = False
    rounds: int | None = None
    """If set, the same crops come again after this many epochs, so that a teacher's outputs can be reused."""


class Hook:
    def on_start(self, runner: "Runner") -> None:
        """Called before any checkpoint is loaded and before the optimizer exists."""

    def on_ready(self, runner: "Runner") -> None:
        """Called before the first step, also of a resumed run."""

    def before_step(self, runner: "Runner") -> None: ...

    def loss(self, runner: "Runner", batch: Batch, outputs: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return loss

    def after_step(self, runner: "Runner") -> None: ...

    def on_epoch_end(self, runner: "Runner") -> None:
        """Also called when time cuts the last epoch short."""

    def on_end(self, runner: "Runner") -> None: ...


class Runner:
    """Trains `job.network` until its epochs or its seconds run out, or a hook sets `should_stop`."""

    def __init__(self, job: Job, name: str, hooks: Sequence[Hook], epochs: int) -> None:
        if len(job.splits.train) < 2:
            raise InputError("Training needs at least two training images.")
        self.job = job
        self.name = name
        self.hooks = hooks
        self.batch_size = job.options.learning_parameters.batch_size
        self.augmentation = Augmentation(flip=job.options.learning_parameters.horizontal_flip)
        # Batch norm cannot train on one sample, so a last batch of one is dropped.
        self.steps_per_epoch = math.ceil((len(job.splits.train) - 1) / self.batch_size)
        self.total_steps = epochs * self.steps_per_epoch
        self.seconds_kept_back = 2 * job.gate.judging_seconds
        """For judging the result within the job's time limit."""
        self._seconds_allowed = math.inf
        self.frozen_batch_norm = False
        self.uses_labels = True
        self.should_stop = False
        self.step = 0
        self.seconds_used = 0.0
        self.memory: dict[str, Any] = {}
        """Where hooks keep what must survive a resume: tensors and plain data."""

    @property
    def module(self) -> nn.Module:
        return self.job.network.torch_module

    @property
    def epoch(self) -> int:
        """Epochs begun so far."""
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def position(self) -> float:
        """0-1 through the run, by steps or by time, whichever ends it first."""
        return min(1.0, max(self.step / self.total_steps, self.seconds_used / self._seconds_allowed))

    def run(self) -> None:
        for hook in self.hooks:
            hook.on_start(self)
        self.module.float()
        self.job.network.use_fast_layout()
        trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr=1e-4, weight_decay=0, fused=True)
        for hook in self.hooks:
            hook.on_ready(self)
        self._seconds_allowed = self.seconds_used + max(self.job.control.remaining - self.seconds_kept_back, 1e-3)
        while self.position < 1 and not self.should_stop:
            self._train_epoch()
        self.module.eval()
        for hook in self.hooks:
            hook.on_end(self)

    def batches(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        """An epoch's batches depend on nothing but the seed and the epoch, so a resumed run sees the same."""
        job, augmentation = self.job, self.augmentation
        order = np.random.default_rng([job.options.job.seed, epoch]).permutation(len(job.splits.train)).tolist()
        round_ = epoch % augmentation.rounds if augmentation.rounds else epoch
        for step in range(first_step, self.steps_per_epoch):
            views = [
                job.view(index, round_, augmentation.smallest_area, flip=augmentation.flip)
                for index in order[step * self.batch_size : (step + 1) * self.batch_size]
            ]
            yield Batch(job.network.render(views), views)

    def _train_epoch(self) -> None:
        self.module.train()
        for layer in self.module.modules():
            if self.frozen_batch_norm and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        started = time.monotonic() - self.seconds_used
        epoch, first_step = divmod(self.step, self.steps_per_epoch)
        for done, batch in enumerate(self.batches(epoch, first_step), first_step):
            self.job.control.step(f"Training {self.name}, epoch {epoch + 1}", done, self.steps_per_epoch)
            self._train_step(batch)
            self.seconds_used = time.monotonic() - started
            for hook in self.hooks:
                hook.after_step(self)
            if self.position >= 1 or self.should_stop:
                break
        self.module.eval()
        for hook in self.hooks:
            hook.on_epoch_end(self)
        self.seconds_used = time.monotonic() - started

    def _train_step(self, batch: Batch) -> None:
        for hook in self.hooks:
            hook.before_step(self)
        torch.manual_seed(self.job.options.job.seed * 1_000_003 + self.step)
        # Half precision stays off even inside a caller's autocast: its rounding would swamp the quantizers'.
        with torch.autocast("cpu", enabled=False):
            outputs = self.module(batch.images)
            loss = self._label_loss(batch, outputs) if self.uses_labels else outputs.new_zeros(())
            for hook in self.hooks:
                loss = hook.loss(self, batch, outputs, loss)
        if not torch.isfinite(loss):
            raise JobFailed(
                f"The loss became {loss.item()} at step {self.step + 1} of {self.name}. "
                "Lower learning_parameters.learning_rate."
            )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1

    def _label_loss(self, batch: Batch, outputs: torch.Tensor) -> torch.Tensor:
        problem, network = self.job.problem, self.job.network
        targets = [problem.target_in(view.item.target, view.region(network.preprocessing)) for view in batch.views]
        return problem.loss(network, outputs, targets)
