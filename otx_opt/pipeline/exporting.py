"""Makes a job's exports: of its result, or as its only work."""

import shutil
from dataclasses import replace
from pathlib import Path

from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.report import ExportRecord, Report
from otx_opt.errors import BudgetNotMet, InputError, JobCancelled, first_line
from otx_opt.exports.making import make_export, wanted_exports
from otx_opt.exports.source import Source
from otx_opt.files import atomic_path
from otx_opt.job.job import Job
from otx_opt.pipeline.execution import run_stages
from otx_opt.pipeline.preparation import score_original
from otx_opt.recipe.recipe import Recipe


def add_exports(job: Job, report: Report) -> None:
    """An export that fails or misses the budget is left out, and costs the job nothing else."""
    shutil.rmtree(job.outputs / "exports", ignore_errors=True)
    if report.verdict != "accepted" or not (wanted := wanted_exports(job)):
        return
    for options in wanted:
        staging = job.workspace.folder / "export"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            record = make_export(job, Source.of_candidate(job, report.lineage()[-1]), options, staging)
        except JobCancelled:
            raise
        except Exception as error:  # each exporter has its own
            job.control.note(f"The {options.format} export failed. {first_line(error)}", key=True)
            continue
        if any(each.name == record.name for each in report.exports):
            record.name += f"-{len(report.exports) + 1}"
        report.exports.append(record)
        if record.within_budget:
            (job.outputs / "exports").mkdir(parents=True, exist_ok=True)
            staging.replace(job.outputs / "exports" / record.name)
        else:
            job.control.note(f"{_miss(job, record)} It was left out.", key=record.interface == "original")
    report.notes, report.key_notes, report.seconds = job.control.notes, job.control.key_notes, job.control.elapsed


def export_alone(job: Job, recipe: Recipe, environment: TaskEnvironment, folder: Path) -> ExportRecord:
    parent, own_model = environment.model, environment.model_template.model
    if job.network.simulation or (parent and "SIMULATION" in (each.name for each in parent.optimization_methods)):
        raise InputError("This model is a simulation of other number formats, which no runtime has. Optimize it first.")
    score_original(job, parent)
    source, standings = Source.of_entity(job, parent, own_model), job.gate.standings
    if recipe.active_stages:
        run_stages(recipe, job)
        if (candidate := standings.best() or standings.nearest()) and not recipe.has_own_aim:
            source = Source.of_candidate(job, candidate)
        else:
            changed = Source.of_network(job)
            changed.is_quantized |= source.is_quantized
            source = changed if recipe.quantization else replace(changed, settings=source.settings)
    with atomic_path(folder) as staging:
        if not (record := make_export(job, source, job.options.job.exports[0], staging)).within_budget:
            raise BudgetNotMet(f"{_miss(job, record)} Nothing was written.")
    return record


def _miss(job: Job, record: ExportRecord) -> str:
    return (
        f"In {record.runtime}, the export {record.name} loses {record.drop:.2f} points against the original, and does "
        f"not keep the budget of {job.gate.standings.goal.budget:g}."
    )
