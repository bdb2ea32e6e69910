"""A params file, in the sections that Cerebras's model zoo uses."""

import copy
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from otx_opt.entities.preprocessing import Means, Scales, Size
from otx_opt.entities.run_config import RunConfig
from otx_opt.entities.schema import Options
from otx_opt.files import path_from

LOADER_KEYS = ("shuffle", "shuffle_seed", "drop_last", "num_workers", "prefetch_factor", "persistent_workers")
"""The runner does its own loading."""
_PATHS = {"model": ("weights", "labels", "teacher"), "train_input": ("data_dir",), "eval_input": ("data_dir",)}


class InputSection(Options):
    data_dir: str | None = None
    """A dataset's folder, or torchvision:NAME."""
    download: bool = False
    batch_size: PositiveInt | None = None


class TrainInput(InputSection):
    image_size: Size | None = None
    mean: Means | None = None
    std: Scales | None = None
    horizontal_flip: bool | None = None


class ModelSection(Options):
    name: str | None = None
    """A model spec."""
    weights: str | None = None
    task: str | None = None
    labels: str | None = None
    teacher: str | None = None
    mixed_precision: bool | None = None


class OptimizerSection(Options):
    optimizer_type: Literal["adamw", "adam", "sgd"] | None = None
    learning_rate: float | None = Field(None, validation_alias=AliasChoices("learning_rate", "lr"))
    """Constant. A recipe gives schedules."""
    momentum: float | None = None
    weight_decay: float | None = Field(None, validation_alias=AliasChoices("weight_decay", "weight_decay_rate"))
    grad_accum_steps: PositiveInt | None = None
    ema_decay: float | None = None


class Params(Options):
    train_input: TrainInput = TrainInput()
    eval_input: InputSection = InputSection()
    model: ModelSection = ModelSection()
    optimizer: OptimizerSection = OptimizerSection()
    runconfig: RunConfig = RunConfig()
    recipe: str | None = None
    recipe_args: dict[str, Any] | str | None = None
    hyperparameters: dict[str, Any] = Field(default_factory=dict)
    """Any other option. The sections above win."""

    def as_hyperparameters(self) -> dict[str, Any]:
        """By dotted key."""
        train, optimizer, config = self.train_input, self.optimizer, self.runconfig
        values = {
            "learning_parameters.batch_size": train.batch_size,
            "learning_parameters.horizontal_flip": train.horizontal_flip,
            "learning_parameters.optimizer": optimizer.optimizer_type,
            "learning_parameters.learning_rate": optimizer.learning_rate,
            "learning_parameters.momentum": optimizer.momentum,
            "learning_parameters.weight_decay": optimizer.weight_decay,
            "learning_parameters.gradient_accumulation": optimizer.grad_accum_steps,
            "learning_parameters.ema_decay": optimizer.ema_decay,
            "learning_parameters.mixed_precision": self.model.mixed_precision,
            "learning_parameters.device": {"cpu": "cpu", "gpu": "cuda", None: None}[config.target_device],
            "preprocessing.input_size": train.image_size,
            "preprocessing.mean": train.mean,
            "preprocessing.std": train.std,
            "job.seed": config.seed,
        }
        return {key: value for key, value in values.items() if value is not None}


def with_paths_from(folder: Path, params: dict[str, Any]) -> dict[str, Any]:
    """A copy whose inputs count from that folder. model_dir always counts from the current one, as --out does."""
    params = {key: copy.copy(value) for key, value in params.items()}
    sections: list[Any] = [(params, ("recipe",)), *((params.get(name), keys) for name, keys in _PATHS.items())]
    for section, keys in sections:
        for key in keys if isinstance(section, dict) else ():
            if isinstance(section.get(key), str) and "\n" not in section[key]:
                section[key] = str(path_from(folder, section[key]))
    return params
