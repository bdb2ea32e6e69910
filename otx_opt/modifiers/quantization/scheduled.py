"""Quantization-aware training from a given epoch on."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.modifiers.base import Epoch, ScheduledModifier

if TYPE_CHECKING:
    from otx_opt.runner.loop import Loop

_FREEZES = ("freeze_ranges_epoch", "freeze_batch_norm_epoch")


class ScheduledQuantization(ScheduledModifier, QuantizationSettings):
    """Puts NNCF's quantizers into the model. Their ranges are measured again at each whole epoch."""

    kind: ClassVar[str] = "quantization"
    changes_structure: ClassVar[bool] = True

    end_epoch: Literal[-1] = -1
    freeze_ranges_epoch: Epoch = -1
    freeze_batch_norm_epoch: Epoch = -1
    calibration_steps: int = Field(8, ge=1)
    """Batches to measure the ranges on."""
    bias_correction: Literal["none"] = "none"
    channel_ranges: Literal[False] = False

    @property
    def target_epoch(self) -> float:
        return self.start

    @property
    def batches_to_calibrate(self) -> int:
        return self.calibration_steps

    def delayed_by(self, epochs: float) -> Self:
        freezes = {key: getattr(self, key) + epochs for key in _FREEZES if getattr(self, key) >= 0}
        return super().delayed_by(epochs).model_copy(update=freezes)

    def ended_at(self, epoch: float) -> Self:
        return self

    def prepare(self, loop: Loop) -> None:
        from otx_opt.modifiers.quantization.scopes import operations_outside

        operations_outside(self, loop.module, next(iter(loop.calibration(1))))

    def advance(self, loop: Loop) -> None:
        from otx_opt.modifiers.quantization.aware_training import calibrate_quantizers

        epoch = math.floor(loop.now)
        follows_data = epoch > self.start and not 0 <= self.freeze_ranges_epoch < epoch
        # Where the recipe ends, the model keeps the ranges that it was last trained with.
        if loop.is_due(self.start, self.start) or (follows_data and loop.is_due(epoch, epoch) and epoch < loop.length):
            calibrate_quantizers(loop.module, loop.calibration(self.calibration_steps), self)
            loop.restructured()
        if 0 <= self.freeze_batch_norm_epoch <= loop.now:
            loop.freeze_batch_norm()
