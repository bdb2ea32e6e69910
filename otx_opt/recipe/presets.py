"""The shipped presets, and how hyperparameters choose among them."""

import logging
from importlib.resources import files
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import merged
from otx_opt.errors import InputError, unknown_name
from otx_opt.recipe.recipe import Recipe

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
    if recipe.options.mode != mode:
        command = "otx-opt run --mode train" if mode == "optimize" else "otx-opt optimize"
        raise InputError(f"The recipe '{recipe.options.name}' is for `{command}`.")
    return recipe
