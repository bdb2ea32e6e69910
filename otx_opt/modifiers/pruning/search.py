"""The search for the fastest model within the budget.

Each choice follows from the candidates judged so far and nothing else, so a stopped search goes on
simply by being run again.
"""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from otx_opt.entities.report import Candidate
from otx_opt.errors import some_of
from otx_opt.modifiers.pruning.forecast import Point, forecast
from otx_opt.modifiers.pruning.shrinking import Shrinker
from otx_opt.modifiers.quantization.post_training import best_settings, quantize
from otx_opt.network.edits import Edits
from otx_opt.network.network import Network
from otx_opt.runner.hooks import Checkpoints
from otx_opt.runner.runner import Hook, Runner
from otx_opt.search.gate import BASELINE, Proposal
from otx_opt.search.job import Job

if TYPE_CHECKING:
    from otx_opt.modifiers.pruning import PruningSearch

_FIRST_SPEEDUP = 1.3
_LEAST_GAIN = 1.025
_MOST_GAIN = 2.5
_MARGIN = 0.95
# How much further from the original a candidate may start, if it is then distilled.
_DISTILLATION_REACH = 1.3
_CALIBRATION_IMAGES = 100


def search(job: Job, options: PruningSearch) -> None:
    plain, _ = best_settings(job)
    goal = job.gate.standings.goal
    if options.quantize and (plain is None or plain.expected_drop >= goal.budget):
        job.control.note("Nothing was pruned: quantization alone takes the whole budget.")
    elif not (goal.latency_target_ms and job.gate.standings.qualifying()):
        try:
            _Search(job, options, plain if options.quantize else None).run()
        finally:
            best = job.gate.standings.best()
            if best and "search" not in best.details and best.weights == job.network.revision:
                tried = sum("search" in each.details for each in job.gate.standings)
                job.control.note(
                    f"The result is not pruned: none of the {tried} smaller candidates was faster within the budget."
                    if tried
                    else "The result is not pruned: no smaller candidate was finished."
                )


class _Search(Hook):
    def __init__(self, job: Job, options: PruningSearch, plain: Candidate | None) -> None:
        self._job, self._options, self._plain = job, options, plain
        self._standings, self._goal = job.gate.standings, job.gate.standings.goal
        self._size = job.network.preprocessing.input_size
        self._started = job.control.elapsed
        self._trial_seconds = 0.0

    def run(self) -> None:
        job = self._job
        job.control.step("Finding what can be pruned")
        self._shrinker = Shrinker(job, self._options)
        if skipped := self._shrinker.skipped:
            reasons = (f"{name} (tied to {reason})" for name, reason in skipped.items())
            job.control.note(f"{len(skipped)} channel groups cannot be pruned: {some_of(reasons, 6)}.")
        if self._options.lower_resolution:
            self._lower_resolution()
        if not self._shrinker.plan(job.gate.graph_of(self._plain.name if self._plain else BASELINE)):
            job.control.note("This model has no channels whose removal would save time.")
        while point := self._next_point(reach=1):
            self._try(point.size, point.level)
        while job.may_train and self._options.distillation_epochs and self._distil_next():
            pass

    def after_step(self, runner: Runner) -> None:
        self._report_progress()

    def _lower_resolution(self) -> None:
        for size in self._shrinker.smaller_sizes():
            candidate = self._try(size, 0)
            if self._goal.latency_target_ms and self._goal.fast_enough(candidate):
                return
            # Distance about doubles with each step down, so the next could not fit.
            if 1.5 * candidate.expected_drop > self._goal.budget:
                return

    def _measured(self) -> list[Point]:
        start = Point(self._size, 0, *((self._plain.speedup, self._plain.distance) if self._plain else (1, 0)))
        return [start] + [
            Point(each.input_size, each.details["search"]["level"], each.speedup, each.distance)
            for each in self._standings
            if "search" in each.details and not each.details["search"]["distilled"]
        ]

    def _next_point(self, reach: float) -> Point | None:
        """The best untried setting that promises to beat the best candidate, if there is time for it."""
        plans, measured = self._shrinker.plans, self._measured()
        if len(plans) == 1 or self._job.control.remaining < self._trial_seconds:
            return None
        best = self._standings.best()
        fitting = [point for point in measured if self._fits(point.distance / reach)]
        if not any(point.level for point in measured):
            # The first cut gives the forecast its scale. It goes where there is both speed and room.
            roomy = [point for point in fitting if self._fits(2 * point.distance)] or measured[:1]
            level = min(range(1, len(plans)), key=lambda level: abs(plans[level].speedup - _FIRST_SPEEDUP))
            return replace(max(roomy, key=lambda point: point.speedup), level=level)

        farthest = _MOST_GAIN * max(plans[point.level].speedup for point in measured)
        points = [
            point
            for point in forecast(plans, measured)
            if self._fits(point.distance / reach) and plans[point.level].speedup <= farthest
        ]
        if self._goal.latency_target_ms:
            needed = _LEAST_GAIN * self._job.gate.baseline.latency_ms / self._goal.latency_target_ms
            fast = [point for point in points if point.speedup >= needed]
            if fast or best:
                closer = [point for point in fast if not best or point.distance < 0.9 * best.distance]
                return min(closer, key=lambda point: point.distance, default=None)
        to_beat = _LEAST_GAIN * max([best.speedup if best else 1, *(self._distilled_speedups() if reach > 1 else [])])
        return max((point for point in points if point.speedup > to_beat), key=lambda p: p.speedup, default=None)

    def _fits(self, distance: float) -> bool:
        """Each near miss lowers the aim, since labels may veto what the distance allows."""
        misses = sum(
            not each.within_budget and each.expected_drop <= self._goal.budget / _MARGIN
            for each in self._standings
            if "search" in each.details
        )
        return self._standings.expected_drop(distance) <= self._goal.budget * _MARGIN ** (1 + misses)

    def _distilled_speedups(self) -> list[float]:
        return [each.speedup for each in self._standings if each.details.get("search", {}).get("distilled")]

    def _try(self, size: tuple[int, int], level: int) -> Candidate:
        started = time.monotonic()
        name, parent, technique = f"size{size[0]}", self._plain, f"input size {size[0]}x{size[1]}"
        if level:
            parent = self._standings[name] if size != self._size else parent
            name = f"{name}-pruned{level}" if size != self._size else f"pruned{level}"
            technique = self._shrinker.describe(level)
        candidate = self._job.gate.judge(
            name, lambda: self._proposal(self._shrinker.shrink(name, size, level), technique, parent, level)
        )
        self._trial_seconds = time.monotonic() - started
        self._report_progress()
        return candidate

    def _proposal(
        self, network: Network, technique: str, parent: Candidate | None, level: int, *, distilled: bool = False
    ) -> Proposal:
        job = self._job
        job.control.step("Exporting to OpenVINO")
        images = min(_CALIBRATION_IMAGES, job.options.pot_parameters.stat_subset_size)
        graph = quantize(job, network, best_settings(job)[1], images) if self._plain else network.export()
        details = {"search": {"level": level, "distilled": distilled}}
        return Proposal(graph, network, technique, parent.name if parent else None, details)

    def _distil_next(self) -> bool:
        """Distils the candidate that is most likely to become the best. Says whether to go on."""
        job = self._job
        if job.control.remaining < 2 * self._trial_seconds:
            return False
        student = self._student()
        if student is None and (point := self._next_point(_DISTILLATION_REACH)):
            self._try(point.size, point.level)
            return True
        if student is None:
            return False

        name = f"{student.name}-distilled"
        network = self._restored(student, name)
        hooks = [*self._options.distil.hooks(), *self._options.learning_rate.hooks(), self, Checkpoints()]
        epochs = job.options.learning_parameters.num_iters or self._options.distillation_epochs
        runner = Runner(replace(job, network=network), name, hooks, epochs)
        runner.frozen_batch_norm = True
        runner.seconds_kept_back = 2 * job.gate.judging_seconds + (self._plain or student).details.get(
            "calibration_seconds", 0
        )
        runner.run()
        technique = f"distilled for {runner.step / runner.steps_per_epoch:.1f} epochs"
        level = student.details["search"]["level"]
        distilled = job.gate.judge(name, lambda: self._proposal(network, technique, student, level, distilled=True))
        return distilled.within_budget and not self._goal.latency_target_ms

    def _student(self) -> Candidate | None:
        best = self._standings.best()
        undistilled = [
            each
            for each in self._standings
            if each.details.get("search", {}).get("distilled") is False
            and f"{each.name}-distilled" not in self._standings
        ]
        if self._goal.latency_target_ms and best:
            return best if best in undistilled else None
        within_reach = [
            each
            for each in undistilled
            if each.speedup > _LEAST_GAIN * (best.speedup if best else 1)
            and each.expected_drop <= _DISTILLATION_REACH * self._goal.budget
        ]
        return max(within_reach, key=lambda each: each.speedup, default=None)

    def _restored(self, candidate: Candidate, name: str) -> Network:
        state = torch.load(self._job.workspace.weights_file(candidate.weights), weights_only=True)
        network = self._shrinker.resized(name, candidate.input_size)
        network.edits, network.features = Edits(**state["edits"]), state["features"]
        network.methods = [method for method in candidate.methods if method != "QUANTIZATION"]
        network.edits.replay(network.torch_module, state["state_dict"])
        network.torch_module.load_state_dict(state["state_dict"])
        return network

    def _report_progress(self) -> None:
        control = self._job.control
        control.stage_progress((control.elapsed - self._started) / (control.time_limit - self._started))
