"""Builds a job's model, and brings the dataset's classes into its order."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from otx_opt.data.images import open_picture
from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import ModelTemplate, TaskEnvironment
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError, concerning
from otx_opt.network.checkpoint import find_checkpoint, network_in
from otx_opt.network.edits import Edits
from otx_opt.network.network import Network
from otx_opt.network.storage import restore_network
from otx_opt.recipe.recipe import Recipe
from otx_opt.task.problem import Problem

RECIPE_FILE = "recipe.yaml"
_SIZING_IMAGES = 32
_STRIDE = 32
_WIDEST = 4


@dataclass
class Inputs:
    network: Network
    dataset: DatasetEntity
    history: Recipe | None = None
    """What the model has been through."""
    has_new_head: bool = False
    stored_preprocessing: Preprocessing | None = None
    """What it was made with, if it comes from an entity or a checkpoint."""
    trains: bool = False


def has_labels(problem: Problem, dataset: DatasetEntity) -> bool:
    return problem.uses_labels and dataset.has_labels


def load_inputs(
    problem: Problem,
    environment: TaskEnvironment,
    dataset: DatasetEntity,
    *,
    trains: bool = False,
    may_train_head: bool = False,
    quantizers: bool = False,
    confined: bool = False,
) -> Inputs:
    """A model that `trains` gets the data's classes. One that only `may_train_head` does if its own do not fit."""
    template, parent = environment.model_template, environment.model
    options = problem.options.parse(environment.hyper_parameters.task_options, "task_options.")
    template = replace(template, input_size=environment.hyper_parameters.preprocessing.input_size)
    environment.hyper_parameters.preprocessing.require_workable()
    if has_labels(problem, dataset):
        with concerning("data"):
            dataset = problem.configure(dataset, options)
    elif trains or not problem.takes_unlabelled():
        what = "Training" if trains else f"The task '{problem.name}'"
        raise InputError(
            " ".join([*dataset.notes, f"{what} needs labels, and {dataset.folder or 'the data'} has none."])
        )
    own_model: Any = str(template.model) if isinstance(template.model, Path) else template.model

    if parent and parent.task != problem.name:
        raise InputError(f"The entity is for the task '{parent.task}', not '{problem.name}'.")
    if parent and template.weights:
        raise InputError("A model entity brings its own weights. Give either the entity or the weights.")
    # Of a stranger's checkpoint only the tensors count, since its structure names things to load.
    checkpoint = find_checkpoint(Path(template.weights)) if template.weights and not confined else None
    stored, history = None, None
    if parent:
        stored = restore_network(parent, problem, own_model, quantizers=quantizers)
        history = Recipe.load(parent.get_data(RECIPE_FILE).decode() + "\n")
    elif checkpoint:
        stored = network_in(checkpoint, problem, own_model, quantizers=quantizers)
        history = Recipe.load(f"{checkpoint.get('history')}\n")  # with a line break, it is never a path

    made_with = stored.preprocessing if stored else None
    try:
        if stored or not trains:
            network = stored or _load(problem, template, suggests=not (trains or may_train_head))
            dataset = _fit(problem, environment, network, dataset, is_stored=bool(stored))
            return Inputs(network, dataset, history, False, made_with, trains)
    except InputError:
        if not (trains or may_train_head) or (stored and not stored.is_editable):
            raise
    classes = len((environment.label_schema or dataset.label_schema).labels)
    network = _with_new_head(problem, stored, own_model, classes) if stored else _load(problem, template, classes)
    if stored or not trains:
        network.notes.append("The model's classes are not the data's, so it gets a new head.")
    dataset = _fit(problem, environment, network, dataset, is_stored=bool(stored))
    return Inputs(network, dataset, history, True, made_with, trains)


def _load(problem: Problem, template: ModelTemplate, new_head: int | None = None, *, suggests: bool = True) -> Network:
    try:
        with concerning("model"):
            return problem.load_network(template, new_head)
    except InputError as error:
        is_library_model = isinstance(template.model, str) and not template.model.lower().startswith(("python:", "mm:"))
        if suggests and is_library_model and error.about == "weights" and template.weights:
            error.fitting_models = problem.models_for(Path(template.weights))
        if error.fitting_models:
            error.args = (f"{error} They fit {' and '.join(error.fitting_models)}.",)
        raise


def _with_new_head(problem: Problem, stored: Network, own_model: Any, classes: int) -> Network:
    """Its task builds it again, as from any weights. It keeps its preprocessing and its zeros."""
    source, name = (stored.architecture.get(key) for key in ("source", "name"))
    if own_model is None and (source in (None, "file") or stored.edits != Edits(resize=stored.edits.resize)):
        raise InputError("This model has other classes than the data, and cannot be given a new head.")
    with tempfile.TemporaryDirectory() as folder:
        torch.save(stored.module.state_dict(), file := Path(folder, "weights.pth"))
        network = problem.load_network(
            ModelTemplate(f"{source}:{name}" if own_model is None else own_model, file), classes
        )
    stored.resize_outside()
    network.preprocessing, network.has_own_preprocessing, network.shorter_side = stored.preprocessing, True, None
    weights = dict(network.module.named_parameters())
    network.sparse = [name for name in stored.sparse if name in weights and not weights[name].all()]
    return network


def _fit(
    problem: Problem, environment: TaskEnvironment, network: Network, dataset: DatasetEntity, *, is_stored: bool
) -> DatasetEntity:
    overrides = environment.hyper_parameters.preprocessing
    first = open_picture(dataset[0].media)
    if isinstance(first, np.ndarray):
        channels, height, width = first.shape
        plain = Preprocessing(input_size=(height, width), mean=(0,) * channels, std=(1,) * channels, known=False)
        network.preprocessing = network.preprocessing if is_stored else plain
    if overrides.input_size not in (None, network.preprocessing.input_size):
        network.resize_outside()
    if network.shorter_side and network.preprocessing.known and not overrides.input_size:
        height, width = network.preprocessing.input_size = _typical_size(
            dataset, network.shorter_side, network.largest_size
        )
        network.notes.append(
            f"The input size is {height}x{width}, which suits the images' typical shape. "
            "Set preprocessing.input_size if the model will run at another size."
        )
    with concerning("preprocessing.mean"):
        network.preprocessing = network.preprocessing.overridden(overrides)
    if problem.needs_whole_image:
        if overrides.resize not in (None, *problem.resizes()) or overrides.crop_pct not in (None, 1):
            valid = " or ".join(problem.resizes())
            with concerning("preprocessing.resize"):
                raise InputError(
                    f"The task '{problem.name}' needs whole images. Leave preprocessing's crop out: it can {valid}."
                )
        resize = network.preprocessing.resize if network.preprocessing.resize in problem.resizes() else "stretch"
        network.preprocessing = network.preprocessing.changed(resize=resize, crop_pct=1.0)
    network.preprocessing.require_workable()
    if overrides.input_size and network.adapt_to_input_size():
        network.notes.append("The model's position embeddings are resampled to preprocessing.input_size.")

    with concerning("model"):
        classes, known = problem.count_classes(network), environment.label_schema or network.label_schema
    if has_labels(problem, dataset):
        with concerning("data"):
            dataset = problem.match_labels(dataset, known, classes)
    else:
        if problem.uses_labels and not (classes or known or dataset.label_schema.labels):
            raise InputError("The model does not say which classes it has. List them in a file for --labels.")
        dataset = replace(dataset, label_schema=_models_own_classes(dataset, known, classes), in_model_order=True)
    network.label_schema = replace(dataset.label_schema, domain=problem.domain)
    return replace(dataset, label_schema=network.label_schema)


def _models_own_classes(dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> LabelSchemaEntity:
    listed = dataset.label_schema
    if listed.labels and classes and len(listed.labels) != classes:
        raise InputError(f"{dataset.labels_file} lists {len(listed.labels)} classes, and the model has {classes}.")
    return listed if listed.labels else known or LabelSchemaEntity.from_labels(map(str, range(classes)))


def _typical_size(dataset: DatasetEntity, bounds: tuple[int, int], largest: tuple[int, int] | None) -> tuple[int, int]:
    """The images' median shape, with its shorter side within these bounds, in multiples of a backbone's stride."""
    some = dataset.items[:: math.ceil(len(dataset) / _SIZING_IMAGES)]
    sizes = np.array([np.asarray(open_picture(item.media)).shape[:2] for item in some])
    aspect = np.clip(np.median(sizes[:, 1] / sizes[:, 0]), 1 / _WIDEST, _WIDEST)
    sides = np.clip(np.median(sizes.min(1)), *bounds) * np.maximum(1, [1 / aspect, aspect])
    sides *= min(1, *largest / sides) if largest else 1
    height, width = (_STRIDE * max(round(side / _STRIDE), 1) for side in sides)
    return height, width
