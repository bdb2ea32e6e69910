"""What any training run may use: progress, validation and early stopping."""

import logging

from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.network.finishing import run_without_export
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.runtimes.ir import Description

logger = logging.getLogger("otx_opt")


class StageProgress(Hook):
    def after_step(self, runner: Runner) -> None:
        runner.job.control.stage_progress(runner.position)


def validate(runner: Runner) -> float:
    """The score on validation images at this step. `runner.memory["scores"]` has them all, by step."""
    scores = runner.memory.setdefault("scores", {})
    if runner.step not in scores:
        job, items = runner.job, runner.job.data.splits.validation
        with runner.paused():
            description = Description(job.problem.name, job.data.label_schema, job.network.preprocessing)
            run = run_without_export(job.problem, job.network)
            outputs = Evaluator.of(job).outputs(run, description, items, "Validating")
            metric = job.metric
            scores[runner.step] = float(metric.score(outputs, targets_of(items)))
        logger.info("Epoch %.4g, step %d: %s %.2f", runner.now, runner.step, metric.name, scores[runner.step])
    return scores[runner.step]


def merit(runner: Runner) -> float:
    """`validate`, such that higher is better."""
    return -runner.job.metric.drop(0, validate(runner))


def record_epoch(runner: Runner, merit: float) -> bool:
    """Says whether this epoch is the best so far, and stops a run that has ceased to improve."""
    improved = merit > runner.memory.get("best_merit", -float("inf"))
    if improved:
        runner.memory |= {"best_merit": merit, "best_epoch": runner.epoch}
    options = runner.job.options.learning_parameters
    stale_epochs = runner.epoch - runner.memory.get("best_epoch", 0)
    if options.enable_early_stopping and stale_epochs >= max(options.early_stop_patience, 1):
        runner.should_stop = True
    return improved
