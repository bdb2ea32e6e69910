"""Physical filter pruning, and the search for the fastest model within the budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from otx_opt.modifiers.base import Modifier
from otx_opt.modifiers.training import Distil, LearningRate

if TYPE_CHECKING:
    from otx_opt.search.job import Job

Importance = Literal["activations", "l1", "l2", "geometric_median"]


class PruningSearch(Modifier):
    """Prunes to several levels, repairs each by least squares, and distils the one just out of reach."""

    needs_torch_model: ClassVar[bool] = True

    quantize: bool = True
    """Judge candidates in INT8, with the best settings that the earlier stages found."""
    lower_resolution: bool = False
    remove_blocks: bool = False
    factor_layers: bool = True
    """Also split convolutions into two thin ones, where that saves time for less harm than taking filters."""
    importance: Importance = "activations"
    alignment: int = Field(16, ge=1)
    """Channel counts are multiples of this."""
    most_images: int = Field(256, ge=8)
    """For least squares. Fewer are used where time or memory is short, and the last layer gets more."""
    distillation_epochs: int = Field(8, ge=0)
    """Per distilled candidate, if time allows."""
    distil: Distil = Distil(features=0.3, crops_per_image=4)
    learning_rate: LearningRate = LearningRate(peak=5e-4, relative=True)
    """For a student at a distance of 1. It grows with the square root of the distance."""

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.pruning.search import search

        search(job, self)
