"""The only training loop. Everything else attaches to it as a hook."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from otx_opt.data.loader import View
from otx_opt.errors import InputError, JobFailed
from otx_opt.job.job import Job
from otx_opt.job.teacher import Answers
from otx_opt.network.network import as_tensors
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.runner.averaging import start_average, swap_average, update_average
from otx_opt.runner.devices import Devices
from otx_opt.runner.hook import Hook
from otx_opt.runner.loop import Batch, Loop
from otx_opt.task.raw_outputs import all_of, one_or_all

_DEFAULT_RATES = {"adamw": 1e-4, "adam": 1e-4, "sgd": 1e-2}


@dataclass
class Augmentation:
    smallest_area: float = 0.6
    flip: bool = False
    rounds: int | None = None
    """If set, the same crops come again after this many epochs, so that a teacher's outputs can be reused."""


class Runner(Loop):
    """Trains `job.network` until its epochs or its seconds run out, or a hook sets `should_stop`."""

    def __init__(self, job: Job, name: str, hooks: Sequence[Hook], epochs: float) -> None:
        self.job, self.name, self.hooks = job, name, hooks
        self._options = options = job.options.learning_parameters
        self.devices = Devices(options)
        # Batch norm cannot train on one image, and every process needs one. A smaller last batch is dropped.
        self._fewest = max(2, self.devices.count)
        if min(len(job.data.splits.train), options.images_per_batch) < self._fewest:
            raise InputError(f"Training needs at least {self._fewest} training images, and a batch size to match.")
        self.batch_size = options.images_per_batch * options.gradient_accumulation
        """Images per optimizer step."""
        available = math.ceil((len(job.data.splits.train) - self._fewest + 1) / self.batch_size)
        if (limit := job.terms.run_config.steps_per_epoch or available) > available:
            raise InputError(f"runconfig.steps_per_epoch is {limit}, but the training data makes only {available}.")
        super().__init__(limit)
        self.total_steps = math.ceil(epochs * self.steps_per_epoch)
        self.augmentation = Augmentation(flip=options.horizontal_flip)
        self.seconds_kept_back = 2 * job.control.judging_seconds
        """For judging the result within the job's time limit."""
        self.optimizer_name: str = options.optimizer or "adamw"
        self.uses_labels = True
        self.learns_ranges = False
        """Of the quantizers."""
        self.ends_in_order = self.devices.count > 1
        """The time limit then ends the run after a step, and never interrupts a hook."""
        self.should_stop = False
        self.seconds_used = 0.0
        self.last_loss = math.nan
        self._seconds_allowed = math.inf
        self._replica: nn.Module | None = None
        self._is_paused = False

    @property
    def module(self) -> nn.Module:
        return self.job.network.module

    @property
    def is_main(self) -> bool:
        return self.devices.index == 0

    @property
    def epoch(self) -> int:
        """Epochs begun so far."""
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def position(self) -> float:
        """0-1 through the run, by steps or by time, whichever ends it first."""
        return min(
            1.0, max(self.step / self.total_steps if self.total_steps else 1, self.seconds_used / self._seconds_allowed)
        )

    @property
    def ends_epoch(self) -> bool:
        """After a step: whether `on_epoch_end` comes next."""
        return self.step % self.steps_per_epoch == 0 or self.position >= 1 or self.should_stop

    def run(self) -> None:
        enforces_limit = self.job.control.enforces_limit
        try:
            self._prepare()
            while not self._has_ended():
                self._train_epoch()
            self.swap_average()
            self.memory.pop("average", None)
            self._set_training(False)
            for hook in self.hooks if self.is_main else ():
                hook.on_end(self)
        finally:
            self.job.control.enforces_limit = enforces_limit
            self.module.cpu().eval()
            for hook in self.hooks:
                hook.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, the module is as it would be exported: on the CPU, in eval mode, and averaged."""
        if self._is_paused:
            yield
            return
        self._is_paused = True
        self._set_training(False)
        self.swap_average()
        yield
        self.swap_average()
        self._set_training(True)
        self._is_paused = False

    def swap_average(self) -> None:
        if "average" in self.memory:
            swap_average(self.memory["average"], self.module)
            self.apply_masks()  # the last may be newer than the average

    def views(self, epoch: int, first_step: int = 0) -> Iterator[list[View]]:
        """An epoch's steps depend on nothing but the seed and the epoch, so a resumed run sees the same."""
        job, augmentation = self.job, self.augmentation
        order = np.random.default_rng([job.options.job.seed, epoch]).permutation(len(job.data.splits.train)).tolist()
        round_ = epoch % augmentation.rounds if augmentation.rounds else epoch
        for step in range(first_step, self.steps_per_epoch):
            yield [
                job.data.view(
                    index,
                    round_,
                    augmentation.smallest_area,
                    job.network.preprocessing.bit_depth,
                    flip=augmentation.flip,
                )
                for index in order[step * self.batch_size : (step + 1) * self.batch_size]
            ]

    def batch_of(self, views: list[View]) -> Batch:
        return Batch(self.job.network.render(views), views)

    def calibration(self, steps: int) -> Iterable[Tensor]:
        return self.job.data.calibration(
            self.job.network.preprocessing, steps * self._options.images_per_batch, torch.from_numpy
        )

    def require_teacher(self, epoch: float) -> None:
        if not self.job.teacher.is_given and epoch < self.job.terms.baseline_epoch:
            raise InputError("The recipe distils, and there is no trained original to learn from. Give --teacher.")

    def teacher_answers(self, batch: Batch) -> Answers:
        batch.answers = batch.answers or self.job.teacher.answers(batch.views)
        return batch.answers

    def teacher_loss(self, batch: Batch, outputs: Any, temperature: float) -> Tensor:
        teacher = as_tensors(self.teacher_answers(batch).outputs, self.devices.device)
        return self.job.problem.distillation_loss(self.job.network, outputs, teacher, temperature)

    def restructured(self) -> None:
        super().restructured()
        self._replica = None
        if hasattr(self.module, QUANTIZERS) and not self.learns_ranges:
            self.module.get_submodule(QUANTIZERS).requires_grad_(False)

    def _prepare(self) -> None:
        job, options = self.job, self._options
        for hook in self.hooks:
            hook.on_start(self)
        self.module.float()
        job.network.use_fast_layout()
        self.restructured()
        # Frozen parameters are in it too, since a recipe may thaw them.
        parameters = [
            each
            for name, each in self.module.named_parameters()
            if each.is_floating_point() and (self.learns_ranges or not name.startswith(QUANTIZERS))
        ]
        kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[self.optimizer_name]
        own = {"momentum": options.momentum} if self.optimizer_name == "sgd" else {"fused": True}
        rate = options.learning_rate or _DEFAULT_RATES[self.optimizer_name]
        self.optimizer = kind(parameters, lr=rate, weight_decay=options.weight_decay, **own)
        # Training must not fill in the zeros that an earlier recipe made.
        self.set_masks("start", {name: weight != 0 for name, weight in job.network.sparse_weights().items()})
        for hook in self.hooks:
            hook.on_ready(self)
        if options.ema_decay and "average" not in self.memory:
            self.memory["average"] = start_average(self.module)
        self._seconds_allowed = self.seconds_used + max(job.control.remaining - self.seconds_kept_back, 1e-3)
        if self.ends_in_order:
            job.control.enforces_limit = False
        self._set_training(True)

    def _set_training(self, training: bool) -> None:
        self.module.to(self.devices.device if training else "cpu").train(training)
        if self.devices.device.type != "cpu":
            self.restructured()
        if not training:
            self.job.network.record_sparse(self.sparse)
            self.job.network.graph = None
        elif self.frozen_batch_norm:
            self.freeze_batch_norm()

    def _has_ended(self) -> bool:
        self.seconds_used, self._seconds_allowed, self.should_stop = self.devices.from_main(
            lambda: (self.seconds_used, self._seconds_allowed, self.should_stop)
        )
        return self.position >= 1 or self.should_stop

    def _train_epoch(self) -> None:
        started = time.monotonic() - self.seconds_used
        epoch, first_step = divmod(self.step, self.steps_per_epoch)
        for done, views in enumerate(self.views(epoch, first_step), first_step):
            self.job.control.step(f"Training {self.name}, epoch {epoch + 1}", done, self.steps_per_epoch)
            self._train_step(views)
            self.seconds_used = time.monotonic() - started
            for hook in self.hooks:
                hook.after_step(self)
            if self._has_ended():
                break
        if self.is_main:
            with self.paused():
                for hook in self.hooks:
                    hook.on_epoch_end(self)
        self.seconds_used = time.monotonic() - started

    def _train_step(self, views: list[View]) -> None:
        devices = self.devices
        for hook in self.hooks:
            hook.before_step(self)
        if not any(each.requires_grad for each in self.module.parameters()):
            raise InputError(f"At epoch {self.now:g}, the recipe leaves no parameter to train.")
        # All processes must make a new one together, and only the first has paused.
        if devices.from_main(lambda: self._replica is None) or self._replica is None:
            self._replica = devices.replica(self.module)
        replica = self._replica
        torch.manual_seed((self.job.options.job.seed * 1_000_003 + self.step) * devices.count + devices.index)
        self.optimizer.zero_grad()
        count = min(math.ceil(len(views) / self._options.images_per_batch), len(views) // self._fewest)
        total = torch.zeros((), device=devices.device)
        for part in range(count):
            own = views[part::count][devices.index :: devices.count]
            with devices.batch(replica, last=part == count - 1):
                loss = self._loss(replica, self.batch_of(own)) * (len(own) * devices.count / len(views))
                devices.scaler.scale(loss).backward()
            total += loss.detach()
        self.last_loss = devices.mean(total)
        if not math.isfinite(self.last_loss) and self.job.terms.run_config.check_loss_values:
            raise JobFailed(
                f"The loss became {self.last_loss} at step {self.step + 1} of {self.name}. Lower the learning rate."
            )
        devices.scaler.step(self.optimizer)
        devices.scaler.update()
        self.apply_masks()
        self.step += 1
        if self._options.ema_decay:
            update_average(self.memory["average"], self.module, self._options.ema_decay, self.step, set(self.sparse))

    def _loss(self, replica: nn.Module, batch: Batch) -> Tensor:
        problem, network = self.job.problem, self.job.network
        # With quantizers, half precision stays off even inside a caller's autocast: its rounding would swamp theirs.
        exact = hasattr(self.module, QUANTIZERS) or bool(network.simulation)
        with self.devices.autocast(bool(self._options.mixed_precision) and not exact):
            outputs = one_or_all([each.float() for each in all_of(replica(batch.images.to(self.devices.device)))])
        with self.devices.autocast(False):
            loss = torch.zeros((), device=self.devices.device)
            if self.uses_labels:
                regions = [view.region(network.preprocessing) for view in batch.views]
                labels = (self.job.data.target_of(view.item) for view in batch.views)
                targets = list(map(problem.target_in, labels, regions))
                loss = problem.loss(network, outputs, targets)
            for hook in self.hooks:
                loss = hook.loss(self, batch, outputs, loss)
        return loss
