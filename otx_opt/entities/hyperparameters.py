"""The options of a job. The CLI and the Python interface share this one schema."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from otx_opt.entities.preprocessing import PreprocessingOverrides
from otx_opt.entities.schema import Options, merged

_SHORTCUTS = {
    "max_drop": "nncf_optimization.maximal_accuracy_degradation",
    "preset": "job.preset",
    "time_limit": "job.time_limit",
    "epochs": "learning_parameters.num_iters",
}
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError("Input should be a duration such as 90s, 15m or 1h30m")
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_DURATION_PART, text))


def _capitalize(value: object) -> object:
    return value.capitalize() if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(_parse_duration, json_schema_input_type=float | str), Field(gt=0)]


class NNCFOptimization(Options):
    enable_quantization: bool = True
    """Quantize to INT8."""
    enable_pruning: bool = False
    """Remove filters."""
    maximal_accuracy_degradation: float = Field(1.0, ge=0, le=100)
    """The accuracy budget, in points on a 0-100 scale."""


class PotParameters(Options):
    preset: Annotated[Literal["Performance", "Mixed"], BeforeValidator(_capitalize)] = "Performance"
    """The first activation scheme to try: symmetric (Performance) or asymmetric (Mixed)."""
    stat_subset_size: int = Field(300, ge=1, le=1000)
    """Training images to calibrate on."""


class LearningParameters(Options):
    batch_size: int = Field(16, ge=2, le=2048)
    """Images per training step."""
    learning_rate: float | None = Field(None, ge=1e-7, le=1)
    """AdamW's peak rate. Replaces the recipe's."""
    num_iters: int | None = Field(None, ge=1, le=1000)
    """Epochs of each training stage. Replaces the recipe's."""
    enable_early_stopping: bool = True
    """End a training stage once it stops improving."""
    early_stop_patience: int = Field(3, ge=0, le=50)
    """Epochs without improvement before that."""
    horizontal_flip: bool = False
    """Mirror images when training on labels. Wrong for text, digits and the like."""


class JobParameters(Options):
    preset: str | None = None
    """A preset by name, in place of the one that nncf_optimization selects."""
    time_limit: Duration | None = None
    """Seconds, or text such as 15m. Optimizing stops after 30 minutes by default; training has no limit."""
    metric: str | None = None
    """The metric that the budget is for. The default is the task's own."""
    budgets: dict[str, Annotated[float, Field(ge=0, le=100, strict=True)]] = Field(default_factory=dict)
    """Further budgets in points, by metric. `worst_class` bounds the drop of every single class."""
    objective: Literal["latency", "throughput"] = "latency"
    """Time one image at a time, or a stream of them on all cores."""
    latency_target_ms: float | None = Field(None, gt=0)
    """Return the most accurate model that is this fast. The budget then holds only if it is set too."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the choice of images, augmentation and new weights."""


class Hyperparameters(Options):
    nncf_optimization: NNCFOptimization = Field(default_factory=NNCFOptimization)
    pot_parameters: PotParameters = Field(default_factory=PotParameters)
    learning_parameters: LearningParameters = Field(default_factory=LearningParameters)
    preprocessing: PreprocessingOverrides = Field(default_factory=PreprocessingOverrides)
    job: JobParameters = Field(default_factory=JobParameters)
    task_options: dict[str, Any] = Field(default_factory=dict)
    """Options that only this task has."""
    recipe: dict[str, Any] = Field(default_factory=dict)
    """Changes to the preset's stages or, if it has a `name`, a whole recipe to run in its place."""

    @property
    def budget(self) -> float:
        group = self.nncf_optimization
        if self.job.latency_target_ms and "maximal_accuracy_degradation" not in group.model_fields_set:
            return 100.0
        return group.maximal_accuracy_degradation


def job_options(options: Mapping[str, Any] | None, **shortcuts: object) -> dict[str, Any]:
    """Nested plain data, with the shortcuts that are not None laid over it."""
    given = {_SHORTCUTS[name]: value for name, value in shortcuts.items() if value is not None}
    return merged(merged({}, options or {}), given)
