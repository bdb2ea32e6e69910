"""The search for the fastest model within the budget. A stopped search goes on simply by being run again."""

from __future__ import annotations

import ctypes
import gc
import logging
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from otx_opt.entities.report import Candidate
from otx_opt.errors import InputError, JobCancelled, first_line, some_of
from otx_opt.gate.gate import Proposal
from otx_opt.gate.model_store import BASELINE
from otx_opt.job.control import OutOfTime
from otx_opt.job.job import Job
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.pruning.shrinking import Shrinker
from otx_opt.modifiers.quantization.precedent import Precedent
from otx_opt.network.network import Network
from otx_opt.runner.checkpoints import Checkpoints
from otx_opt.runner.devices import trains_faster_in_half
from otx_opt.runner.runner import Hook, Runner
from otx_opt.runtimes.openvino import Deployment
from otx_opt.search.forecast import Point
from otx_opt.search.strategy import Step, Strategy

if TYPE_CHECKING:
    from otx_opt.search.options import PruningSearch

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
        Search(job, options, precedent).run()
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


class Search(Hook):
    """Makes and judges the candidates that the `strategy` asks for."""

    def __init__(self, job: Job, options: PruningSearch, precedent: Precedent) -> None:
        self._job, self._options, self._precedent = job, options, precedent
        self._plain = plain = precedent.candidate if options.quantize else None
        start = Point(job.network.working_size, 0, *((plain.speedup, plain.distance) if plain else (1, 0)))
        self.strategy = Strategy(job.gate.standings, start, job.gate.baseline.latency_ms, plain.name if plain else None)
        self._started = job.control.elapsed
        job.control.step("Finding what can be pruned")
        self.shrinker = Shrinker(job, options)
        if skipped := self.shrinker.skipped:
            reasons = (f"{name} (tied to {reason})" for name, reason in skipped.items())
            job.control.note(f"{len(skipped)} channel groups cannot be pruned: {some_of(reasons, 6)}.")

    def run(self) -> None:
        job, sizes = self._job, self.shrinker.smaller_sizes() if self._options.lower_resolution else []
        for step in self.strategy.size_steps(sizes, may_zoom=job.network.preprocessing.resize == "crop"):
            try:
                self.take(step)
            except InputError as error:
                job.control.note(f"The model takes no input as small as {step.size[0]}x{step.size[1]}. {error}")
                break
        may_distil = job.may_train and self._options.distillation_epochs > 0
        for step in self.strategy.pruning_steps(self.plans(), self._cuts_left, may_distil=may_distil):
            gc.collect()
            _return_free_memory()
            self.take(step)

    def plans(self) -> list[Plan]:
        # Layers are profiled in OpenVINO, whose float times stand in for another runtime's.
        gate, name, precision = self._job.gate, BASELINE, self._job.gate.baseline.precision
        if self._plain and gate.runtime == "openvino":
            name, precision = self._plain.name, self._plain.inference_precision
        if not self.shrinker.plan(
            Deployment(gate.store.unfinished(name), precision),
            factor_layers=self._options.factor_layers,
            remove_blocks=self._options.remove_blocks,
        ):
            self._job.control.note("This model has no channels whose removal would save time.")
        return self.shrinker.plans

    def take(self, step: Step) -> Candidate:
        job, how = self._job, step.attempt

        def propose() -> Proposal:
            started = time.monotonic()
            network, technique = self._distilled(step) if how.rounds else self._shrunk(step)
            _return_free_memory()
            job.control.step("Exporting to OpenVINO")
            graph = self._precedent.quantize(job, network, CALIBRATION_IMAGES) if self._plain else network.export()
            details = {"search": asdict(how if how.rounds else replace(how, seconds=time.monotonic() - started))}
            return Proposal(graph, network, technique, step.parent, details, step.same_structure)

        candidate = job.gate.judge(step.name, propose)
        self._report_progress()
        return candidate

    def after_step(self, runner: Runner) -> None:
        # The teacher's small answers come to lie between the activations, and keep the heap from shrinking.
        if runner.step % _STEPS_PER_TRIM == 0:
            _return_free_memory()
        self._report_progress()

    def _shrunk(self, step: Step) -> tuple[Network, str]:
        how = step.attempt
        network = self.shrinker.shrink(step.name, step.size, how.level, zoomed=how.zoomed)
        resizing = (
            "a closer centre crop" if how.zoomed else f"resized to {step.size[0]}x{step.size[1]} inside the model"
        )
        return network, self.shrinker.describe(how.level) if how.level else resizing

    def _distilled(self, step: Step) -> tuple[Network, str]:
        job, student = self._job, self._job.gate.standings[str(step.parent)]
        network = job.with_weights_of(student, self.shrinker.resized(step.name, step.size, zoomed=step.attempt.zoomed))
        # Adam's steps do not shrink with the error, and would shake a close student further away than it was.
        rate = self._options.learning_rate
        rate = rate.model_copy(update={"peak": rate.peak * math.sqrt(min(student.distance, _FARTHEST_STUDENT))})
        hooks = [*self._options.distil.hooks(), *rate.hooks(), self, Checkpoints()]
        epochs = job.options.learning_parameters.num_iters or self._options.distillation_epochs
        runner = student_runner(job, network, hooks, epochs)
        # How far distillation gets is not known beforehand, so half of the time stays for a better aim.
        runner.seconds_kept_back = job.control.remaining / 2 if self._cuts_left() > 6 else self._finishing_seconds()
        runner.run()
        return network, f"distilled for {runner.step / runner.steps_per_epoch:.1f} epochs"

    def _cuts_left(self) -> float:
        return self.strategy.cuts_in(self._job.control.remaining, self._job.gate.judging_seconds)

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
