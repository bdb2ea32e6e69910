"""The search for the fastest model within the budget. A stopped search goes on simply by being run again."""

from __future__ import annotations

import ctypes
import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from otx_opt.entities.report import Candidate
from otx_opt.errors import InputError, JobCancelled, first_line, some_of
from otx_opt.modifiers.pruning.forecast import Point
from otx_opt.modifiers.pruning.shrinking import Shrinker
from otx_opt.modifiers.pruning.strategy import Attempt, Strategy
from otx_opt.modifiers.quantization.precedent import Precedent
from otx_opt.network.network import Network
from otx_opt.runner.checkpoints import Checkpoints
from otx_opt.runner.devices import trains_faster_in_half
from otx_opt.runner.runner import Hook, Runner
from otx_opt.search.control import OutOfTime
from otx_opt.search.gate import BASELINE, Proposal
from otx_opt.search.job import Job

if TYPE_CHECKING:
    from otx_opt.modifiers.pruning import PruningSearch

logger = logging.getLogger("otx_opt")
CALIBRATION_IMAGES = 100
_TRAINING_BYTES = 0.7e9
_STEPS_PER_TRIM = 16
# Past this distance, larger steps no longer help.
_FARTHEST_STUDENT = 6


def search(job: Job, options: PruningSearch) -> None:
    standings, precedent = job.gate.standings, Precedent.of(job)
    plain = precedent.candidate
    if options.quantize and (plain is None or plain.expected_drop >= standings.goal.budget):
        job.control.note("Nothing was pruned: quantization alone takes the whole budget.")
        return
    if standings.goal.latency_target_ms and any(not each.is_from_search for each in standings.qualifying()):
        return
    try:
        _Search(job, options, precedent).run()
    except (OutOfTime, JobCancelled, OSError):
        raise
    except Exception as error:  # a model may defeat any step here, and that must not cost a result in hand
        if not standings.best():
            raise
        logger.debug("The search failed.", exc_info=True)
        job.control.note(f"The search for a smaller model ended early. {type(error).__name__}: {first_line(error)}")
    finally:
        if not any(each.is_from_search for each in standings):
            job.control.note("Nothing was pruned: no smaller candidate was finished.")


class _Search(Hook):
    def __init__(self, job: Job, options: PruningSearch, precedent: Precedent) -> None:
        self._job, self._options, self._precedent = job, options, precedent
        self._plain = plain = precedent.candidate if options.quantize else None
        start = Point(job.network.preprocessing.input_size, 0, *((plain.speedup, plain.distance) if plain else (1, 0)))
        self._strategy = Strategy(job.gate.standings, start, job.gate.baseline.latency_ms)
        self._started = job.control.elapsed

    def run(self) -> None:
        job, strategy = self._job, self._strategy
        job.control.step("Finding what can be pruned")
        self._shrinker = Shrinker(job, self._options)
        if skipped := self._shrinker.skipped:
            reasons = (f"{name} (tied to {reason})" for name, reason in skipped.items())
            job.control.note(f"{len(skipped)} channel groups cannot be pruned: {some_of(reasons, 6)}.")
        if self._options.lower_resolution:
            self._try_smaller_inputs()
        # Layers are profiled in OpenVINO, whose FP32 times stand in for another runtime's.
        profiled = self._plain.name if self._plain and job.gate.runtime == "openvino" else BASELINE
        if not self._shrinker.plan(job.gate.graph_of(profiled), self._options):
            job.control.note("This model has no channels whose removal would save time.")

        may_distil = job.may_train and self._options.distillation_epochs > 0
        while self._cuts_left() > 1 and (
            move := strategy.next_move(self._shrinker.plans, may_distil=may_distil, cuts_left=self._cuts_left())
        ):
            gc.collect()
            _return_free_memory()
            if isinstance(move, Point):
                self._cut(move)
            else:
                self._distil(move)

    def after_step(self, runner: Runner) -> None:
        # The teacher's small answers come to lie between the activations, and keep the heap from shrinking.
        if runner.step % _STEPS_PER_TRIM == 0:
            _return_free_memory()
        self._report_progress()

    def _try_smaller_inputs(self) -> None:
        for size in self._shrinker.smaller_sizes():
            try:
                candidate = self._resize(size)
            except InputError as error:
                self._job.control.note(f"The model takes no input as small as {size[0]}x{size[1]}. {error}")
                return
            if not self._strategy.wants_smaller_input(candidate):
                return

    def _resize(self, size: tuple[int, int]) -> Candidate:
        """Judges a smaller input and, if the model crops its images anyway, a closer crop at that size."""
        name, shrinker = f"size{size[0]}", self._shrinker
        resized = self._judge(
            name,
            lambda: shrinker.shrink(name, shrinker.preprocessing(size), 0),
            f"input size {size[0]}x{size[1]}",
            self._plain,
            Attempt(),
        )
        if self._job.network.preprocessing.resize != "crop":
            return resized

        def closer_crop() -> Proposal:
            network = replace(self._restored(resized, name), preprocessing=shrinker.preprocessing(size, zoomed=True))
            details = {"search": resized.details["search"] | {"zoomed": True}}
            technique = f"centre crop of {network.preprocessing.crop_pct:.0%}"
            gate = self._job.gate
            graph = gate.graph_of(name) if gate.runtime == "openvino" else gate.runnable(name)
            return Proposal(graph, network, technique, name, details, same_structure=True)

        return min(resized, self._job.gate.judge(f"{name}-zoomed", closer_crop), key=lambda each: each.distance)

    def _cut(self, point: Point) -> None:
        resized = self._strategy.unpruned_at(point.size)
        parent, how = resized or (self._plain, Attempt())
        name = f"{resized[0].name}-pruned{point.level}" if resized else f"pruned{point.level}"
        preprocessing = self._shrinker.preprocessing(point.size, zoomed=how.zoomed)
        self._judge(
            name,
            lambda: self._shrinker.shrink(name, preprocessing, point.level),
            self._shrinker.describe(point.level),
            parent,
            Attempt(point.level, how.zoomed),
        )

    def _distil(self, student: Candidate) -> None:
        job, how = self._job, Attempt(**student.details["search"])
        name = f"{student.name.partition('-distilled')[0]}-distilled{how.rounds + 1 if how.rounds else ''}"
        network = self._restored(student, name)
        # Adam's steps do not shrink with the error, and would shake a close student further away than it was.
        rate = self._options.learning_rate
        rate = rate.model_copy(update={"peak": rate.peak * math.sqrt(min(student.distance, _FARTHEST_STUDENT))})
        hooks = [*self._options.distil.hooks(), *rate.hooks(), self, Checkpoints()]
        epochs = job.options.learning_parameters.num_iters or self._options.distillation_epochs
        runner = student_runner(job, network, hooks, epochs)
        # How far distillation gets is not known beforehand, so half of the time stays for a better aim.
        runner.seconds_kept_back = job.control.remaining / 2 if self._cuts_left() > 6 else self._finishing_seconds()
        runner.run()
        technique = f"distilled for {runner.step / runner.steps_per_epoch:.1f} epochs"
        self._judge(name, lambda: network, technique, student, replace(how, rounds=how.rounds + 1))

    def _judge(
        self, name: str, make: Callable[[], Network], technique: str, parent: Candidate | None, how: Attempt
    ) -> Candidate:
        job = self._job

        def propose() -> Proposal:
            started, network = time.monotonic(), make()
            _return_free_memory()
            job.control.step("Exporting to OpenVINO")
            graph = self._precedent.quantize(job, network, CALIBRATION_IMAGES) if self._plain else network.export()
            details = {"search": asdict(replace(how, seconds=time.monotonic() - started))}
            return Proposal(graph, network, technique, parent.name if parent else None, details, how.rounds > 0)

        candidate = job.gate.judge(name, propose)
        self._report_progress()
        return candidate

    def _restored(self, candidate: Candidate, name: str) -> Network:
        how = Attempt(**candidate.details["search"])
        network = self._shrinker.resized(name, self._shrinker.preprocessing(candidate.input_size, zoomed=how.zoomed))
        return self._job.with_weights_of(candidate, network)

    def _cuts_left(self) -> float:
        making = [how.seconds for _, how in self._strategy.attempts() if not how.rounds]
        return self._job.control.remaining / max(sum(making[-1:]) + self._job.gate.judging_seconds, 1e-3)

    def _finishing_seconds(self) -> float:
        """To export, calibrate and judge a distilled candidate, with room for a slow moment."""
        calibrating = self._plain.details["calibration_seconds"] if self._plain else self._job.gate.judging_seconds
        return calibrating + 2 * self._job.gate.judging_seconds

    def _report_progress(self) -> None:
        control = self._job.control
        control.stage_progress((control.elapsed - self._started) / (control.time_limit - self._started))


def student_runner(job: Job, network: Network, hooks: Sequence[Hook], epochs: int) -> Runner:
    options = job.options.model_copy(deep=True)
    if (learning := options.learning_parameters).batch_size is None:
        learning.batch_size = max(min(learning.images_per_batch, int(_TRAINING_BYTES / network.activation_bytes())), 2)
    if learning.mixed_precision is None:
        learning.mixed_precision = trains_faster_in_half(learning)
    runner = Runner(replace(job, network=network, options=options), network.revision, hooks, epochs)
    runner.frozen_batch_norm = True
    return runner


def _return_free_memory() -> None:
    """glibc keeps what one step frees in small pieces, and the next step's large ones would come on top."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
