"""Finds the model that an export is made of: a job's result, or an entity."""

import shutil
from pathlib import Path

from otx_opt.entities.model import ModelEntity, ModelPrecision
from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate, ExportRecord, Report
from otx_opt.errors import BudgetNotMet, InputError, JobCancelled, first_line
from otx_opt.exports.formats import Source
from otx_opt.exports.making import make_export
from otx_opt.files import atomic_path
from otx_opt.job.job import Job
from otx_opt.network.simulation import apply_simulation
from otx_opt.pipeline.execution import run_stages
from otx_opt.pipeline.preparation import score_original
from otx_opt.recipe.recipe import Recipe
from otx_opt.runtimes.ir import ONNX_FILE, Description, entity_model


def add_exports(job: Job, report: Report) -> None:
    """An export that fails or misses the budget is left out, and costs the job nothing else."""
    shutil.rmtree(job.outputs / "exports", ignore_errors=True)
    if report.verdict != "accepted" or not job.options.job.exports:
        return
    for options in job.options.job.exports:
        staging = job.workspace.folder / "export"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            record = make_export(job, _source_of(job, report.lineage()), options, staging)
        except JobCancelled:
            raise
        except Exception as error:  # each exporter has its own
            job.control.note(f"The {options.format} export failed. {first_line(error)}")
            continue
        if any(each.name == record.name for each in report.exports):
            record.name += f"-{len(report.exports) + 1}"
        report.exports.append(record)
        if record.within_budget:
            (job.outputs / "exports").mkdir(parents=True, exist_ok=True)
            staging.replace(job.outputs / "exports" / record.name)
        else:
            job.control.note(f"{_miss(job, record)} It was left out.")
    report.notes, report.seconds = job.control.notes, job.control.elapsed


def export_alone(job: Job, recipe: Recipe, parent: ModelEntity | None, folder: Path) -> ExportRecord:
    if job.network.simulation or (parent and "SIMULATION" in (each.name for each in parent.optimization_methods)):
        raise InputError("This model is a simulation of other number formats, which no runtime has. Optimize it first.")
    score_original(job, parent)
    source, standings = _source_in(job, parent), job.gate.standings
    if recipe.active_stages:
        run_stages(recipe, job)
        if (candidate := standings.best() or standings.nearest()) and not recipe.has_own_aim:
            source = _source_of(job, standings.lineage(candidate))
        else:
            source = Source.of(
                job, job.network, source.is_quantized, _settings(job, []) if recipe.quantization else source.settings
            )
    with atomic_path(folder) as staging:
        if not (record := make_export(job, source, job.options.job.exports[0], staging)).within_budget:
            raise BudgetNotMet(f"{_miss(job, record)} Nothing was written.")
    return record


def _source_in(job: Job, parent: ModelEntity | None) -> Source:
    if not parent or ModelPrecision.INT8 not in parent.precision:
        return Source.of(job, job.network, False, _settings(job, []))
    graph, settings = entity_model(parent), _settings(job, parent.report.lineage() if parent.is_optimized() else [])
    described = Description.read(graph)
    fits = ONNX_FILE not in parent.data_keys and described.preprocessing == job.network.preprocessing
    return Source(job.network, True, graph if fits else None, settings, described.inference_precision)


def _source_of(job: Job, lineage: list[Candidate]) -> Source:
    chosen, graph = lineage[-1], job.gate.store.finished(lineage[-1].name)
    network = start = job.start
    if start.module is not None:
        clone = start.cloned(chosen.weights, preprocessing=Description.read(graph).preprocessing)
        network = job.with_weights_of(chosen, clone)
        network.simulation = job.network.simulation
        apply_simulation(network.torch_module, network.simulation)
    quantized = chosen.precision == "INT8"
    int8 = graph if quantized and job.gate.runtime == "openvino" else None
    return Source(network, quantized, int8, _settings(job, lineage), chosen.inference_precision)


def _settings(job: Job, lineage: list[Candidate]) -> QuantizationSettings:
    """Those that the model was quantized with, float layers included."""
    details = {key: value for step in lineage for key, value in step.details.items()}
    scheduled = None if "quantization" in details else Recipe.load(job.history_text).quantization
    settings = scheduled or QuantizationSettings(**details.get("quantization", {}))
    return settings.model_copy(update={"ignore": settings.ignore + details.get("float_layers", [])})


def _miss(job: Job, record: ExportRecord) -> str:
    return (
        f"In {record.runtime}, the export {record.name} loses {record.drop:.2f} points against the original, and does "
        f"not keep the budget of {job.gate.standings.goal.budget:g}."
    )
