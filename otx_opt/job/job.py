"""What the stages of a recipe work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.run_config import RunConfig
from otx_opt.job.control import Control
from otx_opt.job.data import JobData
from otx_opt.job.own_score import OwnScore
from otx_opt.job.teacher import Teacher
from otx_opt.job.workspace import Workspace
from otx_opt.network.network import Network
from otx_opt.runtimes.base import Runtime
from otx_opt.runtimes.choice import RUNTIMES
from otx_opt.task.metric import Metric
from otx_opt.task.problem import Problem

if TYPE_CHECKING:
    from otx_opt.gate.gate import Gate


@dataclass(frozen=True)
class Terms:
    """What the caller and the recipe allow and ask for, beside the hyperparameters."""

    may_train: bool
    budget_only: bool
    """The recipe has an aim of its own, so its model need not be faster."""
    confined: bool
    """The recipe may read no file outside the job's `outputs`."""
    run_config: RunConfig
    validation_fn: Callable[..., Any] | None
    recipe_text: str
    history_text: str
    """The recipe, after all that the model had been through before."""
    baseline_epoch: float
    """How far into a timeline the original comes to be. Later than 0 if a new head must learn first."""


@dataclass
class Job:
    """Holds the parts of a running job, and does no work itself.

    A modifier either replaces `network` with a changed copy, or leaves it alone and hands `gate` candidates.
    """

    problem: Problem
    options: Hyperparameters
    terms: Terms
    data: JobData
    network: Network
    start: Network
    """The network before any stage."""
    control: Control
    workspace: Workspace
    teacher: Teacher
    stage: str = ""
    """The name of the recipe's stage that is running."""
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """Each round of `train_and_eval`."""
    builds_cascades: bool = False
    """From the `cascade` modifier on, each new candidate is also tried as a first stage."""
    opened_gate: Gate | None = None
    """None until there is an original to measure against."""

    @property
    def gate(self) -> Gate:
        assert self.opened_gate, "a candidate cannot be judged before the original"
        return self.opened_gate

    @property
    def runtime(self) -> Runtime:
        return RUNTIMES[self.options.job.runtime]

    @cached_property
    def metric(self) -> Metric:
        metric = self.problem.metric_named(
            self.options.job.metric, self.data.label_schema, has_labels=self.data.has_labels
        )
        return OwnScore(metric) if self.terms.validation_fn else metric

    @property
    def scores_agreement(self) -> bool:
        """The original's answers stand in for the labels that the task would use."""
        return self.problem.uses_labels and not self.data.has_labels and not self.terms.validation_fn

    @property
    def metric_title(self) -> str:
        if self.scores_agreement and not self.options.job.metric:
            return "agreement"
        return self.metric.name + " against the original" * self.scores_agreement

    @property
    def outputs(self) -> Path:
        """Its files become part of the result."""
        return self.workspace.folder / "outputs"
