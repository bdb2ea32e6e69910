"""The optimizer's learning rate and weight decay. A scheduled value stays until another modifier sets one."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from otx_opt.entities.schema import Options
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Epoch, Modifier, ScheduledModifier
from otx_opt.runner.hook import Hook

if TYPE_CHECKING:
    from otx_opt.runner.loop import Loop
    from otx_opt.runner.runner import Runner

Rate = Annotated[float, Field(ge=0, le=1)]
_SMALLEST_SIZE = 0.005


def _cosine(share: float) -> float:
    """From 1 down to 0."""
    return (1 + math.cos(math.pi * share)) / 2


class LearningRate(Modifier, Hook):
    """A linear warm-up, then a cosine down to zero."""

    kind: ClassVar[str] = "learning_rate"

    peak: float = Field(1e-4, gt=0, le=1)
    warmup: float = Field(0.05, ge=0, lt=1)
    """As a share of the run."""
    weight_decay: float = Field(0, ge=0)
    relative: bool = False
    """Multiplies each tensor's rate by the size of its values, which differs tenfold between training recipes."""
    head_factor: float = Field(1, gt=0)
    """Multiplies the rate of the last layer, or of all new ones, which have far to go in a small dataset's steps."""

    def hooks(self) -> list[Hook]:
        return [self]

    def on_ready(self, runner: Runner) -> None:
        from otx_opt.network.head import Head

        network, optimizer = runner.job.network, runner.optimizer
        new_modules = (network.untrained or [Head(network).name]) if self.head_factor != 1 else []
        head = {parameter for name in new_modules for parameter in runner.module.get_submodule(name).parameters()}
        relative = self.relative and not runner.job.options.learning_parameters.learning_rate
        by_factor = defaultdict(list)
        for parameter in optimizer.param_groups.pop()["params"]:
            size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_SIZE) if relative else 1
            by_factor[size * (self.head_factor if parameter in head else 1)].append(parameter)
        for factor, parameters in by_factor.items():
            optimizer.add_param_group({"params": parameters, "factor": factor})

    def before_step(self, runner: Runner) -> None:
        """It follows the run's position and not its epochs, so that a time limit shortens the curve too."""
        given, position = runner.job.options.learning_parameters, runner.position
        if position < self.warmup:
            factor = min(1, (position + 1 / runner.total_steps) / self.warmup)
        else:
            factor = _cosine((position - self.warmup) / (1 - self.warmup))
        for group in runner.optimizer.param_groups:
            group["lr"] = (given.learning_rate or self.peak) * factor * group.get("factor", 1)
            group["weight_decay"] = given.weight_decay or self.weight_decay


class OptimizerSetting(ScheduledModifier):
    kind: ClassVar[str] = "learning_rate"
    key: ClassVar[str] = "lr"
    acts_once: ClassVar[bool] = False

    param_groups: list[NonNegativeInt] = Field(default_factory=list)
    """Indices into the optimizer's groups. All by default."""
    update_frequency: Literal[-1] = -1

    def value_at(self, epoch: float) -> float:
        raise NotImplementedError

    @property
    def highest_rate(self) -> float:
        return max(map(self.value_at, (self.start, min(self.end, 1e6)))) if self.key == "lr" else 0

    def prepare(self, loop: Loop) -> None:
        if max(self.param_groups, default=0) >= (count := len(loop.optimizer.param_groups)):
            raise InputError(f"param_groups is {self.param_groups}, but the optimizer has {count}, counted from 0.")

    def advance(self, loop: Loop) -> None:
        if not loop.is_due(self.start, self.start if self.acts_once else self.end):
            return
        # By group, the start of the modifier that set it last. One that began later takes over for good.
        starts = loop.memory.setdefault("scheduled_settings", {}).setdefault(self.key, {})
        for index, group in enumerate(loop.optimizer.param_groups):
            if (index in self.param_groups or not self.param_groups) and self.start >= starts.get(index, 0):
                group[self.key], starts[index] = self.value_at(min(loop.now, self.end)), self.start


class SetLearningRate(OptimizerSetting):
    acts_once: ClassVar[bool] = True

    learning_rate: Rate

    def value_at(self, epoch: float) -> float:
        return self.learning_rate


class SetWeightDecay(OptimizerSetting):
    kind: ClassVar[str] = "training"
    key: ClassVar[str] = "weight_decay"
    acts_once: ClassVar[bool] = True

    weight_decay: float = Field(ge=0)

    def value_at(self, epoch: float) -> float:
        return self.weight_decay


class LearningRateFunction(OptimizerSetting):
    lr_func: Literal["linear", "cosine", "cyclic_linear"]
    init_lr: Rate
    final_lr: Rate
    start_epoch: Epoch = Field()
    end_epoch: float = Field(ge=0, le=1e6)
    cycle_epochs: PositiveFloat = 1

    def value_at(self, epoch: float) -> float:
        share = self.share_elapsed(epoch)
        if self.lr_func == "cosine":
            share = 1 - _cosine(share)
        elif self.lr_func == "cyclic_linear" and share < 1:
            share = round((epoch - self.start) / self.cycle_epochs, 9) % 1
        return self.init_lr + (self.final_lr - self.init_lr) * share


class SchedulerArguments(Options):
    step_size: PositiveFloat | None = None
    milestones: list[float] | None = None
    """Epochs of the whole timeline."""
    gamma: float = Field(0.1, ge=0, le=1)
    lr_min: Rate = 0
    cycle_epochs: PositiveFloat | None = None


# For each class: what it needs, and what else it takes.
_ARGUMENTS = {
    "StepLR": ("step_size", "gamma"),
    "MultiStepLR": ("milestones", "gamma"),
    "ExponentialLR": ("gamma", "gamma"),
    "CosineAnnealingWarmRestarts": ("cycle_epochs", "lr_min"),
}


class LearningRateClass(OptimizerSetting):
    """The curve of one of PyTorch's schedulers, counted in epochs."""

    lr_class: Literal["StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingWarmRestarts"]
    lr_kwargs: SchedulerArguments
    init_lr: Rate
    start_epoch: Epoch = Field()

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        needed, other = _ARGUMENTS[self.lr_class]
        given = self.lr_kwargs.model_dump(exclude_unset=True, exclude_none=True)
        if needed not in given or given.keys() - {needed, other}:
            raise ValueError(f"lr_kwargs of {self.lr_class} needs {needed}, and may have {other}. It has {list(given)}")
        return self

    def value_at(self, epoch: float) -> float:
        given, elapsed = self.lr_kwargs, round(epoch - self.start, 9)
        if given.cycle_epochs:
            # A range that ends with a cycle ends at its lowest rate, not at a restart.
            share = elapsed / given.cycle_epochs % 1 or float(epoch >= self.end)
            return given.lr_min + (self.init_lr - given.lr_min) * _cosine(share)
        if given.milestones is not None:
            return self.init_lr * given.gamma ** sum(epoch >= milestone for milestone in given.milestones)
        return self.init_lr * given.gamma ** (elapsed // (given.step_size or 1))

    def delayed_by(self, epochs: float) -> Self:
        delayed = super().delayed_by(epochs).model_copy(deep=True)
        if self.lr_kwargs.milestones:
            delayed.lr_kwargs.milestones = [milestone + epochs for milestone in self.lr_kwargs.milestones]
        return delayed
