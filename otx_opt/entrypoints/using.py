"""The calls that use a finished model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from otx_opt.entities.dataset import DatasetEntity, Subset, subset_named
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.model import BASELINE_FOLDER, ModelEntity
from otx_opt.entities.schema import merged
from otx_opt.entrypoints.inputs import Location, make_task, open_dataset, open_entity
from otx_opt.entrypoints.model_files import model_file
from otx_opt.errors import NOTHING_TO_SCORE, InputError
from otx_opt.pipeline.base_task import BaseTask
from otx_opt.plugins import TASKS
from otx_opt.quiet import quiet_libraries

if TYPE_CHECKING:
    from torch import nn

    from otx_opt.runtimes.deployed import DeployedModel


def evaluate(
    model: Location | ModelEntity | nn.Module,
    data: Any,
    *,
    split: str | None = None,
    labels: Location | None = None,
    metric: str | None = None,
    weights: Location | ModelEntity | None = None,
    task: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores a model on a split: `val` by default, or everything if the data has no splits.

    An entity or an export is scored on its own file. Any other model is given as to `optimize`, and scored as
    that would score the original.
    """
    from otx_opt.data.duplicates import signature
    from otx_opt.data.splits import fingerprint

    model = model_file(model)
    given = Hyperparameters.parse(merged(merged({}, options or {}), {"job.metric": metric} if metric else {}))
    is_plain = weights is None and not given.preprocessing.model_dump(exclude_none=True)
    entity = open_entity(model) if is_plain and _names_a_folder(model) else None
    if found := _deploy(entity) if entity else _exported(model) if is_plain else None:
        own = entity.configuration.configurable_parameters if entity else given
        dataset = open_dataset(found[0], data, labels)
        subset, task_options = _choose_subset(dataset, split), own.task_options | given.task_options
        if is_answered := not (found[0].uses_labels and dataset.has_labels):
            dataset = _answered(entity, found[0], dataset.get_subset(subset))
        name, score = _score_file(
            *found, dataset, subset, given.job.metric or own.job.metric, task_options, is_answered=is_answered
        )
    else:
        from otx_opt.pipeline.evaluation import score_as_it_stands

        runner = make_task(model, weights, task, data, given.model_dump(exclude_unset=True))
        dataset = open_dataset(type(runner), data, labels)
        with quiet_libraries():
            name, score = score_as_it_stands(
                runner, runner.task_environment, dataset, subset := _choose_subset(dataset, split)
            )
    items = dataset.get_subset(subset).items
    result = {"metric": name, "score": score, "images": len(items)}
    if subset == Subset.TESTING:
        result["repeat"] = entity is not None and fingerprint(map(signature, items)) in entity.scored_test_sets
    return result


def predict(model: Location | ModelEntity, images: Iterable[Any], *, draw: bool = False) -> Iterator[dict[str, Any]]:
    """Yields one prediction for each image: a file, a PIL image or an 8-bit array.

    With `draw`, each also has a `picture`: a PIL image with the boxes or the mask on it.
    """
    task, deployed = _deploy(open_entity(model))
    for image in images:
        picture: Any = deployed.open(Path(image) if isinstance(image, str | Path) else lambda image=image: image)
        prediction = deployed.predict(picture)
        if draw:
            prediction["picture"] = task.draw(picture, prediction, deployed.description)
            if prediction["picture"] is None:
                raise InputError(f"A {task.name} model has nothing to draw.")
        yield prediction


def load_module(
    entity: Location | ModelEntity, model: str | nn.Module | None = None, *, quantizers: bool = True
) -> nn.Module:
    """The PyTorch model behind an entity, with any quantizers that it was trained with or simulates.

    An entity never runs stored code, so a model of your own is passed in, freshly built, as `model`.
    """
    from otx_opt.network.storage import restore_module, stored_state

    opened = open_entity(entity)
    task = TASKS.load(opened.task)(TaskEnvironment())
    return restore_module(stored_state(opened), task, model, quantizers=quantizers)


def _deploy(entity: ModelEntity) -> tuple[type[BaseTask], DeployedModel]:
    from otx_opt.runtimes.deployed import DeployedModel

    task = TASKS.load(entity.task)
    return task, DeployedModel.of(entity, task)


def _names_a_folder(model: object) -> TypeGuard[Location | ModelEntity]:
    """A spec has a colon and a file a suffix. Anything else is taken for an entity, even if it is not there."""
    if isinstance(model, str | Path):
        return Path(model).is_dir() or not (":" in str(model) or Path(model).suffix)
    return isinstance(model, ModelEntity)


def _exported(model: object) -> tuple[type[BaseTask], DeployedModel] | None:
    """For a file that we wrote, which describes itself."""
    from otx_opt.runtimes.deployed import DeployedModel
    from otx_opt.runtimes.ir import Description, read_model
    from otx_opt.runtimes.onnxruntime import ONNX_RUNTIME, OnnxFile

    if not isinstance(model, str | Path) or (suffix := Path(model).suffix.lower()) not in (".xml", ".onnx"):
        return None
    if not Description.is_in(graph := read_model(model)):
        return None
    task = TASKS.load(Description.read(graph).task)
    return task, DeployedModel(
        graph, task, ONNX_RUNTIME, OnnxFile(Path(model).read_bytes())
    ) if suffix == ".onnx" else DeployedModel(graph, task)


def _answered(entity: ModelEntity | None, task: type[BaseTask], dataset: DatasetEntity) -> DatasetEntity:
    """With the answers of the entity's original in place of labels."""
    from otx_opt.data.images import size_of
    from otx_opt.runtimes.deployed import DeployedModel

    if not entity or not entity.is_optimized() or not task.takes_unlabelled():
        raise InputError(NOTHING_TO_SCORE)
    original, items = DeployedModel.of(entity, task, BASELINE_FOLDER), []
    for item in dataset:
        outputs = original.outputs(picture := original.open(item.media))
        items.append(replace(item, target=task.own_target(outputs, original.description, size_of(picture))))
    return replace(dataset, items=items, label_schema=original.description.label_schema, in_model_order=True)


def _score_file(
    task: type[BaseTask],
    deployed: DeployedModel,
    dataset: DatasetEntity,
    subset: Subset,
    metric: str | None,
    task_options: Mapping[str, Any],
    *,
    is_answered: bool,
) -> tuple[str, float]:
    known = deployed.description.label_schema
    scorer, matched = task.metric_named(metric, known, has_labels=not is_answered), dataset
    if not is_answered:
        dataset = task.configure(dataset, task.options.parse(task_options))
        matched = task.match_labels(dataset, known, len(known.labels))
    if not dataset.in_model_order and matched.label_schema.names != known.names:
        raise InputError("None of the data's classes is one of the model's. Give their order with --labels.")
    if matched.label_schema.multi_label != known.multi_label:
        raise InputError("The data gives some images several classes, or none, and this model gives each image one.")
    items = matched.get_subset(subset).items
    targets, outputs = [item.target for item in items], (deployed.outputs(deployed.open(item.media)) for item in items)
    name = "agreement" if is_answered and task.uses_labels and not metric else scorer.name
    return name, scorer.score(task.summarize(outputs, targets, deployed.description), targets)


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
