"""Which recipe a job runs: a preset with the user's changes, or a recipe of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import merged
from otx_opt.errors import InputError
from otx_opt.recipe.presets import choose_preset, read_preset
from otx_opt.recipe.recipe import Recipe
from otx_opt.recipe.variables import RecipeArgs, with_args

_USUAL_TIME_LIMIT = 30 * 60


def resolve_recipe(options: Hyperparameters, mode: str) -> Recipe:
    data = options.recipe
    if "name" not in data:
        preset = options.job.preset or "dense_training" if mode == "train" else choose_preset(options)
        data = merged(read_preset(preset), data)
    recipe = Recipe.parse(data)
    recipe.check_runnable()
    if recipe.timeline and options.learning_parameters.num_iters:
        raise InputError("This recipe gives its own epochs. Change them with --recipe-args, and not with num_iters.")
    if recipe.options.mode != mode and not all(stage.scheduled for stage in recipe.stages):
        command = "otx-opt run --mode train" if mode == "optimize" else "otx-opt optimize"
        raise InputError(f"The recipe '{recipe.options.name}' is for `{command}`.")
    return recipe


def time_limit_of(options: Hyperparameters, recipe: Recipe) -> float | None:
    """For optimizing. A recipe with an aim or a timeline of its own takes the time that it needs."""
    return options.job.time_limit or (None if recipe.has_own_aim or recipe.timeline else _USUAL_TIME_LIMIT)


def with_recipe(
    options: Mapping[str, Any], source: Recipe | str | Path | None, args: RecipeArgs | None, preset: str | None = None
) -> dict[str, Any]:
    """Plain options, with a recipe in place of their preset. Their changes to the recipe are laid over it."""
    rest, changes = {key: value for key, value in options.items() if key != "recipe"}, options.get("recipe") or {}
    if source is None:
        if args and "name" not in changes:
            raise InputError("Recipe arguments need a recipe.")
        return rest | {"recipe": with_args(changes, args)} if args else dict(options)
    if isinstance(source, Recipe):
        data = with_args(source.data, args)
    else:
        data = Recipe.load(source, args, Hyperparameters.parse(rest)).data
    if preset and "otx_part" not in data.get("metadata", {}):
        raise InputError("A recipe runs in place of a preset. Give either the recipe or the preset.")
    return rest | {"recipe": merged(data, changes)}
