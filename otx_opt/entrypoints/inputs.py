"""Turns what a caller names into entities, datasets and a task that is ready to run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from otx_opt.data.unlabelled import read_unlabelled
from otx_opt.entities.dataset import DatasetEntity, Subset
from otx_opt.entities.environment import ModelTemplate, TaskEnvironment
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.model import MANIFEST, ModelEntity
from otx_opt.entrypoints.model_files import model_file
from otx_opt.entrypoints.telling import told_task
from otx_opt.errors import InputError, first_line, refuse_sparsezoo
from otx_opt.pipeline.base_task import BaseTask
from otx_opt.plugins import TASKS

Location = str | Path
TRANSFORMED = "transformed_ckpt"
_NAMED_DATASET = "torchvision:"


@dataclass(frozen=True)
class Download:
    """A dataset by name, which may be downloaded if it is not there yet."""

    name: str


def make_task(
    model: Any,
    weights: Location | ModelEntity | None,
    task: str | None,
    data: Any,
    options: Mapping[str, Any],
    work: Path | None = None,
    teacher: Location | ModelEntity | None = None,
) -> BaseTask:
    refuse_sparsezoo(model)
    model = model_file(model)
    weights = local_file(weights) if isinstance(weights, str | Path) else weights
    if parent := as_entity(model):
        template = ModelTemplate(None, weights if isinstance(weights, Path) else None)
    elif parent := as_entity(weights):
        template = ModelTemplate(model)
    else:
        template = ModelTemplate(model, weights if isinstance(weights, Path) else None)
    environment = TaskEnvironment(template, parent, Hyperparameters.parse(options))
    environment.teacher = open_entity(teacher) if teacher else None
    return TASKS.load(task or task_for(parent or model, data))(environment, work)


def task_for(model: Any, data: Any) -> str:
    """Where the caller names none."""
    parent = as_entity(model := model_file(model))
    return parent.task if parent else told_task(model, data)


def local_file(source: Location) -> Path:
    """`hf:OWNER/NAME/FILE` is fetched from the Hugging Face Hub. FILE is model.safetensors by default."""
    refuse_sparsezoo(source)
    if not (match := re.fullmatch(r"hf:([^/]+/[^/]+)(?:/(.+))?", Path(source).as_posix(), re.IGNORECASE)):
        return Path(source)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(match[1], match[2] or "model.safetensors"))
    except Exception as error:
        raise InputError(f"Cannot fetch {source}: {first_line(error)} Valid: hf:OWNER/NAME/FILE.") from error


def as_entity(source: object) -> ModelEntity | None:
    """An entity, its folder or its weights.pth."""
    if isinstance(source, str | Path):
        path = Path(source)
        if path.name == "weights.pth" and (path.parent / MANIFEST).exists():
            return ModelEntity.load(path.parent)
        return open_entity(path) if path.is_dir() and model_file(path) is path else None
    return source if isinstance(source, ModelEntity) else None


def open_entity(model: Location | ModelEntity) -> ModelEntity:
    if isinstance(model, ModelEntity):
        return model
    return ModelEntity.load(inner if (inner := Path(model, TRANSFORMED)).is_dir() else model)


def is_named_dataset(data: object) -> bool:
    return isinstance(data, str | Path) and str(data).lower().startswith(_NAMED_DATASET)


def open_dataset(
    task: type[BaseTask], data: Any, labels: Location | None, unlabelled: Location | None = None
) -> DatasetEntity:
    if unlabelled is None:
        return _open_labelled(task, data, labels)
    if not task.takes_unlabelled():
        raise InputError(f"The task '{task.name}' cannot use images without labels.")
    if data is None:
        return replace(
            read_unlabelled(Path(unlabelled), Path(labels) if labels else None), unlabelled_folder=Path(unlabelled)
        )
    dataset, further = _open_labelled(task, data, labels), read_unlabelled(Path(unlabelled))
    items = dataset.items + [replace(item, subset=Subset.UNLABELED) for item in further]
    return replace(dataset, items=items, unlabelled_folder=Path(unlabelled))


def _open_labelled(task: type[BaseTask], data: Any, labels: Location | None) -> DatasetEntity:
    if data is None:
        raise InputError("The job needs data, or unlabelled images.")
    if isinstance(data, DatasetEntity):
        return data
    name = data.name if isinstance(data, Download) else data
    if is_named_dataset(name):
        root = Path(os.environ.get("OTX_OPT_DATASETS") or Path.home() / ".cache/otx-opt/datasets")
        data = task.named_dataset(str(name)[len(_NAMED_DATASET) :], root, download=isinstance(data, Download))
    elif isinstance(data, Download):
        raise InputError(f"Only a dataset by name, such as torchvision:CIFAR10, can be downloaded, and not {name}.")
    return task.read_dataset(Path(data) if isinstance(data, str) else data, Path(labels) if labels else None)
