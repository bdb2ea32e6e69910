"""Training without a budget, and scoring a model as it stands."""

import math
from functools import partial
from typing import Any

from otx_opt.data.images import open_picture
from otx_opt.deploy.deployed import DeployedModel
from otx_opt.deploy.ir import Description, finished
from otx_opt.entities.dataset import DatasetEntity, Subset
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.errors import InputError, JobFailed
from otx_opt.launch import is_main_process
from otx_opt.problem import Problem
from otx_opt.recipe.execution import run_recipe
from otx_opt.recipe.recipe import Recipe
from otx_opt.search.control import OutOfTime
from otx_opt.search.job import Job
from otx_opt.task.loading import load_inputs
from otx_opt.task.preparation import check_export


def train_dense(job: Job, recipe: Recipe) -> dict[str, Any] | None:
    """Trains, then scores the exported file, which becomes the job's baseline. None in a process that only helps."""
    if job.network.module is None:
        raise InputError("An ONNX or IR file cannot be trained. Give a PyTorch model.")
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
    job.control.time_limit = math.inf
    check_export(job)
    try:
        # A run with a model_dir may be one of many, and too short to learn much.
        job.gate.set_original(job.network, check=job.run_config.model_dir is None)
    except InputError as error:
        raise JobFailed(f"Training did not learn the data. Try more epochs or another rate. {error}") from error
    return {
        "metric": job.gate.scoring.metric.name,
        **job.gate.baseline.model_dump(),
        "sparsity": job.network.sparsity(),
        "evaluations": job.evaluations,
        "notes": job.control.notes,
    }


def score_as_it_stands(problem: Problem, environment: TaskEnvironment, dataset: DatasetEntity) -> tuple[str, float]:
    """The metric, and the score of the model's export on the validation images."""
    inputs = load_inputs(problem, environment, dataset, quantizers=True)
    network, items = inputs.network, inputs.dataset.get_subset(Subset.VALIDATION).items
    description = Description(problem.name, inputs.dataset.label_schema, network.preprocessing)
    graph = finished(network.export(), partial(problem.finish, network), problem.output_names)
    description.write(graph, {})
    model, targets = DeployedModel(graph, type(problem)), [item.target for item in items]
    metric = problem.metric_named(environment.hyper_parameters.job.metric, description.label_schema)
    outputs = (model.outputs(open_picture(item.media)) for item in items)
    return metric.name, metric.score(problem.summarize(outputs, targets, description), targets)
