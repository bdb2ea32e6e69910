"""Everything that is loaded and checked before a job's long work begins."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from otx_opt.data.images import open_picture
from otx_opt.data.loader import ImageLoader
from otx_opt.data.splits import Splits, make_splits
from otx_opt.deploy.ir import IR_FILES, Description, entity_model
from otx_opt.deploy.runtime import CompiledModel, describe_machine
from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.model import ModelEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError, JobFailed
from otx_opt.network.network import Network
from otx_opt.network.storage import BASELINE_FOLDER, restore_network
from otx_opt.problem import Problem
from otx_opt.recipe.recipe import Recipe
from otx_opt.search.conclusion import classes_without_images, seconds_to_conclude
from otx_opt.search.control import Control
from otx_opt.search.gate import Gate
from otx_opt.search.job import Job
from otx_opt.search.teacher import Teacher
from otx_opt.search.workspace import Workspace

_EXPORT_CHECK_IMAGES = 8
_EXPORT_TOLERANCE = 0.01
_SIZING_IMAGES = 32
_STRIDE = 32
_WIDEST = 4


@contextmanager
def open_job(
    problem: Problem,
    environment: TaskEnvironment,
    dataset: DatasetEntity,
    recipe: Recipe,
    control: Control,
    folder: Path,
    may_train: bool,
    resume: bool,
) -> Iterator[Job]:
    options = environment.hyper_parameters
    if not dataset.items:
        raise InputError("The dataset holds no images.")
    # Training reseeds torch at each step. The caller's own random state is put back afterwards.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.job.seed)
        network, dataset = _load(problem, environment, dataset, training=recipe.options.mode == "train")
        splits = make_splits(
            dataset, options.job.seed, lambda hashes, total: control.track("Checking images", hashes, total)
        )
        _say_what_was_found(control, network, dataset, splits)
        control.progress(5)

        identity = {
            "options": options.model_dump(exclude={"job": {"time_limit"}, "recipe": True}),
            "budget": options.budget,
            "recipe": recipe.options.model_dump(),
            "may_train": may_train,
            "labels": dataset.label_schema.names,
            "multi_label": dataset.label_schema.multi_label,
            "preprocessing": network.preprocessing.model_dump(),
            "data": splits.fingerprint,
            "model": _model_hash(network),
            "cpu": describe_machine()["cpu"],  # INT8 scores and all timings hold for one kind only
        }
        workspace = Workspace(folder, hashlib.sha256(json.dumps(identity).encode()).hexdigest(), resume=resume)
        try:
            if workspace.resumed:
                control.note("The job went on from work that an earlier run had left.")
                control.elapsed = max(control.elapsed, workspace.read("elapsed") or 0)
            loader = ImageLoader()
            gate = Gate(problem, dataset.label_schema, splits.validation, options, loader, workspace, control)
            parts = (splits, loader, control, workspace, gate)
            teacher = Teacher(gate, shares_features=not network.edits.resized)
            yield Job(problem, options, network, dataset.label_schema, *parts, may_train, teacher)
        except InputError:
            workspace.discard()  # other input makes it another job
            raise
        finally:
            workspace.release()


def score_original(job: Job, parent: ModelEntity | None) -> None:
    """The baseline is the first ancestor, so that the drops of successive jobs add up to one budget."""
    check_export(job)
    if parent and BASELINE_FOLDER + IR_FILES[0] in parent.data_keys:
        graph = entity_model(parent, BASELINE_FOLDER)
        job.gate.set_baseline(graph, Description.read(graph).preprocessing)
    else:
        job.gate.set_baseline(job.gate.finished(job.network.export(), job.network), job.network.preprocessing)
    job.control.reserve = seconds_to_conclude(job)
    if unprotected := classes_without_images(job):
        job.control.note(
            f"{unprotected} of the model's {len(job.label_schema.labels)} classes have no validation images. "
            "The budget does not protect them."
        )


def check_export(job: Job) -> None:
    if job.network.module is None:
        return
    job.control.step("Exporting to OpenVINO")
    exported = CompiledModel(job.network.export())
    for batch in job.training_inputs(_EXPORT_CHECK_IMAGES, job.network.preprocessing, "Checking the export"):
        expected = job.network.run(batch)
        if not np.isfinite(expected).all():
            raise InputError("The model's outputs are not finite. Its weights are probably damaged.")
        error = np.abs(exported(batch) - expected).max() / max(np.abs(expected).max(), 1e-6)
        if not error <= _EXPORT_TOLERANCE:
            raise JobFailed(
                f"The OpenVINO export does not match PyTorch: outputs differ by {error:.0%} of their size. "
                "Tracing cannot follow a forward() that branches on the image or draws random numbers."
            )


def _load(
    problem: Problem, environment: TaskEnvironment, dataset: DatasetEntity, *, training: bool
) -> tuple[Network, DatasetEntity]:
    template, parent, labels = environment.model_template, environment.model, environment.label_schema
    options = problem.options.parse(environment.hyper_parameters.task_options, "task_options.")
    dataset = problem.configure(dataset, options)
    if parent:
        if parent.task != problem.name:
            raise InputError(f"The entity is for the task '{parent.task}', not '{problem.name}'.")
        if template.weights:
            raise InputError("A model entity brings its own weights. Give either the entity or the weights.")
        own_model = str(template.model) if isinstance(template.model, Path) else template.model
        network = restore_network(parent, problem, own_model)
    elif training:
        network = problem.load_network(template, new_head=len((labels or dataset.label_schema).labels))
    else:
        network = problem.load_network(template)

    overrides = environment.hyper_parameters.preprocessing
    first = open_picture(dataset[0].media)
    if isinstance(first, np.ndarray):
        channels, height, width = first.shape
        plain = Preprocessing(input_size=(height, width), mean=(0,) * channels, std=(1,) * channels, known=False)
        network.preprocessing = network.preprocessing if parent else plain
    elif not network.has_own_preprocessing and overrides.mean is None:
        network.notes.append(
            "The model has no config of its own, so ImageNet's preprocessing is assumed. "
            "Set preprocessing.mean, std and input_size if it was trained otherwise."
        )
    if network.shorter_side and network.preprocessing.known and not overrides.input_size:
        height, width = network.preprocessing.input_size = _typical_size(dataset, *network.shorter_side)
        network.notes.append(
            f"Images are stretched to {height}x{width}, which suits their typical shape. "
            "Set preprocessing.input_size if the model will run at another size."
        )
    network.preprocessing = network.preprocessing.overridden(overrides)
    if problem.needs_whole_image:
        if overrides.resize == "crop" or overrides.crop_pct not in (None, 1):
            raise InputError(f"The task '{problem.name}' needs whole images. Leave preprocessing's crop out.")
        network.preprocessing = network.preprocessing.model_copy(update={"resize": "stretch", "crop_pct": 1.0})

    dataset = problem.match_labels(dataset, labels or network.label_schema, problem.count_classes(network))
    network.label_schema = replace(dataset.label_schema, domain=problem.domain)
    return network, replace(dataset, label_schema=network.label_schema)


def _typical_size(dataset: DatasetEntity, least: int, most: int) -> tuple[int, int]:
    """The images' median shape, with its shorter side within these bounds, in multiples of a backbone's stride."""
    some = dataset.items[:: math.ceil(len(dataset) / _SIZING_IMAGES)]
    sizes = np.array([np.asarray(open_picture(item.media)).shape[:2] for item in some])
    aspect = np.clip(np.median(sizes[:, 1] / sizes[:, 0]), 1 / _WIDEST, _WIDEST)
    shorter = np.clip(np.median(sizes.min(1)), least, most)
    height, width = (_STRIDE * max(round(shorter * max(1, side) / _STRIDE), 1) for side in (1 / aspect, aspect))
    return height, width


def _say_what_was_found(control: Control, network: Network, dataset: DatasetEntity, splits: Splits) -> None:
    for note in network.notes + dataset.notes:
        control.note(note)
    if not network.preprocessing.known:
        control.note("The images came as ready tensors, so the result takes such tensors and not raw images.")
    if splits.duplicates_left_out:
        control.note(f"{splits.duplicates_left_out} training images also stand in another split, and were left out.")
    if splits.validation_set_aside:
        control.note(
            f"There is no validation split, so {len(splits.validation)} training images were set aside. "
            "A model that was trained on this data has probably seen them, and may lose more on new images."
        )


def _model_hash(network: Network) -> str:
    digest = hashlib.sha256()
    if network.module is None:
        for node in network.export().get_ordered_ops():
            digest.update(node.data.tobytes() if node.get_type_name() == "Constant" else node.get_type_name().encode())
    else:
        digest.update(repr([type(layer).__name__ for layer in network.module.modules()]).encode())
        for tensor in network.module.state_dict().values():
            digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
