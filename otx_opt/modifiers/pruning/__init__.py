"""Physical filter pruning: what to cut, cutting it, and repairing the damage."""

from typing import ClassVar, Literal

from pydantic import Field

from otx_opt.modifiers.base import Modifier
from otx_opt.modifiers.distillation import Distil
from otx_opt.modifiers.learning_rate import LearningRate

Importance = Literal["activations", "l1", "l2", "geometric_median"]


class Pruning(Modifier):
    kind: ClassVar[str] = "pruning"
    needs_torch_model: ClassVar[bool] = True
    changes_structure: ClassVar[bool] = True
    proposes: ClassVar[bool] = True

    quantize: bool = True
    """Judge candidates in INT8, with the best settings that the earlier stages found."""
    importance: Importance = "activations"
    alignment: int = Field(16, ge=1)
    """Channel counts are multiples of this."""
    most_images: int = Field(256, ge=8)
    """For least squares. Fewer are used where time or memory is short, and the last layer gets more."""
    distil: Distil = Distil(features=0.3, crops_per_image=4)
    learning_rate: LearningRate = LearningRate(peak=5e-4, relative=True)
