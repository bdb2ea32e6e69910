"""Turns a finished job into the files of a model entity."""

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import yaml

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.model import (
    BASELINE_FOLDER,
    ModelConfiguration,
    ModelEntity,
    ModelFormat,
    ModelOptimizationType,
    ModelPrecision,
    OptimizationMethod,
)
from otx_opt.entities.report import Report, Subject
from otx_opt.errors import InputError, first_line
from otx_opt.files import atomic_path, write_with_parents
from otx_opt.gate.model_store import ModelStore
from otx_opt.job.job import Job
from otx_opt.job.memory import return_free_memory
from otx_opt.job.workspace import BASELINE
from otx_opt.network.compact import CANDIDATE_WEIGHTS, compact_weights
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.network.storage import network_state
from otx_opt.pipeline.gallery import comparisons
from otx_opt.pipeline.loading import RECIPE_FILE
from otx_opt.recipe.recipe import Recipe
from otx_opt.report.html import Comparison, render_html
from otx_opt.runtimes.choice import kept_files

CHECKSUMS = "checksums.json"


@dataclass
class Result:
    task: str
    configuration: ModelConfiguration
    files: dict[str, bytes]
    modelinfo: dict[str, Any]
    """What becomes weights.pth."""
    optimization_type: ModelOptimizationType
    methods: list[str]
    parent: str | None
    scored_test_sets: list[str]

    def fill(self, entity: ModelEntity, modelinfo: dict[str, Any]) -> None:
        weights = io.BytesIO()
        torch.save(modelinfo, weights)
        for key, data in (self.files | {"weights.pth": weights.getvalue()}).items():
            entity.set_data(key, data)
        post_training = self.optimization_type == ModelOptimizationType.POT
        entity.task, entity.configuration = self.task, self.configuration
        entity.model_format = ModelFormat.OPENVINO if post_training else ModelFormat.BASE_FRAMEWORK
        entity.optimization_type = self.optimization_type
        entity.optimization_methods = [OptimizationMethod[method] for method in self.methods]
        entity.precision = [ModelPrecision.INT8 if "QUANTIZATION" in self.methods else ModelPrecision.FP32]
        entity.parent, entity.scored_test_sets = self.parent, self.scored_test_sets

    def write_unmet(self, folder: Path) -> None:
        with atomic_path(folder) as staging:
            for key, data in self.files.items():
                write_with_parents(staging / key, data)
            hashes = {key: hashlib.sha256(data).hexdigest() for key, data in self.files.items()}
            write_with_parents(staging / CHECKSUMS, json.dumps(hashes, indent=2).encode())


def read_unmet(folder: Path, key: str) -> bytes:
    """One file that `write_unmet` wrote. Folders with a report of version 1 have no checksums."""
    try:
        data = (folder / key).read_bytes()
        if json.loads((folder / "report.json").read_bytes())["format_version"] == 1:
            return data
        expected = json.loads((folder / CHECKSUMS).read_bytes())[key]
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read {key} in {folder}, which is damaged: {first_line(error)}.") from error
    if hashlib.sha256(data).hexdigest() != expected:
        raise InputError(f"{folder / key} differs from its hash in {CHECKSUMS}: it was changed or damaged.")
    return data


def optimized_result(
    job: Job, report: Report, environment: TaskEnvironment, dataset: DatasetEntity, recipe: Recipe
) -> Result:
    job.control.step("Writing the result")
    return_free_memory()
    result = _plain_result(job, environment, dataset, recipe)
    trains = job.terms.may_train and job.network.is_editable
    result.optimization_type = ModelOptimizationType.NNCF if trains else ModelOptimizationType.POT
    result.files |= report_files(report, comparisons(job, report)) | _ir_files(job, BASELINE, BASELINE_FOLDER)
    if report.test and not report.test.repeat:
        result.scored_test_sets.append(job.data.splits.test_fingerprint)

    chosen = report.lineage()[-1] if report.verdict == "accepted" else None
    standings, store = job.gate.standings, job.gate.store
    plain = standings[report.plain_candidate] if report.plain_candidate else chosen
    if chosen and plain:
        state = store.weights(plain)
        result.modelinfo = modelinfo(state, result.configuration, chosen.input_size) | chosen.settings
        result.methods = chosen.methods
        result.files |= _ir_files(job, chosen.name, "")
    for other in report.candidates:
        if other.kept:
            prefix, folder = f"candidates/{other.name}/", job.workspace.candidate_folder(other.name)
            result.files |= _ir_files(job, other.name, prefix)
            result.files[prefix + "inspection.json"] = (folder / "inspection.json").read_bytes()
    pickable = [each for each in report.candidates if each.kept or each is chosen]
    parts = [*pickable, *(standings[stage.candidate] for each in pickable for stage in each.details.stages)]
    if others := {each.weights: each for each in parts if not (plain and each.weights == plain.weights)}:
        result.files[CANDIDATE_WEIGHTS] = compact_weights((key, store.weights(each)) for key, each in others.items())
    return result


def subject_of(environment: TaskEnvironment, dataset: DatasetEntity) -> Subject:
    """Files go by their names alone, since a report is passed around."""

    def named(source: object) -> str | None:
        if isinstance(source, str | Path):
            return Path(source).resolve().name if Path(source).exists() else str(source)
        return None if source is None else type(source).__name__

    template, parent = environment.model_template, environment.model
    model = " with ".join(filter(None, map(named, (template.model, template.weights or (parent and parent.folder)))))
    return Subject(model=model or None, data=named(dataset.folder), date=datetime.now(UTC).replace(microsecond=0))


def dense_result(
    job: Job, scores: dict[str, Any], environment: TaskEnvironment, dataset: DatasetEntity, recipe: Recipe
) -> Result:
    result = _plain_result(job, environment, dataset, recipe)
    result.files |= _ir_files(job, BASELINE, "") | {"training.json": json.dumps(scores, indent=2).encode()}
    result.methods = ["QUANTIZATION"] * hasattr(job.network.module, QUANTIZERS) + job.network.applied_methods
    result.modelinfo = modelinfo(network_state(job.network), result.configuration, job.network.preprocessing.input_size)
    result.modelinfo |= ModelStore(job).description(BASELINE).settings
    result.modelinfo["meta"]["nncf_enable_compression"] = False
    return result


def report_files(report: Report, changed: Sequence[Comparison] = ()) -> dict[str, bytes]:
    return {
        "report.json": report.model_dump_json(indent=2).encode(),
        "report.html": render_html(report, changed).encode(),
    }


def modelinfo(state: dict[str, Any], configuration: ModelConfiguration, input_size: tuple[int, int]) -> dict[str, Any]:
    """The keys of OTX's weights.pth."""
    labels = configuration.label_schema or LabelSchemaEntity([])
    groups = configuration.configurable_parameters.model_dump(mode="json", exclude={"recipe"})
    return {
        "model": state,
        "config": {name: {key: {"value": value} for key, value in group.items()} for name, group in groups.items()},
        "labels": {name: labels.color(index) for index, name in enumerate(labels.names)},
        "VERSION": 1,
        "meta": {"nncf_enable_compression": True},
        "input_size": tuple(input_size),
    }


def config_text(source: dict[str, Any], options: Hyperparameters) -> bytes:
    return yaml.safe_dump(source | options.model_dump(mode="json"), sort_keys=False, allow_unicode=True).encode()


def _plain_result(job: Job, environment: TaskEnvironment, dataset: DatasetEntity, recipe: Recipe) -> Result:
    options = job.options.model_copy(deep=True)
    options.nncf_optimization.maximal_accuracy_degradation = job.options.budget
    options.recipe = recipe.data
    template, parent = environment.model_template, environment.model
    model, weights = template.model, template.weights
    if parent:
        model, weights = (model, parent.folder) if model else (parent.folder, None)
    source = {
        "task": job.problem.name,
        "model": _as_text(model),
        "weights": _as_text(weights),
        "data": _as_text(
            None if dataset.folder == dataset.unlabelled_folder and not dataset.has_labels else dataset.folder
        ),
        **({"unlabelled": _as_text(dataset.unlabelled_folder)} if dataset.unlabelled_folder else {}),
        "labels": _as_text(dataset.labels_file),
        "teacher": _as_text(environment.teacher and environment.teacher.folder),
        "post_training_only": not job.terms.may_train,
    }
    outputs = sorted(path for path in job.outputs.rglob("*") if path.is_file() and ".tmp" not in path.parent.name)
    return Result(
        task=job.problem.name,
        configuration=ModelConfiguration(options, job.data.label_schema),
        files={
            "config.yaml": config_text(source, options),
            "label_schema.json": job.data.label_schema.to_json().encode(),
            RECIPE_FILE: job.terms.history_text.encode(),
            **{path.relative_to(job.outputs).as_posix(): path.read_bytes() for path in outputs},
        },
        modelinfo={},
        optimization_type=ModelOptimizationType.NONE,
        methods=[],
        parent=parent.id if parent else None,
        scored_test_sets=list(parent.scored_test_sets) if parent else [],
    )


def _as_text(source: object) -> str | None:
    """A path in full, a spec as it is, and nothing for a live object."""
    if not isinstance(source, str | Path):
        return None
    return str(Path(source).resolve()) if Path(source).exists() else str(source)


def _ir_files(job: Job, candidate: str, prefix: str) -> dict[str, bytes]:
    folder = job.workspace.candidate_folder(candidate)
    return {prefix + name: (folder / name).read_bytes() for name in kept_files(job.runtime)}
