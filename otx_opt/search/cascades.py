"""The search for a cascade: has first stages borrowed and trained, and the gate judge the best that they allow."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING

from otx_opt.entities.report import Borrowed, Details
from otx_opt.errors import InputError
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.cascade.borrowing import Borrower, small_backbones
from otx_opt.modifiers.cascade.joining import joined
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.search.cascade_planner import LEAST_GAIN, CascadePlan, CascadePlanner
from otx_opt.search.first_stages import Borrowing, FirstStages
from otx_opt.search.guard import keeping_the_result
from otx_opt.task.cascading import Backbone, Cascading

if TYPE_CHECKING:
    from otx_opt.search.options import Cascade

# The joined file may round otherwise than its parts did, and just miss the budget.
_TRIES = 3
_HUB_PATIENCE_SECONDS = 5
_ROUND_SHARE = 0.3
# While more backbones are to come and there is time, only a large gain is worth judging a cascade for.
_LEAST_EARLY_GAIN = 1.3


def search_cascades(job: Job, options: Cascade) -> None:
    cascading = job.problem.cascading(job.data.label_schema)
    # A latency target bounds the slowest path, on which a cascade is slower than its last stage alone.
    if not cascading or not job.options.job.cascade or job.gate.standings.goal.latency_target_ms:
        return
    if job.terms.validation_fn:
        job.control.note("No cascade was tried: its thresholds cannot be chosen for a validation_fn.")
        return
    job.builds_cascades = True
    with keeping_the_result(job, "a cascade"):
        cascades = Cascades(job, cascading)
        cascades.improve()
        if options.borrow and cascades.planner.last_stages():
            _Borrowing(job, options, cascades).run()


class Cascades:
    def __init__(self, job: Job, cascading: Cascading) -> None:
        self._job, self.cascading, gate = job, cascading, job.gate
        self.planner = CascadePlanner(gate.standings, gate.baseline.validation, cascading, gate.store.outputs)

    def improve(self, least_gain: float = LEAST_GAIN) -> None:
        """Has a cascade judged, if the candidates so far allow one that is faster than the best."""
        for _ in range(_TRIES):
            if not (plan := self.planner.next_plan(least_gain)):
                return
            *early, last = (each.candidate for each in plan.stages)
            origin = Origin(f"cascade-{'-'.join(early)}", last, Details(stages=list(plan.stages)))
            if self._job.gate.judge(origin, partial(self._proposal, plan)).within_budget:
                return

    def _proposal(self, plan: CascadePlan) -> Proposal:
        job, gate = self._job, self._job.gate
        job.control.step("Joining a cascade")
        models = [gate.store.deployment(each.candidate).model for each in plan.stages]
        early = [gate.standings[each.candidate] for each in plan.stages[:-1]]
        names = (each.name + (f" ({each.details.borrowed.model})" if each.details.borrowed else "") for each in early)
        technique = f"behind {' and '.join(names)} in a cascade"
        return Proposal(joined(models, plan.stages, self.cascading), job.network, technique, plan.paths)


class _Borrowing(Hook):
    def __init__(self, job: Job, options: Cascade, cascades: Cascades) -> None:
        self._job, self._options, self._cascades = job, options, cascades
        self._borrower, self._seconds = Borrower(job, cascades.cascading), job.control.remaining
        self._has_hub = True

    def run(self) -> None:
        job, standings = self._job, self._job.gate.standings
        strategy = FirstStages(standings, self._cascades.planner)
        for step in strategy.fitting_steps(small_backbones(job, self._cascades.cascading)):
            if step.name in standings or self._is_at_hand(step.backbone):
                self._take(step)
                self._cascades.improve(_LEAST_EARLY_GAIN if job.control.remaining > self._seconds / 2 else LEAST_GAIN)
        self._cascades.improve()
        for step in strategy.training_steps() if job.terms.may_train and self._options.epochs else ():
            if job.control.remaining < 3 * self._finishing_seconds(step):
                return
            self._take(step)
            self._cascades.improve()

    def after_step(self, runner: Runner) -> None:
        self._job.control.stage_progress(1 - self._job.control.remaining / self._seconds)

    def _is_at_hand(self, backbone: Backbone) -> bool:
        if not self._has_hub:
            return False
        started = time.monotonic()
        try:
            self._borrower.fetch(backbone)
        except InputError:
            self._job.control.note(f"The cascade goes without {backbone.spec}, which could not be downloaded.")
            self._has_hub = time.monotonic() - started < _HUB_PATIENCE_SECONDS
            return False
        return True

    def _take(self, step: Borrowing) -> None:
        job, details = self._job, Details(borrowed=Borrowed(model=step.backbone.spec, rounds=step.rounds))
        is_twin = bool(step.parent and job.gate.standings[step.parent].working_size[0] == step.side)
        fitted = partial(self._borrower.fitted, step.backbone, step.name, step.side)
        job.gate.judge(
            Origin(step.name, step.parent, details, is_twin), partial(self._trained, step) if step.rounds else fitted
        )
        job.control.stage_progress(1 - job.control.remaining / self._seconds)

    def _trained(self, step: Borrowing) -> Proposal:
        job, parent = self._job, self._job.gate.standings[str(step.parent)]
        seconds = job.control.remaining - self._finishing_seconds(step)
        if seconds > 1.5 * _ROUND_SHARE * self._seconds:
            seconds = _ROUND_SHARE * self._seconds
        epochs = job.options.learning_parameters.num_iters or self._options.epochs
        runner = self._borrower.runner(step.backbone, parent, step.name, step.side, epochs, seconds, self)
        runner.run()
        rows, columns = (network := runner.job.network).working_size
        return self._borrower.proposal(
            step.backbone, network, f"trained for {runner.now:.1f} epochs at {rows}x{columns}"
        )

    def _finishing_seconds(self, step: Borrowing) -> float:
        """To quantize and judge a trained stage, and then its cascade."""
        standings = self._job.gate.standings
        quantizing = standings.lineage(standings[str(step.parent)])[0].making_seconds
        return min(quantizing, 10) + 3 * self._job.control.judging_seconds
