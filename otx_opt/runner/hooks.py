"""What any training run may use: progress, validation and early stopping."""

import logging

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from otx_opt.deploy.ir import Description
from otx_opt.deploy.runtime import CompiledModel
from otx_opt.runner.runner import Hook, Runner

logger = logging.getLogger("otx_opt")


class StageProgress(Hook):
    def after_step(self, runner: Runner) -> None:
        runner.job.control.stage_progress(runner.position)


def validate(runner: Runner) -> float:
    """The score on validation images at this step. `runner.memory["scores"]` has them all, by step."""
    scores = runner.memory.setdefault("scores", {})
    if runner.step not in scores:
        job, items = runner.job, runner.job.splits.validation
        with runner.paused():
            # PyTorch gives the raw outputs, which spares an export each time. Only the task's last steps are exported.
            raw = ops.parameter(job.network.output_shape(), np.float32)
            ending = job.problem.finish(job.network, ops.convert(raw, "f32").output(0))
            last_steps = CompiledModel(ov.Model(ending, [raw]))
            inputs = job.control.track("Validating", job.loader.inputs(items, job.network.preprocessing), len(items))
            outputs = (last_steps.outputs(np.ascontiguousarray(job.network.run(batch))) for batch in inputs)
            targets, metric = [item.target for item in items], job.gate.scoring.metric
            description = Description(job.problem.name, job.label_schema, job.network.preprocessing)
            scores[runner.step] = float(metric.score(job.problem.summarize(outputs, targets, description), targets))
        logger.info("Epoch %.4g, step %d: %s %.2f", runner.now, runner.step, metric.name, scores[runner.step])
    return scores[runner.step]


def merit(runner: Runner) -> float:
    """`validate`, such that higher is better."""
    return -runner.job.gate.scoring.metric.drop(0, validate(runner))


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
