"""The shipped presets, and how hyperparameters choose among them."""

import logging
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import merged
from otx_opt.errors import InputError, unknown_name
from otx_opt.recipe.recipe import Recipe
from otx_opt.recipe.variables import RecipeArgs, with_args

logger = logging.getLogger("otx_opt")
_FOLDER = files("otx_opt_presets")


def preset_names() -> list[str]:
    names = (file.name for file in _FOLDER.iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and name[0] != "_")


def read_preset(name: str) -> dict[str, Any]:
    """mmengine expands variables and runs .py files, so it reads only these. Users' text is merged in after."""
    from mmengine import Config

    if name not in preset_names():
        raise InputError(unknown_name("preset", name, preset_names()))
    return {"name": name} | Config.fromfile(str(_FOLDER / f"{name}.yaml")).to_dict()


def choose_preset(options: Hyperparameters) -> str:
    if options.job.preset:
        return options.job.preset
    switches = options.nncf_optimization
    if switches.enable_pruning:
        return "nncf_quantization_pruning" if switches.enable_quantization else "nncf_pruning"
    if not switches.enable_quantization:
        logger.warning("Neither enable_quantization nor enable_pruning is on, so the job quantizes.")
    return "nncf_quantization"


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
