"""Everything that is loaded and checked before a job's long work begins."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import torch

from otx_opt.data.splits import make_splits, shuffled
from otx_opt.entities.dataset import DatasetEntity, Subset
from otx_opt.entities.environment import OptimizationParameters, TaskEnvironment
from otx_opt.entities.model import BASELINE_FOLDER, ModelEntity
from otx_opt.errors import InputError, JobFailed, concerning
from otx_opt.exports.making import check_export_options
from otx_opt.gate.evaluator import Evaluator
from otx_opt.gate.gate import open_gate
from otx_opt.gate.scoring import Scoring
from otx_opt.job.control import Control
from otx_opt.job.data import JobData
from otx_opt.job.job import Job, Terms
from otx_opt.job.machine import describe_machine
from otx_opt.job.teacher import Teacher
from otx_opt.job.workspace import BASELINE, Workspace
from otx_opt.network.finishing import to_openvino
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.pipeline.answering import answer_unlabelled
from otx_opt.pipeline.conclusion import note_unprotected_classes, seconds_to_conclude
from otx_opt.pipeline.execution import check_recipe
from otx_opt.pipeline.loading import has_labels, load_inputs
from otx_opt.pipeline.opening_notes import say_what_no_labels_mean, say_what_was_found
from otx_opt.pipeline.preprocessing_check import settle_preprocessing, with_changes
from otx_opt.recipe.composition import continued
from otx_opt.recipe.recipe import Recipe
from otx_opt.runtimes.base import Runtime
from otx_opt.runtimes.choice import RUNTIMES
from otx_opt.runtimes.ir import IR_FILES, Description, entity_model, stages_of
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.problem import Problem

_EXPORT_CHECK_IMAGES = 8
_REHEARSAL_IMAGES = 48
# Each candidate is run on the unlabelled images that serve as evidence, so their number follows the input size.
_EVIDENCE_PIXELS = 1000 * 224 * 224
_EXPORT_TOLERANCE = 0.01
_QUANTIZED = {"FakeQuantize", "QuantizeLinear", "DequantizeLinear"}


@contextmanager
def open_job(
    problem: Problem,
    environment: TaskEnvironment,
    dataset: DatasetEntity,
    recipe: Recipe,
    control: Control,
    folder: Path,
    parameters: OptimizationParameters,
    mode: str,
    may_train: bool,
) -> Iterator[Job]:
    options = environment.hyper_parameters
    further = dataset.get_subset(Subset.UNLABELED).items if problem.takes_unlabelled() and mode != "train" else []
    dataset = replace(dataset, items=[item for item in dataset if item.subset != Subset.UNLABELED])
    if not dataset.items:
        raise InputError("The dataset holds no images.")
    # Training reseeds torch at each step. The caller's own random state is put back afterwards.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.job.seed)
        trains_first = may_train and recipe.dense_epochs > 0 and bool(recipe.active_stages[0].scheduled)
        inputs = load_inputs(
            problem,
            environment,
            dataset,
            trains=mode == "train",
            may_train_head=trains_first,
            # An entity's INT8 is in its IR. A checkpoint has only its quantizers.
            quantizers=mode == "export" and environment.model is None,
            confined=parameters.confined,
        )
        network, dataset = inputs.network, inputs.dataset
        if is_rehearsal := mode == "rehearse":
            dataset, further = replace(dataset, items=shuffled(dataset.items)[:_REHEARSAL_IMAGES]), []
        splits = make_splits(
            replace(dataset, items=dataset.items + further),
            options.job.seed,
            lambda hashes, total: control.track("Checking images", hashes, total),
            0 if parameters.validation_fn else _EVIDENCE_PIXELS // math.prod(network.preprocessing.input_size),
        )
        say_what_was_found(control, network, dataset, splits)
        if not (is_labelled := has_labels(problem, dataset)):
            say_what_no_labels_mean(
                control, problem, network, environment, scores_itself=bool(parameters.validation_fn)
            )
        _check_model(problem, network, RUNTIMES[options.job.runtime])
        control.step("Exporting to OpenVINO")
        control.progress(5)

        identity = {
            "options": options.model_dump(
                exclude={"job": {"time_limit", "exports", "original_interface"}, "recipe": True}
            ),
            "budget": options.budget,
            "recipe": recipe.data,
            "may_train": may_train,
            "teacher": environment.teacher and environment.teacher.id,
            "labels": dataset.label_schema.names,
            "multi_label": dataset.label_schema.multi_label,
            "preprocessing": network.preprocessing.model_dump(),
            "data": splits.fingerprint,
            "model": is_rehearsal or _model_hash(problem, network),
            "parent": environment.model and environment.model.id,
            "validation_fn": parameters.validation_fn and _identity_of(parameters.validation_fn),
            "machine": describe_machine(),  # INT8 scores and all timings hold for one kind only
        }
        fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        workspace = Workspace(folder, fingerprint, resume=parameters.resume)
        try:
            if workspace.resumed:
                control.note("The job went on from work that an earlier run had left.")
                control.elapsed = max(control.elapsed, workspace.read("elapsed") or 0)
            terms = Terms(
                may_train=may_train,
                budget_only=recipe.has_own_aim,
                confined=parameters.confined,
                run_config=parameters.run_config,
                validation_fn=parameters.validation_fn,
                recipe_text=recipe.to_yaml(),
                history_text=continued(inputs.history, recipe).to_yaml(),
                baseline_epoch=math.inf if mode == "train" else recipe.dense_epochs if inputs.has_new_head else 0,
            )
            data = JobData(splits, dataset.label_schema, control, options.job.seed, problem.smallest_crop)
            data.has_labels = is_labelled
            teacher = Teacher(lambda: job, _teacher(environment, dataset), shares_features=not network.edits.resized)
            job: Job = Job(problem, options, terms, data, network, network, control, workspace, teacher)
            _check_options(job, recipe)
            if is_rehearsal:
                yield job
                return
            sample = shuffled([splits.validation[place] for place in splits.independent])
            sample += [item for item in splits.train if item.target is not None]
            evaluator = Evaluator(type(problem), data.loader, control)
            settle = partial(settle_preprocessing, problem, environment, inputs, evaluator, sample)
            job.network = job.start = with_changes(network, control, *workspace.remember("preprocessing", settle))
            yield job
        except InputError:
            if not workspace.resumed and not workspace.holds_long_work():
                workspace.discard()  # other input makes it another job
            raise
        finally:
            workspace.release()


def _check_options(job: Job, recipe: Recipe) -> None:
    with concerning("job.metric"):
        metric = job.metric
    with concerning("job.budgets"):
        Scoring(job.problem, job.data.label_schema, job.options.job, metric)
    with concerning("recipe"):
        check_recipe(recipe, job)
    with concerning("job.exports"):
        for export in job.options.job.exports:
            check_export_options(job, export)


def score_original(job: Job, parent: ModelEntity | None) -> None:
    """The baseline is the first ancestor, so that the drops of successive jobs add up to one budget."""
    check_export(job)
    ancestor = None
    if parent and not job.terms.baseline_epoch and BASELINE_FOLDER + IR_FILES[0] in parent.data_keys:
        ancestor = entity_model(parent, BASELINE_FOLDER)
    answer_unlabelled(job, ancestor)
    if ancestor is not None:
        open_gate(job, parent)
    elif job.terms.baseline_epoch and not job.workspace.candidate_folder(BASELINE).exists():
        job.control.note(
            f"The budget counts from the model at epoch {job.terms.baseline_epoch:g}, before the recipe compresses it."
        )
        return
    else:
        open_gate(job)
    job.control.reserve = seconds_to_conclude(job)
    note_unprotected_classes(job)


def check_export(job: Job) -> None:
    """Rounding can tip either way in two runtimes, so only a float model must match."""
    if not job.network.is_editable or hasattr(job.network.module, QUANTIZERS) or job.network.simulation:
        return
    job.control.step("Exporting to OpenVINO")
    exported = CompiledModel(job.network.export())
    for batch in job.data.training_inputs(_EXPORT_CHECK_IMAGES, job.network.preprocessing, "Checking the export"):
        expected, found = (
            np.concatenate([each.ravel() for each in one.outputs(batch)]) for one in (job.network, exported)
        )
        if not np.isfinite(expected).all():
            raise InputError("The model's outputs are not finite. Its weights are probably damaged.")
        error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-6)
        if not error <= _EXPORT_TOLERANCE:
            raise JobFailed(
                f"The OpenVINO export does not match PyTorch: outputs differ by {error:.0%} of their size. "
                "Tracing cannot follow a forward() that branches on the image or draws random numbers."
            )


def _check_model(problem: Problem, network: Network, runtime: Runtime) -> None:
    graphs = [] if network.is_editable else stages_of(network.export())
    if any(node.get_type_name() in _QUANTIZED for graph in graphs for node in graph.get_ops()):
        with concerning("model"):
            raise InputError("The model's file is already quantized. Give the float model that it was made from.")
    if not runtime.runs_ir and (not network.is_editable or "onnx" not in problem.export_formats):
        cause = "The task does not export to ONNX." if network.is_editable else " ".join(network.key_notes[-1:])
        with concerning("job.runtime"):
            raise InputError(
                f"The runtime {runtime.name} needs a model that PyTorch can run. {cause} Leave --runtime out."
            )


def _teacher(environment: TaskEnvironment, dataset: DatasetEntity) -> ov.Model | None:
    if environment.teacher is None:
        return None
    graph = entity_model(environment.teacher)
    if Description.read(graph).label_schema.names != dataset.label_schema.names:
        raise InputError("The teacher has other classes than the model, or has them in another order.")
    return graph


def _identity_of(function: Callable[..., object]) -> str:
    """As far as that can be told. Its data may change unseen."""
    code = getattr(function, "__code__", None)
    return getattr(function, "__qualname__", type(function).__name__) + (code.co_code.hex() if code else "")


def _model_hash(problem: Problem, network: Network) -> str:
    """Of what the model computes, as its export shows it, and of the weights that training would start from."""
    digest, places = hashlib.sha256(), dict[ov.Node, int]()
    for node in to_openvino(problem, network).get_ordered_ops():
        places[node] = len(places)
        inputs = [(places[value.node], value.index) for value in node.input_values()]
        is_constant = node.get_type_name() == "Constant"
        settings = (str(node.output(0).element_type), list(node.shape)) if is_constant else node.get_attributes()
        digest.update(
            repr((node.get_type_name(), inputs, settings)).encode() + (node.data.tobytes() if is_constant else b"")
        )
    for tensor in network.module.state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
