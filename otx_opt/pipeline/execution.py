"""Runs a recipe's stages on a job."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.errors import InputError, require_extra
from otx_opt.gate.standings import RESULT, UNFINISHED
from otx_opt.job.control import OutOfTime
from otx_opt.job.job import Job
from otx_opt.modifiers.base import Pass
from otx_opt.modifiers.passes.saving import METADATA_FILE, write_metadata
from otx_opt.modifiers.quantization.aware_training import propose_as_it_is
from otx_opt.recipe.recipe import Recipe, Stage
from otx_opt.runner.attached import OneShot
from otx_opt.runner.checkpoints import Checkpoints, NumberedCheckpoints
from otx_opt.runner.hook import Hook
from otx_opt.runner.logs import Logs, LossFile
from otx_opt.runner.runner import Runner
from otx_opt.runner.timeline import BestCheckpoints, Timeline
from otx_opt.runner.validation import StageProgress

_PROGRESS = (10, 95)


def check_recipe(recipe: Recipe, job: Job) -> None:
    """All that can be told before the long work begins."""
    for name in job.terms.run_config.loggers:
        require_extra(name, name)
    if not job.network.is_editable and (recipe.timeline or recipe.modifiers("pass")):
        raise InputError("This recipe changes a PyTorch model, and the job's file has no PyTorch form.")
    obstacles = [None if stage.scheduled else _obstacle(stage, job) for stage in recipe.active_stages]
    if obstacles and all(obstacles):
        raise InputError(
            f"'{recipe.options.name}' can do nothing here: {obstacles[0]}. Take the preset nncf_quantization."
        )
    for note in recipe.options.notes:
        job.control.note(note)
    for modifier in recipe.modifiers():
        modifier.check(job)
    OneShot(job).apply(recipe.timeline, recipe.max_epochs, check_only=True)


def run_recipe(recipe: Recipe, job: Job) -> None:
    """A resumed job runs every stage again. The gate and the checkpoints make finished work instant."""
    complete = run_stages(recipe, job)
    if job.opened_gate and (recipe.has_own_aim or not complete):
        job.control.enforces_limit = False
        name, technique = (RESULT, "the recipe") if complete else (UNFINISHED, "a part of the recipe")
        job.gate.standings.is_cut_short = not complete
        network, settings = job.network.revised(name), recipe.quantization or QuantizationSettings()
        job.gate.judge(name, lambda: propose_as_it_is(job, network, f"{technique} {recipe.options.name}", settings))


def run_stages(recipe: Recipe, job: Job) -> bool:
    """Says whether every modifier has reached its target."""
    # All scheduled stages share one timeline, which runs in the place of the first.
    scheduled = [stage for stage in recipe.active_stages if stage.scheduled]
    stages = [stage for stage in recipe.active_stages if all(stage is not later for later in scheduled[1:])]
    per_weight = (_PROGRESS[1] - _PROGRESS[0]) / (sum(stage.options.weight for stage in stages) or 1)
    start, complete = float(_PROGRESS[0]), True
    for place, stage in enumerate(stages):
        job.stage = stage.name
        job.control.span = (start, start := start + per_weight * stage.options.weight)
        if stage.scheduled:
            complete = _run_timeline(recipe, scheduled, job)
        elif _is_due(stage, job):
            with _leaving_time(job, stage, stages[place + 1 :]):
                _run_stage(stage, job)
        job.control.stage_progress(1)
        if not complete:
            break
    return complete


@contextmanager
def _leaving_time(job: Job, stage: Stage, later: Sequence[Stage]) -> Iterator[None]:
    """A search would take all the time there is, and later stages may need their share."""
    is_searching = any(each.kind == "pruning" for each in stage.modifiers)
    seconds = sum(each.seconds_needed(job) for other in later for each in other.modifiers) if is_searching else 0
    job.control.reserve += seconds
    try:
        yield
    except OutOfTime:
        if not seconds:
            raise
    finally:
        job.control.reserve -= seconds


def _is_due(stage: Stage, job: Job) -> bool:
    if stage.options.when == "over_budget" and not job.gate.standings.needs_accuracy():
        return False
    if stage.options.when == "little_room" and not job.gate.standings.has_little_room():
        return False
    if reason := _obstacle(stage, job):
        job.control.note(f"The stage '{stage.name}' was skipped: {reason}.")
    return not reason


def _obstacle(stage: Stage, job: Job) -> str | None:
    if stage.needs_torch_model and not job.network.is_editable:
        return "the model's file has no PyTorch form"
    if not job.runtime.runs_ir and any(each.needs_openvino for each in stage.modifiers):
        return "it works on OpenVINO's models only"
    if stage.options.epochs and not job.terms.may_train and not stage.has_passes:
        return "it trains, and this job is post-training only"
    return None


def _apply(stage: Stage, job: Job) -> None:
    passes = []
    for key, modifier in zip(stage.keys, stage.modifiers, strict=True):
        if isinstance(modifier, Pass):
            job.control.step(f"Running the pass {key}")
            passes.append(modifier)
        modifier.apply(job)
    if passes:
        write_metadata(job, passes[-1], job.outputs / METADATA_FILE)


def _run_stage(stage: Stage, job: Job) -> None:
    _apply(stage, job)
    if stage.options.epochs and job.terms.may_train:
        hooks = [hook for modifier in stage.modifiers for hook in modifier.hooks()]
        _runner(job, stage.name, hooks, job.options.learning_parameters.num_iters or stage.options.epochs).run()


def _run_timeline(recipe: Recipe, stages: Sequence[Stage], job: Job) -> bool:
    name, modifiers = stages[0].name if len(stages) == 1 else "timeline", [m for s in stages for m in s.modifiers]
    for stage in stages:
        _apply(stage, job)
    if not job.terms.may_train or not (recipe.max_epochs or job.terms.run_config.sets_length):
        job.network = job.network.cloned(name)
        job.control.note("The recipe's sparsity and quantization were applied at once, without training.")
        OneShot(job).apply(recipe.timeline, recipe.max_epochs)
        return True

    timeline, epochs = recipe.timeline, recipe.max_epochs
    hooks = [Timeline(timeline, epochs), *(hook for modifier in modifiers for hook in modifier.hooks())]
    targets = [each.target_epoch for each in timeline if each.target_epoch is not None]
    runner = _runner(job, name, hooks + ([BestCheckpoints(timeline)] if epochs else []), epochs)
    runner.seconds_kept_back = 3 * job.control.baseline_seconds
    runner.ends_in_order = True
    runner.run()
    if runner.step < runner.total_steps and not runner.should_stop:
        job.control.note(f"The time limit ended the recipe at epoch {runner.now:.3g} of {recipe.max_epochs}.")
        if job.terms.baseline_epoch < math.inf and not job.opened_gate:
            raise OutOfTime
    return all(target <= runner.advanced_to for target in targets)


def _runner(job: Job, name: str, hooks: list[Hook], epochs: float) -> Runner:
    job.network = job.network.cloned(name)
    checkpoints = NumberedCheckpoints() if job.terms.run_config.model_dir else Checkpoints()
    return Runner(job, name, [*hooks, StageProgress(), LossFile(), checkpoints, Logs()], epochs)
