"""A recipe's scheduled modifiers, run as one training."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from otx_opt.modifiers.base import ScheduledModifier
from otx_opt.modifiers.learning_rate import OptimizerSetting
from otx_opt.runner.checkpoints import save_model
from otx_opt.runner.hooks import merit, validate
from otx_opt.runner.loop import Batch, Loop
from otx_opt.runner.runner import Hook, Runner

if TYPE_CHECKING:
    from otx_opt.recipe.recipe import Recipe

# Fine-tuning with Adam breaks down well below the rates that are usual for SGD.
_HIGHEST_ADAM_RATE = 2e-3


def advance(timeline: Sequence[ScheduledModifier], loop: Loop) -> None:
    for modifier in timeline:
        modifier.advance(loop)
    loop.memory["advanced_to"] = loop.now


class Timeline(Hook):
    def __init__(self, recipe: Recipe) -> None:
        self._modifiers, self._length = recipe.timeline, recipe.max_epochs

    def on_start(self, runner: Runner) -> None:
        runner.length = self._length
        rates = [each for each in self._modifiers if isinstance(each, OptimizerSetting) and each.key == "lr"]
        peak = max((each.value_at(epoch) for each in rates for epoch in (each.start, min(each.end, 1e6))), default=0)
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

    def loss(self, runner: Runner, batch: Batch, outputs: Tensor, loss: Tensor) -> Tensor:
        for modifier in self._modifiers:
            loss = modifier.loss(runner, batch, outputs, loss)
        return loss

    def after_step(self, runner: Runner) -> None:
        if runner.now == self._length:
            self._advance(runner)

    def _advance(self, runner: Runner) -> None:
        job = runner.job
        if runner.now >= job.baseline_epoch and not job.gate.has_baseline:
            with runner.paused():
                job.score_trained_baseline()
        advance(self._modifiers, runner)


class BestCheckpoints(Hook):
    """Keeps the best dense, pruned and quantized models apart. One that is on its way to a target is none of these."""

    def __init__(self, recipe: Recipe) -> None:
        self._steps = [(each, each.target_epoch) for each in recipe.timeline if each.target_epoch is not None]

    def on_epoch_end(self, runner: Runner) -> None:
        begun = [(each, target) for each, target in self._steps if each.start <= runner.advanced_to]
        waiting = [each for each, target in self._steps if target > runner.advanced_to and each.kind == "pruning"]
        quantized = any(each.kind == "quantization" for each, _ in begun)
        if begun and waiting:
            return
        parts = [name for name, holds in (("pruned", runner.job.network.sparsity()), ("quantized", quantized)) if holds]
        name = "best_" + ("_".join(parts) or "dense")
        if merit(runner) > runner.memory.get(name, -math.inf):
            runner.memory[name] = merit(runner)
            save_model(runner, runner.job.best_folder / f"{name}.pth", epoch=runner.now, score=validate(runner))
