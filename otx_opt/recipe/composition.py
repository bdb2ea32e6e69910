"""Recipes made of other recipes. Their modifiers hold values in place of `eval(...)`."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otx_opt.errors import InputError, some_of
from otx_opt.modifiers.base import Modifier, ScheduledModifier
from otx_opt.recipe.recipe import Recipe

Stages = dict[str, dict[str, Any]]


def compose_staged(
    base_recipe: Recipe | str | Path,
    additional_recipe: Recipe | str | Path,
    keep_original_epochs: bool = False,
    save_path: str | Path | None = None,
) -> Recipe:
    """One staged recipe, in which the additional recipe begins where the base ends."""
    base, additional = (
        each if isinstance(each, Recipe) else Recipe.load(each) for each in (base_recipe, additional_recipe)
    )
    first, second = _in_sequence(base, additional, keep_original_epochs)
    if clashes := sorted(first.keys() & second):
        raise InputError(f"Both recipes have a stage named {some_of(clashes)}. Rename one.")
    composed = additional.with_stages(first | second)
    if save_path:
        composed.save(save_path)
    return composed


def continued(history: Recipe | None, recipe: Recipe) -> Recipe:
    """All that a model has been through. A stage that it has seen before gets a number."""
    if history is None:
        return recipe
    stages, later = _in_sequence(history, recipe, keep_original_epochs=False)
    for name, stage in later.items():
        names = itertools.chain([name], (f"{name[:56]}_{number}" for number in itertools.count(2)))
        stages[next(each for each in names if each not in stages)] = stage
    return recipe.with_stages(stages)


def _in_sequence(base: Recipe, additional: Recipe, keep_original_epochs: bool) -> tuple[Stages, Stages]:
    length = base.max_epochs

    def stages(recipe: Recipe, flat_name: str, move: Callable[[ScheduledModifier], Modifier]) -> Stages:
        def change(each: Modifier) -> Modifier:
            return move(each) if isinstance(each, ScheduledModifier) and not keep_original_epochs else each

        return {
            stage.name if recipe.is_staged else flat_name: recipe.stage_data(stage, change) for stage in recipe.stages
        }

    # These are SparseML's names, gap and all, so that stages are called what its users expect.
    base_name = f"pre_{additional.stages[0].name}"[:64] if additional.is_staged else "stage_0"
    additional_name = f"stage_{len(base.stages) + 1}" if base.is_staged else "stage_1"
    return (
        stages(base, base_name, lambda each: each.ended_at(length)),
        stages(additional, additional_name, lambda each: each.delayed_by(length)),
    )
