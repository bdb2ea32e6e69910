"""The modifiers that look for a faster model: pruned within the budget or at a given rate, or a cascade."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from otx_opt.entities.quantization import Scope
from otx_opt.entities.schema import Options
from otx_opt.modifiers.base import Modifier
from otx_opt.modifiers.pruning import Pruning

if TYPE_CHECKING:
    from otx_opt.job.job import Job


class PruningSearch(Pruning):
    """Prunes to several levels, repairs each by least squares, and distils the one just out of reach.

    Its learning rate is for a student at a distance of 1, and grows with the square root of the distance.
    """

    lower_resolution: bool = False
    remove_blocks: bool = False
    factor_layers: bool = True
    """Also split convolutions into two thin ones, where that saves time for less harm than taking filters."""
    distillation_epochs: int = Field(8, ge=0)
    """Per distilled candidate, if time allows."""

    def apply(self, job: Job) -> None:
        from otx_opt.search.budgeted import search

        search(job, self)


class Cascade(Modifier):
    """Puts a small model in front of the best one, to answer the images that it is sure of.

    It tries every candidate so far as a first stage, and so does a `pruning_search` after it with each of its own.
    """

    kind: ClassVar[str] = "cascade"
    changes_structure: ClassVar[bool] = True
    proposes: ClassVar[bool] = True

    borrow: bool = True
    """Also try small pretrained backbones from the Hugging Face hub."""
    epochs: NonNegativeInt = 8
    """For each round of training such a backbone, if time allows."""

    def apply(self, job: Job) -> None:
        from otx_opt.search.cascades import search_cascades

        search_cascades(job, self)


class Adaptation(Options):
    initial_epochs: NonNegativeInt = 5
    """At the first rate."""
    patience_epochs: PositiveInt = 3
    """At each later one."""
    step: float = Field(0.1, ge=0.005, lt=1)
    smallest_step: float = Field(0.025, gt=0)
    step_factor: float = Field(0.5, gt=0, lt=1)
    """For the step, each time that the rate turns round."""
    learning_rate_factor: float = Field(0.5, gt=0, le=1)


class FilterPruning(Pruning, Scope):
    """Takes the same share of filters from every layer, and trains until the budget holds."""

    rate: float = Field(gt=0, lt=1)
    rate_of: Literal["filters", "flops"] = "filters"
    alignment: int = Field(8, ge=1)
    first_convolution: bool = True
    downsampling_convolutions: bool = True
    epochs: NonNegativeInt = 10
    """At most, over all rates."""
    adaptive: Adaptation | None = None
    """Raise the rate while the budget holds, and lower it while it does not."""

    def check(self, job: Job) -> None:
        from otx_opt.modifiers.quantization.scopes import operations_outside

        if job.network.is_editable:
            operations_outside(self, job.network.module, job.network.example_input())

    def apply(self, job: Job) -> None:
        from otx_opt.search.fixed_rate import prune_to_rate

        prune_to_rate(job, self)
