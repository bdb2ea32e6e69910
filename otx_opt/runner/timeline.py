"""A recipe's scheduled modifiers, run as one training."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from otx_opt.errors import InputError, JobFailed
from otx_opt.gate.gate import open_gate
from otx_opt.runner.checkpoints import save_model
from otx_opt.runner.hook import Hook, ScheduledHook
from otx_opt.runner.loop import Batch, Loop
from otx_opt.runner.runner import Runner
from otx_opt.runner.validation import merit, validate

# Fine-tuning with Adam breaks down well below the rates that are usual for SGD.
_HIGHEST_ADAM_RATE = 2e-3


def advance(timeline: Sequence[ScheduledHook], loop: Loop) -> None:
    for modifier in timeline:
        modifier.advance(loop)
    loop.memory["advanced_to"] = loop.now


class Timeline(Hook):
    """Runs scheduled hooks together, and scores the original once it has come to be."""

    def __init__(self, modifiers: Sequence[ScheduledHook], length: int) -> None:
        self._modifiers, self._length = modifiers, length

    def on_start(self, runner: Runner) -> None:
        runner.length = self._length
        peak = max((each.highest_rate for each in self._modifiers), default=0)
        if peak > _HIGHEST_ADAM_RATE and not runner.job.options.learning_parameters.optimizer:
            runner.optimizer_name = "sgd"
            runner.job.control.note(
                f"The recipe's rates reach {peak:g}, so it trains with SGD. learning_parameters.optimizer sets another."
            )

    def on_ready(self, runner: Runner) -> None:
        for modifier in self._modifiers:
            modifier.prepare(runner)

    def before_step(self, runner: Runner) -> None:
        self._advance(runner)

    def loss(self, runner: Runner, batch: Batch, outputs: Any, loss: Tensor) -> Tensor:
        for modifier in self._modifiers:
            loss = modifier.loss(runner, batch, outputs, loss)
        return loss

    def after_step(self, runner: Runner) -> None:
        if runner.now == self._length:
            self._advance(runner)

    def _advance(self, runner: Runner) -> None:
        job = runner.job
        if runner.now >= job.terms.baseline_epoch and not job.opened_gate:
            try:
                with runner.paused():
                    open_gate(job)
            except InputError as error:
                raise JobFailed(
                    f"The new head did not learn the data in {job.terms.baseline_epoch:g} epochs. Give the recipe more "
                    f"epochs before it compresses, or a higher rate. {error}"
                ) from error
        advance(self._modifiers, runner)


class BestCheckpoints(Hook):
    """Keeps the best dense, pruned and quantized models apart. One that is on its way to a target is none of these."""

    def __init__(self, modifiers: Sequence[ScheduledHook]) -> None:
        self._steps = [(each, each.target_epoch) for each in modifiers if each.target_epoch is not None]

    def on_epoch_end(self, runner: Runner) -> None:
        begun = [(each, target) for each, target in self._steps if each.start <= runner.advanced_to]
        waiting = [each for each, target in self._steps if target > runner.advanced_to and not each.adds_quantizers]
        quantized = any(each.adds_quantizers for each, _ in begun)
        if begun and waiting:
            return
        parts = [name for name, holds in (("pruned", runner.job.network.sparsity()), ("quantized", quantized)) if holds]
        name = "best_" + ("_".join(parts) or "dense")
        if merit(runner) > runner.memory.get(name, -math.inf):
            runner.memory[name] = merit(runner)
            folder = runner.job.terms.run_config.model_dir or runner.job.outputs / "checkpoints"
            save_model(runner, folder / f"{name}.pth", epoch=runner.now, score=validate(runner))
