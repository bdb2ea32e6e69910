"""A recipe: named stages, each holding modifiers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import yaml
from pydantic import Field, model_validator

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.schema import Options
from otx_opt.errors import InputError
from otx_opt.files import NUMBER, atomic_path
from otx_opt.modifiers.base import Modifier, Pass, ScheduledModifier
from otx_opt.plugins import MODIFIERS
from otx_opt.recipe.variables import RecipeArgs, Variables, with_args

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from otx_opt.runner.attached import AttachedRecipe

FLAT_STAGE = "main"
Modifiers = dict[str, dict[str, Any] | None]


class StageOptions(Options):
    when: Literal["always", "over_budget", "little_room", "never"] = "always"
    """over_budget: only while every candidate that is fast enough loses too much.

    little_room: only if every candidate takes over a third of the budget.
    """
    epochs: int = Field(0, ge=0)
    """More than 0 makes it a training stage. Scheduled modifiers give their own epochs."""
    weight: float = Field(1, gt=0)
    """Its share of the progress bar."""
    variables: dict[str, Any] = Field(default_factory=dict)
    """These hide the recipe's."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    modifiers: Modifiers = Field(min_length=1)
    """Options by modifier. The key is its type, unless the options give a `type`."""

    @property
    def is_conditional(self) -> bool:
        return self.when in ("over_budget", "little_room")


class RecipeOptions(Options):
    format_version: Literal[1] = 1
    name: str
    description: str = ""
    mode: Literal["optimize", "train"] = "optimize"
    metric: str | None = None
    """The default for `job.metric`."""
    notes: list[str] = Field(default_factory=list)
    """Said when a job starts."""
    variables: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    stages: dict[str, StageOptions] = Field(default_factory=dict)
    modifiers: Modifiers = Field(default_factory=dict)
    """In place of stages, for a flat recipe."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if bool(self.stages) == bool(self.modifiers):
            raise ValueError("it needs either stages or modifiers")
        return self


@dataclass
class Stage:
    name: str
    options: StageOptions
    modifiers: list[Modifier]
    keys: list[str] = field(compare=False)
    """Of each modifier, in `options.modifiers`."""

    @property
    def needs_torch_model(self) -> bool:
        return self.options.epochs > 0 or any(modifier.needs_torch_model for modifier in self.modifiers)

    @property
    def scheduled(self) -> list[ScheduledModifier]:
        return [each for each in self.modifiers if isinstance(each, ScheduledModifier)]

    @property
    def has_passes(self) -> bool:
        return any(isinstance(each, Pass) for each in self.modifiers)

    def type_of(self, key: str) -> str:
        return str((self.options.modifiers[key] or {}).get("type", key))


@dataclass
class Recipe:
    """Stages of modifiers, which a job runs in order. `Recipe.load("sparse.yaml")` reads ours or another system's."""

    options: RecipeOptions
    """As written, with its variables and `eval(...)`."""
    stages: list[Stage]

    @classmethod
    def load(
        cls, source: str | Path, args: RecipeArgs | None = None, hyperparameters: Hyperparameters | None = None
    ) -> Self:
        """Reads a file or its text: ours, SparseML's, MASE's, or OTX's, whose part the hyperparameters choose."""
        from otx_opt.recipe.readers import read_recipe

        return cls.parse(with_args(read_recipe(source, hyperparameters or Hyperparameters(), args), args))

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        options = RecipeOptions.parse(data, "recipe.")
        stages, problems = [], []
        for name, stage in (options.stages or {FLAT_STAGE: StageOptions(modifiers=options.modifiers)}).items():
            try:
                place = f"recipe.stages.{name}." if options.stages else "recipe."
                stages.append(_parse_stage(name, stage, Variables(options.variables | stage.variables), place))
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise InputError("\n".join(problems))
        # Stages with a schedule take their order from it.
        by_epochs = iter(sorted((stage for stage in stages if stage.scheduled), key=_stage_order))
        return cls(options, [next(by_epochs) if stage.scheduled else stage for stage in stages])

    @property
    def data(self) -> dict[str, Any]:
        return {"format_version": 1} | self.options.model_dump(mode="json", exclude_defaults=True)

    def to_yaml(self) -> str:
        return yaml.dump(self.data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

    def save(self, path: str | Path, *, structure_only: bool = False) -> None:
        """With `structure_only`, it keeps just the modifiers that change what the model is."""
        with atomic_path(Path(path)) as staging:
            staging.write_text((self._structure() if structure_only else self).to_yaml(), encoding="utf-8")

    def with_stages(self, stages: Mapping[str, Any]) -> Self:
        return self.parse(self.options.model_dump(include={"name", "mode", "metric"}) | {"stages": stages})

    def stage_data(self, stage: Stage, change: Callable[[Modifier], Modifier | None]) -> dict[str, Any]:
        """With values in place of `eval(...)`. A modifier that `change` makes None is left out."""
        modifiers = {
            key: {"type": stage.type_of(key)} | changed.model_dump(mode="json", exclude_unset=True)
            for key, modifier in zip(stage.keys, stage.modifiers, strict=True)
            if (changed := change(modifier)) is not None
        }
        kept = stage.options.model_dump(include={"when", "epochs", "weight"})
        return kept | {"metadata": self.options.metadata | stage.options.metadata, "modifiers": modifiers}

    def _structure(self) -> Self:
        stages = {
            stage.name: self.stage_data(stage, lambda each: each if each.changes_structure else None)
            for stage in self.active_stages
        }
        if not (stages := {name: stage for name, stage in stages.items() if stage["modifiers"]}):
            raise InputError(f"The recipe '{self.options.name}' does not change the model's structure.")
        if self.is_staged:
            return self.with_stages(stages)
        return self.parse({"name": self.options.name, "modifiers": next(iter(stages.values()))["modifiers"]})

    @property
    def is_staged(self) -> bool:
        return bool(self.options.stages)

    @property
    def active_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.options.when != "never"]

    @property
    def timeline(self) -> list[ScheduledModifier]:
        """The scheduled modifiers of all stages, in the order that they act within a step."""
        return sorted((each for stage in self.active_stages for each in stage.scheduled), key=lambda each: each.order)

    def modifiers(self, kind: str | None = None) -> list[Modifier]:
        """All, or those of a kind: pruning, quantization, distillation, learning_rate, training or pass."""
        return [each for stage in self.active_stages for each in stage.modifiers if kind in (None, each.kind)]

    @property
    def min_epochs(self) -> int:
        return math.floor(min(_epochs_of(self.timeline), default=0))

    @property
    def max_epochs(self) -> int:
        return math.ceil(round(max(_epochs_of(self.timeline), default=0), 9))

    def qat_active(self, epoch: float) -> bool:
        """Whether quantizers are in place at any time during that epoch."""
        return any(each.start < math.floor(epoch) + 1 for each in self.timeline if each.kind == "quantization")

    @property
    def dense_epochs(self) -> float:
        """How long it trains before it first compresses."""
        return min((each.start for each in self.timeline if each.target_epoch is not None), default=self.max_epochs)

    @property
    def has_own_aim(self) -> bool:
        """Whether its result is the model that it leaves, rather than the fastest candidate."""
        return bool(self.timeline or self.modifiers("pass")) and not any(each.proposes for each in self.modifiers())

    @property
    def quantization(self) -> QuantizationSettings | None:
        """The settings of its last scheduled quantization."""
        return next(reversed(self._quantizations()), None)

    def _quantizations(self) -> list[QuantizationSettings]:
        scheduled: list[object] = list(self.timeline)
        return [each.settings() for each in scheduled if isinstance(each, QuantizationSettings)]

    def check_runnable(self) -> None:
        """A model's history may hold sequences that one job cannot follow."""
        if any(each != self.quantization for each in self._quantizations()):
            raise InputError(
                "The recipe quantizes twice, with other layers or settings. Give one modifier all its layers."
            )
        timed = [each for stage in self.active_stages if stage.scheduled for each in stage.modifiers]
        setters = [each for each in timed if each.kind == "learning_rate"]
        if len(setters) > 1 and not all(isinstance(each, ScheduledModifier) for each in setters):
            raise InputError(
                "'learning_rate' sets the rate at every step of the timeline, and would overwrite what the other "
                "learning rate modifiers set. Keep either it or them."
            )
        if sum(stage.type_of(key) == "pruning_search" for stage in self.active_stages for key in stage.keys) > 1:
            raise InputError("A recipe can have only one pruning_search. Optimize its result again for a second.")
        proposer = None
        for stage in self.active_stages:
            for key, modifier in zip(stage.keys, stage.modifiers, strict=True):
                changes = isinstance(modifier, ScheduledModifier) or (
                    isinstance(modifier, Pass) and modifier.changes_structure
                )
                if proposer and changes:
                    raise InputError(
                        f"'{key}' would change the model after '{proposer}' has made candidates, which would be lost. "
                        f"Put '{proposer}' in a later stage. To quantize while training, use scheduled_quantization."
                    )
                proposer = proposer or (key if modifier.proposes else None)

    def attach(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        steps_per_epoch: int,
        *,
        calibration: Iterable[Any] | None = None,
        teacher: nn.Module | None = None,
        state: Mapping[str, Any] | None = None,
        task: str = "classification",
    ) -> AttachedRecipe:
        """Makes each `optimizer.step()` of your own loop follow the recipe. docs/recipes.md has an example."""
        from otx_opt.runner.attached import AttachedRecipe

        if len(self.timeline) < len(self.modifiers()):
            raise InputError("Only scheduled modifiers can attach to your loop. Give this recipe to otx_opt.optimize.")
        self.check_runnable()
        return AttachedRecipe(
            self.timeline, self.max_epochs, module, optimizer, steps_per_epoch, calibration, teacher, state, task
        )


class _Dumper(yaml.SafeDumper):
    """Quotes text that our loader would take for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, "-+.0123456789")


def _parse_stage(name: str, options: StageOptions, variables: Variables, place: str) -> Stage:
    modifiers, problems = {}, []
    if not re.fullmatch(r"\w{1,64}", name):  # it goes into file names
        problems.append(f"The stage name '{name[:80]}' may hold only letters, digits and underscores, at most 64.")
    for key, values in options.modifiers.items():
        try:
            given = variables.resolved(values or {})
            modifiers[key] = MODIFIERS.load(str(given.pop("type", key))).parse(given, f"{place}modifiers.{key}.")
        except InputError as error:
            problems.append(str(error))
    scheduled = {key: each for key, each in modifiers.items() if isinstance(each, ScheduledModifier)}
    if scheduled and (options.epochs or options.is_conditional):
        problems.append(f"{place}modifiers give their own epochs, so the stage takes no `epochs` or condition.")
    if problems:
        raise InputError("\n".join(problems))
    keys = [key for key in modifiers if key not in scheduled] + sorted(scheduled, key=lambda key: scheduled[key].order)
    return Stage(name, options, [modifiers[key] for key in keys], keys)


def _epochs_of(modifiers: Iterable[ScheduledModifier]) -> list[float]:
    return [epoch for each in modifiers for epoch in (each.start_epoch, each.end_epoch) if epoch >= 0]


def _stage_order(stage: Stage) -> tuple[float, float, str]:
    epochs = _epochs_of(stage.scheduled) or [0]
    return max(epochs), min(epochs), stage.name
