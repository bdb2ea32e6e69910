"""The search for the fastest model within the budget. A stopped search goes on simply by being run again."""

from __future__ import annotations

import gc
import math
from functools import partial
from typing import TYPE_CHECKING

from otx_opt.entities.report import Candidate, Details
from otx_opt.errors import InputError, some_of
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.job.memory import return_free_memory
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.pruning.students import Students
from otx_opt.modifiers.quantization.trials import best_int8
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO
from otx_opt.search.cascades import Cascades
from otx_opt.search.forecast import Point
from otx_opt.search.guard import keeping_the_result
from otx_opt.search.strategy import Step, Strategy

if TYPE_CHECKING:
    from otx_opt.search.options import PruningSearch

# Past this distance, a higher learning rate no longer helps.
_FARTHEST_STUDENT = 6


def search(job: Job, options: PruningSearch) -> None:
    standings, (plain, _) = job.gate.standings, best_int8(job)
    if options.quantize and (plain is None or plain.expected_drop >= standings.goal.budget):
        job.control.note("Nothing was pruned: quantization alone takes the whole budget.")
        return
    if standings.goal.latency_target_ms and any(not each.is_from_search for each in standings.qualifying()):
        return
    try:
        # Finding what can be pruned takes several copies of the model, and is of no use without time for a candidate.
        job.control.check(plain.making_seconds + job.control.judging_seconds if plain else 0)
        with keeping_the_result(job, "a smaller model"):
            Search(job, options).run()
    finally:
        if not any(each.is_from_search for each in standings):
            job.control.note("Nothing was pruned: no smaller candidate was finished.")


class Search(Hook):
    """Has `Students` make the candidates that the `Strategy` asks for, and the gate judge them."""

    def __init__(self, job: Job, options: PruningSearch) -> None:
        self._job, self._options, self._started = job, options, job.control.elapsed
        self._students = Students(job, options)
        self.shrinker, plain = self._students.shrinker, self._students.unpruned
        start = Point(job.network.working_size, 0, *((plain.speedup, plain.distance) if plain else (1, 0)))
        cascading = job.problem.cascading(job.data.label_schema) if job.builds_cascades else None
        self._cascades = Cascades(job, cascading) if cascading else None
        planner, start_name = self._cascades.planner if self._cascades else None, plain.name if plain else None
        self._strategy = Strategy(job.gate.standings, start, job.gate.baseline.latency_ms, start_name, planner)
        if skipped := self.shrinker.skipped:
            reasons = (f"{name} (tied to {reason})" for name, reason in skipped.items())
            job.control.note(f"{len(skipped)} channel groups cannot be pruned: {some_of(reasons, 6)}.")

    def run(self) -> None:
        job, sizes = self._job, self.shrinker.smaller_sizes() if self._options.lower_resolution else []
        for step in self._strategy.size_steps(sizes, may_zoom=job.network.preprocessing.resize == "crop"):
            try:
                self.take(step)
            except InputError as error:
                job.control.note(f"The model takes no input as small as {step.size[0]}x{step.size[1]}. {error}")
                break
        may_distil = job.terms.may_train and self._options.distillation_epochs > 0
        for step in self._strategy.pruning_steps(self.plans(), self._cuts_left, may_distil=may_distil):
            gc.collect()
            return_free_memory()
            self.take(step)

    def plans(self) -> list[Plan]:
        # Layers are profiled in OpenVINO, whose float times stand in for another runtime's.
        job, options = self._job, self._options
        if (plain := self._students.unpruned) and job.runtime.runs_ir:
            model = Deployment(OPENVINO, job.gate.store.unfinished(plain.name), plain.inference_precision)
        else:
            model = Deployment(OPENVINO, job.network.export(), job.gate.baseline.precision)
        if not self.shrinker.plan(model, factor_layers=options.factor_layers, remove_blocks=options.remove_blocks):
            job.control.note("This model has no channels whose removal would save time.")
        return self.shrinker.plans

    def take(self, step: Step) -> Candidate:
        origin = Origin(step.name, step.parent, Details(search=step.how), step.same_structure)
        candidate = self._job.gate.judge(origin, partial(self._distilled if step.how.rounds else self._shrunk, step))
        if self._cascades:
            self._cascades.improve()
        self._report_progress()
        return candidate

    def after_step(self, runner: Runner) -> None:
        self._report_progress()

    def _shrunk(self, step: Step) -> Proposal:
        how, (rows, columns) = step.how, step.size
        network = self.shrinker.shrink(step.name, step.size, how.level, zoomed=how.zoomed)
        resizing = "a closer centre crop" if how.zoomed else f"resized to {rows}x{columns} inside the model"
        return self._students.proposal(network, self.shrinker.describe(how.level) if how.level else resizing)

    def _distilled(self, step: Step) -> Proposal:
        job, student = self._job, self._job.gate.standings[str(step.parent)]
        epochs = job.options.learning_parameters.num_iters or self._options.distillation_epochs
        # Adam's steps do not shrink with the error, and would shake a close student further away than it was.
        rate_factor = math.sqrt(min(student.distance, _FARTHEST_STUDENT))
        runner = self._students.runner(student, step.name, epochs, rate_factor, [self])
        # How far distillation gets is not known beforehand, so half of the time stays for a better aim.
        runner.seconds_kept_back = job.control.remaining / 2 if self._cuts_left() > 6 else self._finishing_seconds()
        runner.run()
        return self._students.proposal(runner.job.network, f"distilled for {runner.now:.1f} epochs")

    def _cuts_left(self) -> float:
        return self._strategy.cuts_in(self._job.control.remaining, self._job.control.judging_seconds)

    def _finishing_seconds(self) -> float:
        """To export, calibrate and judge a distilled candidate, with room for a slow moment."""
        judging, standings = self._job.control.judging_seconds, self._job.gate.standings
        calibrating = (
            each.making_seconds for each in standings if each.details.quantization and self._options.quantize
        )
        return min(calibrating, default=judging) + 2 * judging

    def _report_progress(self) -> None:
        control = self._job.control
        control.stage_progress((control.elapsed - self._started) / (control.time_limit - self._started))
