"""The shipped presets, and how hyperparameters choose among them."""

import logging
from importlib.resources import files
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import merged
from otx_opt.errors import InputError, unknown_name
from otx_opt.files import parse_yaml

logger = logging.getLogger("otx_opt")
_FOLDER = files("otx_opt_presets")


def preset_names() -> list[str]:
    names = (file.name for file in _FOLDER.iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml") and name[0] != "_")


def read_preset(name: str) -> dict[str, Any]:
    if name not in preset_names():
        raise InputError(unknown_name("preset", name, preset_names()))
    return {"name": name} | _with_its_base(f"{name}.yaml")


def _with_its_base(file: str) -> dict[str, Any]:
    content = parse_yaml((_FOLDER / file).read_text(encoding="utf-8"), file)
    return merged(_with_its_base(content.pop("_base_")), content) if "_base_" in content else content


def choose_preset(options: Hyperparameters) -> str:
    if options.job.preset:
        return options.job.preset
    switches = options.nncf_optimization
    if switches.enable_pruning:
        return "nncf_quantization_pruning" if switches.enable_quantization else "nncf_pruning"
    if not switches.enable_quantization:
        logger.warning("Neither enable_quantization nor enable_pruning is on, so the job quantizes.")
    return "nncf_quantization"
