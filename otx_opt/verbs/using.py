"""The calls that use a finished model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.dataset import DatasetEntity, Subset, subset_named
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.model import ModelEntity
from otx_opt.errors import InputError
from otx_opt.plugins import TASKS
from otx_opt.task.base import BaseTask
from otx_opt.verbs.inputs import Location, open_dataset, open_entity

if TYPE_CHECKING:
    from torch import nn

    from otx_opt.deploy.deployed import DeployedModel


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

    entity = open_entity(model)
    task, deployed = _deploy(entity)
    known, options = deployed.description.label_schema, entity.configuration.configurable_parameters
    scorer = task.metric_named(metric or options.job.metric, known)
    dataset = task.configure(open_dataset(task, data, labels), task.options.parse(options.task_options))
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

    task, deployed = _deploy(open_entity(model))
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
    """The PyTorch model behind an entity, with any quantizers that it was trained with or simulates.

    An entity never runs stored code, so a model of your own is passed in, freshly built, as `model`.
    """
    from otx_opt.network.storage import restore_module, stored_state

    opened = open_entity(entity)
    task = TASKS.load(opened.task)(TaskEnvironment())
    return restore_module(stored_state(opened), task, model, quantizers=quantizers)


def _deploy(entity: ModelEntity) -> tuple[type[BaseTask], DeployedModel]:
    from otx_opt.deploy.deployed import DeployedModel

    task = TASKS.load(entity.task)
    return task, DeployedModel.of(entity, task)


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
