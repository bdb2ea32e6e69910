"""The one-call interface. The CLI is a thin layer over these functions."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.dataset import DatasetEntity, Subset, subset_named
from otx_opt.entities.environment import (
    ModelTemplate,
    OptimizationParameters,
    OptimizationType,
    TaskEnvironment,
)
from otx_opt.entities.hyperparameters import Hyperparameters, job_options
from otx_opt.entities.model import MANIFEST, ModelEntity
from otx_opt.errors import BudgetNotMet, InputError
from otx_opt.files import check_new_folder
from otx_opt.plugins import TASKS
from otx_opt.task.base import UNMET_FOLDER, BaseTask

if TYPE_CHECKING:
    from torch import nn

    from otx_opt.deploy.deployed import DeployedModel

Location = str | Path


def optimize(
    model: Location | ModelEntity | nn.Module,
    data: Any,
    *,
    max_drop: float | None = None,
    weights: Location | ModelEntity | None = None,
    out: Location | None = None,
    task: str | None = None,
    labels: Location | None = None,
    preset: str | None = None,
    time_limit: float | str | None = None,
    options: Mapping[str, Any] | None = None,
    post_training_only: bool = False,
    parameters: OptimizationParameters | None = None,
) -> ModelEntity:
    """Returns the fastest model found that loses at most `max_drop` points (1 by default).

    `data` is a folder, a `DatasetEntity`, a torch dataset, or a mapping such as `{"train": ..., "val": ...}`
    of torch datasets. `options` holds further hyperparameters, nested or by dotted key. With `out`, the
    entity is saved there too, and a stopped job goes on where it was when it is called again.
    """
    options = job_options(options, max_drop=max_drop, preset=preset, time_limit=time_limit)
    kind = OptimizationType.POT if post_training_only else OptimizationType.NNCF
    with _task_for(model, weights, task, out, options) as (runner, entity):
        entity.train_dataset = _dataset(type(runner), data, labels)
        runner.optimize(kind, entity.train_dataset, entity, parameters or OptimizationParameters(resume=True))
    return entity


def train(
    model: Location | ModelEntity | nn.Module,
    data: Any,
    *,
    epochs: int | None = None,
    weights: Location | ModelEntity | None = None,
    out: Location | None = None,
    task: str | None = None,
    labels: Location | None = None,
    time_limit: float | str | None = None,
    options: Mapping[str, Any] | None = None,
    parameters: OptimizationParameters | None = None,
) -> ModelEntity:
    """Fine-tunes a dense model on `data`. The arguments are those of `optimize`."""
    options = job_options(options, epochs=epochs, time_limit=time_limit)
    with _task_for(model, weights, task, out, options) as (runner, entity):
        entity.train_dataset = _dataset(type(runner), data, labels)
        runner.train(entity.train_dataset, entity, parameters or OptimizationParameters(resume=True))
    return entity


def pick(
    result: Location | ModelEntity, candidate: str, *, max_drop: float | None = None, out: Location | None = None
) -> ModelEntity:
    """Makes an entity of another candidate on a finished job's front. It must keep the budget, or `max_drop`."""
    from otx_opt.task.picking import pick_candidate

    entity = pick_candidate(Path(result) if isinstance(result, str) else result, candidate, max_drop)
    if out:
        entity.save(out)
    return entity


def evaluate(
    model: Location | ModelEntity,
    data: Any,
    *,
    split: str | None = None,
    labels: Location | None = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Scores an entity's IR on a split: `val` by default, or everything if the data has no splits."""
    from otx_opt.data.images import open_picture
    from otx_opt.data.splits import content_hash, fingerprint

    entity = _entity(model)
    task, deployed = _deploy(entity)
    known, options = deployed.description.label_schema, entity.configuration.configurable_parameters
    scorer = task.metric_named(metric or options.job.metric, known)
    dataset = task.configure(_dataset(task, data, labels), task.options.parse(options.task_options))
    matched = task.match_labels(dataset, known, len(known.labels))
    if not dataset.in_model_order and matched.label_schema.names != known.names:
        raise InputError("None of the data's classes is one of the model's. Give their order with --labels.")
    if matched.label_schema.multi_label != known.multi_label:
        raise InputError("The data gives some images several classes, or none, and this model gives each image one.")

    subset = _choose_subset(matched, split)
    items = matched.get_subset(subset).items
    targets = [item.target for item in items]
    outputs = (deployed.outputs(open_picture(item.media)) for item in items)
    score = scorer.score(task.summarize(outputs, targets, deployed.description), targets)
    result = {"metric": scorer.name, "score": score, "images": len(items)}
    if subset == Subset.TESTING:
        result["repeat"] = fingerprint(map(content_hash, items)) in entity.scored_test_sets
    return result


def predict(model: Location | ModelEntity, images: Iterable[Any], *, draw: bool = False) -> Iterator[dict[str, Any]]:
    """Yields one prediction for each image: a file, a PIL image or an 8-bit array.

    With `draw`, each also has a `picture`: a PIL image with the boxes or the mask on it.
    """
    from otx_opt.data.images import open_picture

    task, deployed = _deploy(_entity(model))
    for image in images:
        picture: Any = open_picture(Path(image) if isinstance(image, str | Path) else lambda image=image: image)
        prediction = deployed.predict(picture)
        if draw:
            prediction["picture"] = task.draw(picture, prediction, deployed.description)
            if prediction["picture"] is None:
                raise InputError(f"A {task.name} model has nothing to draw.")
        yield prediction


def load_module(
    entity: Location | ModelEntity, model: str | nn.Module | None = None, *, quantizers: bool = True
) -> nn.Module:
    """The PyTorch model behind an entity, with its quantizers if it was trained with them.

    An entity never runs stored code, so a model of your own is passed in, freshly built, as `model`.
    """
    from otx_opt.network.storage import restore_module, stored_state

    opened = _entity(entity)
    task = TASKS.load(opened.task)(TaskEnvironment())
    return restore_module(stored_state(opened), task, model, quantizers=quantizers)


def work_folder(out: Location) -> Path:
    """Beside the result rather than in it, so that the result can appear in one step."""
    folder = Path(out).resolve()
    return folder.with_name(f".{folder.name}.work")


@contextmanager
def _task_for(
    model: Any,
    weights: Location | ModelEntity | None,
    task: str | None,
    out: Location | None,
    options: Mapping[str, Any],
) -> Iterator[tuple[BaseTask, ModelEntity]]:
    hyperparameters = Hyperparameters.parse(options)
    if out:
        check_new_folder(Path(out))
    if parent := _as_entity(model):
        template = ModelTemplate(None, weights if isinstance(weights, str | Path) else None)
    elif parent := _as_entity(weights):
        template = ModelTemplate(model)
    else:
        template = ModelTemplate(model, weights if isinstance(weights, str | Path) else None)
    task_class = TASKS.load(task or (parent.task if parent else "classification"))
    work = work_folder(out) if out else None
    entity = ModelEntity()
    try:
        yield task_class(TaskEnvironment(template, parent, hyperparameters), work), entity
    except BudgetNotMet as error:
        if out and work and error.report:
            (work / UNMET_FOLDER).replace(Path(out).resolve())
            shutil.rmtree(work)
        raise
    finally:
        if work and work.is_dir() and not any(work.iterdir()):
            work.rmdir()
    if out and work:
        entity.save(out)
        shutil.rmtree(work)


def _as_entity(source: object) -> ModelEntity | None:
    """An entity, its folder or its weights.pth."""
    if isinstance(source, str | Path):
        path = Path(source)
        if path.name == "weights.pth" and (path.parent / MANIFEST).exists():
            return ModelEntity.load(path.parent)
        return ModelEntity.load(path) if path.is_dir() else None
    return source if isinstance(source, ModelEntity) else None


def _entity(model: Location | ModelEntity) -> ModelEntity:
    return model if isinstance(model, ModelEntity) else ModelEntity.load(model)


def _deploy(entity: ModelEntity) -> tuple[type[BaseTask], DeployedModel]:
    from otx_opt.deploy.deployed import DeployedModel
    from otx_opt.deploy.ir import entity_model

    task = TASKS.load(entity.task)
    return task, DeployedModel(entity_model(entity), task)


def _dataset(task: type[BaseTask], data: Any, labels: Location | None) -> DatasetEntity:
    if isinstance(data, DatasetEntity):
        return data
    return task.read_dataset(Path(data) if isinstance(data, str) else data, Path(labels) if labels else None)


def _choose_subset(dataset: DatasetEntity, split: str | None) -> Subset:
    present = {item.subset for item in dataset}
    if split is None and present == {Subset.NONE}:
        return Subset.NONE
    subset = subset_named(split or "val")
    if subset is None:
        raise InputError(f"Unknown split '{split}'. Valid: train, val, test.")
    if subset not in present:
        found = ", ".join(each.name.lower() for each in sorted(present - {Subset.NONE})) or "no splits"
        raise InputError(f"{dataset.folder or 'The data'} has no '{split or 'val'}' split. It has: {found}.")
    return subset
