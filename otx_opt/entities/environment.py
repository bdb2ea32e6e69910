"""What a task is constructed with, and what it is called with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelEntity, LabelSchemaEntity
from otx_opt.entities.model import ModelConfiguration, ModelEntity
from otx_opt.entities.report import StandingsSoFar
from otx_opt.entities.run_config import RunConfig

if TYPE_CHECKING:
    from torch import nn


class OptimizationType(IntEnum):
    POT = 1
    """Post-training only."""
    NNCF = 2
    """May train."""


def _ignore(*_: object, **__: object) -> None:
    pass


@dataclass
class OptimizationParameters:
    resume: bool = False
    """Go on from the work in the task's `output_path`, if that is from the same job."""
    update_progress: Callable[..., None] = _ignore
    """Called with 0-100, never backwards: 5 once loaded, 10 once initialized."""
    save_model: Callable[[], None] = _ignore
    """Called once the output model is filled."""
    update_step: Callable[[str, int, int], None] = _ignore
    """Called with the current step's name, how much of it is done, and its total (0 if unknown)."""
    update_standings: Callable[[StandingsSoFar], None] = _ignore
    """Called once the original is scored, and after each candidate."""
    started_at: float | None = None
    """A `time.monotonic()` value to count the time limit from, if the job began before this call."""
    run_config: RunConfig = field(default_factory=RunConfig)
    """How long training runs, and where it keeps checkpoints and logs."""
    validation_fn: Callable[..., Any] | None = None
    """Gives the score that the budget is for, from a model and the validation data. See docs/python.md."""
    confined: bool = False
    """The recipe comes from a stranger, and may read no file outside the job's own."""
    subject: dict[str, str | None] = field(default_factory=dict)
    """Replaces parts of the report's `subject`, where the user knows the inputs by other names than their paths."""
    reword: Callable[[str], str] = str
    """Changes each note, for such a user."""


@dataclass
class ModelTemplate:
    model: str | Path | nn.Module | None = None
    """A model spec such as `timm:resnet18`, an ONNX or IR file, or a live module."""
    weights: str | Path | None = None
    input_size: tuple[int, int] | None = None
    """What the job asks for. A file that leaves its size open is read at this one."""


@dataclass
class TaskEnvironment:
    model_template: ModelTemplate = field(default_factory=ModelTemplate)
    model: ModelEntity | None = None
    """An earlier result to start from."""
    hyper_parameters: Hyperparameters = field(default_factory=Hyperparameters)
    label_schema: LabelSchemaEntity | None = None
    """The model's classes in order. None leaves that to the model's own config, or else the dataset."""
    teacher: ModelEntity | None = None
    """What a recipe distils from, in place of the original."""

    def get_labels(self) -> list[LabelEntity]:
        return self.label_schema.labels if self.label_schema else []

    def get_hyper_parameters(self) -> Hyperparameters:
        return self.hyper_parameters

    def set_hyper_parameters(self, hyper_parameters: Hyperparameters) -> None:
        self.hyper_parameters = hyper_parameters

    def get_model_configuration(self) -> ModelConfiguration:
        return ModelConfiguration(self.hyper_parameters, self.label_schema)
