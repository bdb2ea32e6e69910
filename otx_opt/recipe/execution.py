"""Runs a recipe's stages on a job."""

from otx_opt.recipe.recipe import Recipe, Stage
from otx_opt.runner.hooks import Checkpoints, StageProgress
from otx_opt.runner.runner import Runner
from otx_opt.search.job import Job

_PROGRESS = (10, 95)


def run_recipe(recipe: Recipe, job: Job) -> None:
    """A resumed job runs every stage again. The gate and the checkpoints make finished work instant."""
    per_weight = (_PROGRESS[1] - _PROGRESS[0]) / sum(stage.options.weight for stage in recipe.stages)
    start = float(_PROGRESS[0])
    for stage in recipe.stages:
        job.control.span = (start, start := start + per_weight * stage.options.weight)
        if _is_due(stage, job):
            _run_stage(stage, job)
        job.control.stage_progress(1)


def _is_due(stage: Stage, job: Job) -> bool:
    when = stage.options.when
    if when == "never" or (when == "over_budget" and not job.gate.standings.needs_accuracy()):
        return False
    if stage.needs_torch_model and job.network.module is None:
        job.control.note(f"The stage '{stage.name}' was skipped: it needs a PyTorch model, not an ONNX or IR file.")
        return False
    if stage.options.epochs and not job.may_train:
        job.control.note(f"The stage '{stage.name}' was skipped: it trains, and this job is post-training only.")
        return False
    return True


def _run_stage(stage: Stage, job: Job) -> None:
    for modifier in stage.modifiers:
        modifier.apply(job)
    if stage.options.epochs:
        job.network = job.network.cloned(stage.name)
        hooks = [hook for modifier in stage.modifiers for hook in modifier.hooks()]
        epochs = job.options.learning_parameters.num_iters or stage.options.epochs
        Runner(job, stage.name, [*hooks, StageProgress(), Checkpoints()], epochs).run()
