"""The optimizer's learning rate and weight decay. A value stays until another modifier sets one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from otx_opt.entities.schema import Options
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Epoch, ScheduledModifier

if TYPE_CHECKING:
    from otx_opt.runner.loop import Loop

Rate = Annotated[float, Field(ge=0, le=1)]


class OptimizerSetting(ScheduledModifier):
    kind: ClassVar[str] = "learning_rate"
    key: ClassVar[str] = "lr"
    acts_once: ClassVar[bool] = False

    param_groups: list[NonNegativeInt] = Field(default_factory=list)
    """Indices into the optimizer's groups. All by default."""
    update_frequency: Literal[-1] = -1

    def value_at(self, epoch: float) -> float:
        raise NotImplementedError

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
            share = (1 - math.cos(math.pi * share)) / 2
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
            return given.lr_min + (self.init_lr - given.lr_min) * (1 + math.cos(math.pi * share)) / 2
        if given.milestones is not None:
            return self.init_lr * given.gamma ** sum(epoch >= milestone for milestone in given.milestones)
        return self.init_lr * given.gamma ** (elapsed // (given.step_size or 1))

    def delayed_by(self, epochs: float) -> Self:
        delayed = super().delayed_by(epochs).model_copy(deep=True)
        if self.lr_kwargs.milestones:
            delayed.lr_kwargs.milestones = [milestone + epochs for milestone in self.lr_kwargs.milestones]
        return delayed
