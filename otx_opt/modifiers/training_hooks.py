"""The work behind the modifiers in training.py."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import TYPE_CHECKING

import torch

from otx_opt.network.head import Head
from otx_opt.runner.hooks import merit, record_epoch
from otx_opt.runner.loop import Batch
from otx_opt.runner.runner import Augmentation, Hook, Runner

if TYPE_CHECKING:
    from otx_opt.modifiers.training import Distil, LearningRate

_SMALLEST_SIZE = 0.005


class LearningRateHook(Hook):
    def __init__(self, options: LearningRate) -> None:
        self._options = options

    def on_ready(self, runner: Runner) -> None:
        options, optimizer = self._options, runner.optimizer
        network = runner.job.network
        new_modules = (network.untrained or [Head(network).name]) if options.head_factor != 1 else []
        head = {parameter for name in new_modules for parameter in runner.module.get_submodule(name).parameters()}
        relative = options.relative and not runner.job.options.learning_parameters.learning_rate
        by_factor = defaultdict(list)
        for parameter in optimizer.param_groups.pop()["params"]:
            size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_SIZE) if relative else 1
            by_factor[size * (options.head_factor if parameter in head else 1)].append(parameter)
        for factor, parameters in by_factor.items():
            optimizer.add_param_group({"params": parameters, "factor": factor})

    def before_step(self, runner: Runner) -> None:
        peak = runner.job.options.learning_parameters.learning_rate or self._options.peak
        warmup, position = self._options.warmup, runner.position
        if position < warmup:
            factor = min(1, (position + 1 / runner.total_steps) / warmup)
        else:
            factor = (1 + math.cos(math.pi * (position - warmup) / (1 - warmup))) / 2
        for group in runner.optimizer.param_groups:
            group["lr"] = peak * factor * group.get("factor", 1)
            group["weight_decay"] = runner.job.options.learning_parameters.weight_decay or self._options.weight_decay


class DistilHook(Hook):
    def __init__(self, options: Distil) -> None:
        self._options = options

    def on_start(self, runner: Runner) -> None:
        # A mirrored image may have another label, but the teacher's answer for it is always right.
        flip = runner.augmentation.flip or self._options.hardness == 1
        runner.uses_labels = self._options.hardness < 1
        runner.augmentation = Augmentation(self._options.smallest_crop, flip, self._options.crops_per_image)

    def on_ready(self, runner: Runner) -> None:
        runner.require_teacher(0)
        self._head = Head(runner.job.network)

    def before_step(self, runner: Runner) -> None:
        # Attached for one step at a time, so that copies and exports of the model do not carry it.
        self._watcher = self._head.layer.register_forward_hook(self._head.record)

    def after_step(self, runner: Runner) -> None:
        self._watcher.remove()

    def loss(self, runner: Runner, batch: Batch, outputs: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        job, options = runner.job, self._options
        answers = job.teacher.answers(batch.views)
        teacher = torch.from_numpy(answers.outputs).to(outputs.device)
        distilled = job.problem.distillation_loss(job.network, outputs, teacher, options.temperature)
        if options.features and answers.features.size and job.teacher.shares_features:
            wanted = torch.from_numpy(answers.features[:, job.network.features or slice(None)]).to(outputs.device)
            error = (self._head.inputs.flatten(1).float() - wanted).square().mean() / wanted.var(0).mean().clamp_min(
                1e-12
            )
            distilled = distilled + options.features * error
        return (1 - options.hardness) * loss + options.hardness * distilled


class KeepBestHook(Hook):
    def on_epoch_end(self, runner: Runner) -> None:
        if record_epoch(runner, merit(runner)):
            runner.memory["best_weights"] = copy.deepcopy(runner.module.state_dict())

    def on_end(self, runner: Runner) -> None:
        if "best_weights" in runner.memory:
            runner.module.load_state_dict(runner.memory["best_weights"])
