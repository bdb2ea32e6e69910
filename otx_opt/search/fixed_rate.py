"""Pruning to a given rate, and moving that rate by the room in the budget: OTX's two accuracy-aware modes."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any

import torch

from otx_opt.errors import InputError
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.pruning.groups import ChannelGroup, remove_channels
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.pruning.students import Students
from otx_opt.modifiers.quantization.scopes import operations_outside
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.runner.validation import record_epoch

if TYPE_CHECKING:
    from otx_opt.search.options import FilterPruning

_HIGHEST_RATE = 0.95
_SHARES = [step / 200 for step in range(200)]


def prune_to_rate(job: Job, options: FilterPruning) -> None:
    trials, steps = _Trials(job, options), options.adaptive
    rate, rate_factor = options.rate, 1.0
    passed = trials.run(rate, steps.initial_epochs if steps else options.epochs, rate_factor)
    step, direction = steps.step if steps else 0, 0
    while steps and passed is not None and trials.epochs_left:
        if direction == (turn := -1 if passed else 1):
            step, rate_factor = step * steps.step_factor, rate_factor * steps.learning_rate_factor
        direction = -turn
        rate = round(rate + direction * step, 6)
        if step < steps.smallest_step or not 0 < rate <= _HIGHEST_RATE:
            break
        passed = trials.run(rate, steps.patience_epochs, rate_factor)


class _Trials(Hook):
    def __init__(self, job: Job, options: FilterPruning) -> None:
        self._job, self._options, self._students = job, options, Students(job, options)
        self._shrinker = self._students.shrinker
        self._first_layer = job.network.calls()[0].name
        outside = operations_outside(options, job.network.module, job.network.example_input())
        self._outside = {each.path for each in outside}
        self._shrinker.groups = list(filter(self._may_prune, self._shrinker.groups))
        if not self._shrinker.groups:
            raise InputError("filter_pruning finds no filters that it may take from this model.")
        self._shrinker.rank([])
        self.epochs_left = options.epochs

    def run(self, rate: float, epochs: int, rate_factor: float) -> bool | None:
        """Whether the budget holds at that rate. None if the model cannot be pruned so far."""
        job, shrinker, plain = self._job, self._shrinker, self._students.unpruned
        if (widths := self._widths_for(rate)) is None:
            job.control.note(f"This model cannot lose {rate:.0%} of its {self._options.rate_of}.")
            return None
        shrinker.plans.append(Plan(widths))
        level = len(shrinker.plans) - 1
        technique = f"{rate:.1%} of {self._options.rate_of}: {shrinker.describe(level)}"
        name, options = f"pruned{100 * rate:g}pct".replace(".", "_"), self._options.model_dump_json()

        def cut() -> Proposal:
            network = shrinker.shrink(f"{job.stage}-{name}", job.network.working_size, level)
            return self._students.proposal(network, technique)

        self._student = student = job.gate.judge(Origin(name, plain.name if plain else None, options=options), cut)
        if not student.within_budget and job.terms.may_train and (epochs := min(epochs, self.epochs_left)):
            runner = self._students.runner(student, f"{student.name}-trained", epochs, rate_factor, [self])
            runner.run()
            self.epochs_left -= runner.epoch
        return any(each.within_budget for each in job.gate.standings if student.name in (each.name, each.parent))

    def on_epoch_end(self, runner: Runner) -> None:
        name, technique = f"{self._student.name}-epoch{runner.epoch}", f"distilled for {runner.now:.1f} epochs"
        origin = Origin(name, self._student.name, same_structure=True)
        candidate = self._job.gate.judge(
            origin, lambda: self._students.proposal(runner.job.network.revised(name), technique)
        )
        record_epoch(runner, -candidate.distance)
        runner.should_stop |= candidate.within_budget

    def _may_prune(self, group: ChannelGroup) -> bool:
        options = self._options
        if group.unit > 1:  # attention heads are no filters
            return False
        for member in group.members:
            layer: Any = self._job.network.module.get_submodule(member.layer)
            downsamples = max(getattr(layer, "stride", (1,))) > 1 and member.layer != self._first_layer
            if (
                not member.reads
                and isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
                and (
                    member.layer in self._outside
                    or (member.layer == self._first_layer and not options.first_convolution)
                    or (downsamples and not options.downsampling_convolutions)
                )
            ):
                return False
        return True

    def _widths_for(self, rate: float) -> dict[str, int] | None:
        """The least common share that reaches the rate, once widths are aligned."""
        groups, alignment = self._shrinker.groups, self._options.alignment

        def widths(share: float) -> dict[str, int]:
            aligned = {each.name: alignment * max(round(each.size * (1 - share) / alignment), 1) for each in groups}
            return {each.name: aligned[each.name] for each in groups if aligned[each.name] < each.size}

        def removed(share: float) -> float:
            if self._options.rate_of == "filters":
                return 1 - sum(widths(share).get(each.name, each.size) for each in groups) / sum(
                    each.size for each in groups
                )
            trial, sizes = self._job.network.cloned("trial"), {each.name: each.size for each in groups}
            remove_channels(
                trial, groups, {name: torch.arange(width, sizes[name]) for name, width in widths(share).items()}
            )
            return 1 - trial.multiply_adds() / self._job.network.multiply_adds()

        place = bisect.bisect_left(_SHARES, rate, key=removed)
        return widths(_SHARES[place]) if place < len(_SHARES) else None
