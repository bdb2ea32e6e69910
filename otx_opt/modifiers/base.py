"""A modifier is a technique with typed options. Its work is imported only when it runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.runner.hook import Hook, ScheduledHook

if TYPE_CHECKING:
    from otx_opt.job.job import Job
    from otx_opt.modifiers.passes.nodes import Node
    from otx_opt.network.simulation import Simulated


class Modifier(Options):
    """Its fields are its options in a recipe. `apply` does one-shot work, and `hooks` last for a training stage."""

    kind: ClassVar[str] = "training"
    needs_torch_model: ClassVar[bool] = False
    needs_openvino: ClassVar[bool] = False
    """As the runtime that the gate measures."""
    changes_structure: ClassVar[bool] = False
    proposes: ClassVar[bool] = False
    """It hands the gate candidates, and leaves the job's own network as it is."""

    @property
    def trains(self) -> bool:
        return type(self).hooks is not Modifier.hooks

    def summary(self) -> str:
        """For `otx-opt recipe show`."""
        given = self.model_dump(exclude={"start_epoch", "end_epoch"}, exclude_defaults=True)
        return ", ".join(
            f"{key} {len(value)} entries" if isinstance(value, list) and len(value) > 3 else f"{key} {value}"
            for key, value in given.items()
        )

    def check(self, job: Job) -> None:
        """Refuses options that do not fit the job's model, before any stage runs."""

    def apply(self, job: Job) -> None:
        """One-shot work at the start of its stage: change `job.network`, or hand `job.gate` candidates."""

    def seconds_needed(self, job: Job) -> float:
        """What the stages before it must leave of the time limit."""
        return 0

    def hooks(self) -> list[Hook]:
        """Work that lasts for its stage's epochs."""
        return []


def _check_epoch(value: float) -> float:
    if value < 0 and value != -1:
        raise ValueError("Input should be an epoch, or -1")
    return value


Epoch = Annotated[float, Field(le=1e6), AfterValidator(_check_epoch)]


class ScheduledModifier(Modifier, ScheduledHook):
    """Acts between two epochs of the recipe's one timeline. It keeps any state in the loop's `memory`."""

    needs_torch_model: ClassVar[bool] = True

    start_epoch: Epoch = -1
    """-1 is the beginning."""
    end_epoch: Epoch = -1
    """-1 is never."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"end_epoch ({self.end:g}) comes before start_epoch ({self.start:g})")
        return self

    @property
    def start(self) -> float:
        return max(self.start_epoch, 0)

    @property
    def end(self) -> float:
        return math.inf if self.end_epoch < 0 else self.end_epoch

    @property
    def identifier(self) -> str:
        return type(self).__name__ + self.model_dump_json()

    @property
    def order(self) -> tuple[float, float, str]:
        return self.end, self.start, self.identifier

    def share_elapsed(self, epoch: float) -> float:
        return 1 if epoch >= self.end else max(epoch - self.start, 0) / (self.end - self.start or 1)

    def delayed_by(self, epochs: float) -> Self:
        end = self.end_epoch + epochs if self.end_epoch >= 0 else -1
        return self.model_copy(update={"start_epoch": self.start + epochs, "end_epoch": end})

    def ended_at(self, epoch: float) -> Self:
        return self.model_copy(update={"end_epoch": epoch}) if self.end_epoch < 0 else self


class Pass(Modifier):
    """Inspects or changes the PyTorch model once. `apply` does that."""

    kind: ClassVar[str] = "pass"
    needs_torch_model: ClassVar[bool] = True

    style: Literal["graph", "module"] = "graph"
    """graph traces the model with torch.fx. module sees only its layers, and works where tracing fails."""
    cf_args: dict[str, bool | int | float | str | None] = Field(default_factory=dict)
    """Values for forward()'s other arguments while it is traced."""

    def check(self, job: Job) -> None:
        from otx_opt.modifiers.passes.nodes import check_nodes

        check_nodes(job, self)

    def nodes(self, job: Job) -> list[Node]:
        from otx_opt.modifiers.passes.nodes import nodes_of

        return nodes_of(job.network, self)

    def paths_read(self) -> list[str]:
        """The service refuses any that lead out of the job's folder."""
        return []

    @classmethod
    def simulate(cls, model: Simulated, data: dict[str, Any]) -> None:
        """Puts in place a step that this pass added to `Network.simulation`, also when a saved model is opened."""
        raise NotImplementedError
