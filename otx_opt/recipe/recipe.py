"""A recipe: named stages, in order, each holding modifiers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field

from otx_opt.entities.schema import Options
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Modifier
from otx_opt.plugins import MODIFIERS


class StageOptions(Options):
    when: Literal["always", "over_budget", "never"] = "always"
    """over_budget: only while every candidate that is fast enough loses too much."""
    epochs: int = Field(0, ge=0)
    """More than 0 makes it a training stage."""
    weight: float = Field(1, gt=0)
    """Its share of the progress bar."""
    modifiers: dict[str, dict[str, Any] | None] = Field(min_length=1)
    """Options by modifier. The key is its type, unless the options give a `type`."""


class RecipeOptions(Options):
    name: str
    description: str = ""
    mode: Literal["optimize", "train"] = "optimize"
    stages: dict[str, StageOptions] = Field(min_length=1)


@dataclass
class Stage:
    name: str
    options: StageOptions
    modifiers: list[Modifier]

    @property
    def needs_torch_model(self) -> bool:
        return self.options.epochs > 0 or any(modifier.needs_torch_model for modifier in self.modifiers)


@dataclass
class Recipe:
    options: RecipeOptions
    stages: list[Stage]

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        options = RecipeOptions.parse(data, "recipe.")
        stages, problems = [], []
        for name, stage in options.stages.items():
            if not re.fullmatch(r"\w+", name):  # it goes into file names
                problems.append(f"The stage name '{name}' may hold only letters, digits and underscores.")
            modifiers = []
            for key, values in stage.modifiers.items():
                given = dict(values or {})
                try:
                    kind = MODIFIERS.load(str(given.pop("type", key)))
                    modifiers.append(kind.parse(given, f"recipe.stages.{name}.modifiers.{key}."))
                except InputError as error:
                    problems.append(str(error))
            stages.append(Stage(name, stage, modifiers))
        if problems:
            raise InputError("\n".join(problems))
        return cls(options, stages)
