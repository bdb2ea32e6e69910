"""Training towards a teacher's outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from otx_opt.modifiers.base import Modifier, ScheduledModifier
from otx_opt.runner.hook import Hook

if TYPE_CHECKING:
    from torch import Tensor

    from otx_opt.runner.loop import Batch, Loop
    from otx_opt.runner.runner import Runner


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

    def loss(self, loop: Loop, batch: Batch, outputs: Any, loss: Tensor) -> Tensor:
        if not self.start <= loop.now < self.end:
            return loss
        return (1 - self.hardness) * loss + self.hardness * loop.teacher_loss(batch, outputs, self.temperature)


class Distil(Modifier):
    """Distillation for a whole stage, with bolder crops, and with the last features as a further target."""

    kind: ClassVar[str] = "distillation"

    hardness: float = Field(1, ge=0, le=1)
    """The teacher's share of the loss. Labels get the rest."""
    temperature: float = Field(2, gt=0)
    features: float = Field(0, ge=0)
    """The weight of matching what the last layer reads, which says far more than a few outputs do."""
    smallest_crop: float = Field(0.35, gt=0, le=1)
    """As a share of the image's area. The teacher sees the same crop, so it can be bold."""
    crops_per_image: int | None = Field(None, ge=1)
    """Reuse this many crops of each image, with the teacher's outputs for them. None never repeats one."""

    def hooks(self) -> list[Hook]:
        return [ScheduledDistillation(hardness=self.hardness, temperature=self.temperature), _CropsAndFeatures(self)]


class _CropsAndFeatures(Hook):
    def __init__(self, options: Distil) -> None:
        self._options = options

    def on_start(self, runner: Runner) -> None:
        options, augmentation = self._options, runner.augmentation
        runner.uses_labels = options.hardness < 1
        augmentation.smallest_area, augmentation.rounds = options.smallest_crop, options.crops_per_image
        # A mirrored image may have another label, but the teacher's answer for it is always right.
        augmentation.flip |= not runner.uses_labels

    def on_ready(self, runner: Runner) -> None:
        from otx_opt.network.head import Head

        self._head = Head(runner.job.network)

    def before_step(self, runner: Runner) -> None:
        # Attached for one step at a time, so that copies and exports of the model do not carry it.
        self._watcher = self._head.layer.register_forward_hook(self._head.record)

    def loss(self, runner: Runner, batch: Batch, outputs: Any, loss: Tensor) -> Tensor:
        job, features = runner.job, runner.teacher_answers(batch).features
        if not (self._options.features and features.size and job.teacher.shares_features):
            return loss
        wanted = loss.new_tensor(features[:, job.network.features or slice(None)])
        error = (self._head.inputs.flatten(1).float() - wanted).square().mean() / wanted.var(0).mean().clamp_min(1e-12)
        return loss + self._options.hardness * self._options.features * error

    def after_step(self, runner: Runner) -> None:
        self._watcher.remove()
