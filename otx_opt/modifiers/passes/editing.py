"""Passes that prune and fuse."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.modifiers.base import Pass

if TYPE_CHECKING:
    from otx_opt.job.job import Job
    from otx_opt.network.simulation import Simulated


class Sparsity(Options):
    sparsity: float = Field(0, ge=0, le=1)
    scope: Literal["local", "global"] = "local"
    granularity: Literal["elementwise"] = "elementwise"
    method: Literal["random", "l1-norm"] = "random"


class Prune(Pass):
    """Zeroes weights of convolutions and linear layers, and masks what those layers read."""

    changes_structure: ClassVar[bool] = True

    weight: Sparsity = Sparsity()
    activation: Sparsity = Sparsity()
    num_samples: int = Field(32, ge=1, le=1000)
    """Training images to find the activations' thresholds on."""

    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if not self.model_fields_set & {"weight", "activation"}:
            raise ValueError("it needs `weight`, `activation` or both")
        return self

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.passes.zeroing import prune

        prune(job, self)

    @classmethod
    def simulate(cls, model: Simulated, data: dict[str, Any]) -> None:
        from otx_opt.modifiers.passes.zeroing import mask_activations

        mask_activations(model, data)


class RemovePruneWrappers(Pass):
    """Leaves a plain model: the weights keep their zeros, and the masks on activations go."""

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.passes.nodes import changing

        with changing(job) as network:
            network.simulation = [step for step in network.simulation if step["type"] != "prune"]


class ConvBnFusion(Pass):
    """Folds each batch norm into the convolution before it, unless something else reads that convolution."""

    changes_structure: ClassVar[bool] = True

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.passes.fusion import fuse

        fuse(job)
