"""Modifiers that shape a training stage."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from otx_opt.modifiers.base import Modifier

if TYPE_CHECKING:
    from otx_opt.runner.runner import Hook


class LearningRate(Modifier):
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
        from otx_opt.modifiers.training_hooks import LearningRateHook

        return [LearningRateHook(self)]


class Distil(Modifier):
    """Trains towards the original model's outputs."""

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
        from otx_opt.modifiers.training_hooks import DistilHook

        return [DistilHook(self)]


class KeepBest(Modifier):
    """Ends the stage with the weights of the epoch that scored best on validation images."""

    def hooks(self) -> list[Hook]:
        from otx_opt.modifiers.training_hooks import KeepBestHook

        return [KeepBestHook()]
