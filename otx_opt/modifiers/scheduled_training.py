"""How long a timeline trains, what it trains, and from whom it learns."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from otx_opt.entities.selectors import Params, select_parameters
from otx_opt.modifiers.base import Epoch, ScheduledModifier

if TYPE_CHECKING:
    from torch import Tensor

    from otx_opt.runner.loop import Batch, Loop


class EpochRange(ScheduledModifier):
    """Makes the recipe last at least this long."""

    start_epoch: Epoch = Field()
    end_epoch: Epoch = Field()


class TrainableParams(ScheduledModifier):
    """Freezes or thaws parameters, and puts them back as they were at its end."""

    params: Params
    trainable: bool
    params_strict: bool = True

    def prepare(self, loop: Loop) -> None:
        for name, parameter in select_parameters(loop.module, self.params, strict=self.params_strict).items():
            loop.memory.setdefault("trainable_at_first", {}).setdefault(name, parameter.requires_grad)

    def advance(self, loop: Loop) -> None:
        active = loop.memory.setdefault("trainable", {})
        if not self.start <= loop.now < self.end:
            active.pop(self.identifier, None)
        elif self.identifier not in active:
            names = list(select_parameters(loop.module, self.params, strict=False))
            active[self.identifier] = [self.start, self.trainable, names]
        # Where several name a parameter, the latest start wins, and then a thaw.
        flags = dict(loop.memory.get("trainable_at_first", {}))
        for _, trainable, names in sorted(active.values()):
            flags |= dict.fromkeys(names, trainable)
        loop.set_trainable(flags)


class ScheduledDistillation(ScheduledModifier):
    """Mixes the loss on labels with the divergence from a teacher: the job's, or else the original model."""

    kind: ClassVar[str] = "distillation"

    hardness: float = Field(0.5, ge=0, le=1)
    """The teacher's share of the loss."""
    temperature: float = Field(2, gt=0)
    distill_output_keys: list[Literal["logits", 0]] = Field(default_factory=list, max_length=1)
    teacher_input_keys: list[str] = Field(default_factory=list, max_length=0)
    update_frequency: Literal[-1] = -1

    def prepare(self, loop: Loop) -> None:
        loop.require_teacher(self.start)

    def loss(self, loop: Loop, batch: Batch, outputs: Tensor, loss: Tensor) -> Tensor:
        if not self.start <= loop.now < self.end:
            return loss
        return (1 - self.hardness) * loss + self.hardness * loop.teacher_loss(batch, outputs, self.temperature)
