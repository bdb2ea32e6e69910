"""Training without a budget."""

import math
from typing import Any

from otx_opt.errors import InputError, JobFailed
from otx_opt.gate.baseline import measure_baseline
from otx_opt.job.control import OutOfTime
from otx_opt.job.job import Job
from otx_opt.launch import is_main_process
from otx_opt.pipeline.execution import run_recipe
from otx_opt.pipeline.preparation import check_export
from otx_opt.recipe.recipe import Recipe


def train_dense(job: Job, recipe: Recipe) -> dict[str, Any] | None:
    """Trains, then scores the exported file, which becomes the job's baseline. None in a process that only helps."""
    if not job.network.is_editable:
        raise InputError("The model's file has no PyTorch form, so it cannot be trained.")
    check_export(job)
    job.control.progress(10)
    job.control.reserve = 0.1 * job.control.time_limit if math.isfinite(job.control.time_limit) else 0
    job.control.check()
    try:
        run_recipe(recipe, job)
    except OutOfTime:
        job.control.note("The time limit ended the training.")
    if not is_main_process():
        return None
    job.control.enforces_limit = False
    check_export(job)
    try:
        # A run with a model_dir may be one of many, and too short to learn much.
        baseline = measure_baseline(job, check=job.terms.run_config.model_dir is None)
    except InputError as error:
        raise JobFailed(f"Training did not learn the data. Try more epochs or another rate. {error}") from error
    return {
        "metric": job.metric.name,
        **baseline.figures.model_dump(),
        "sparsity": job.network.sparsity(),
        "evaluations": job.evaluations,
        "notes": job.control.notes,
    }
