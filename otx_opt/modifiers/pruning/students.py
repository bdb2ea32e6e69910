"""Turns a pruning level into a candidate: cuts the model, distils it if asked, and quantizes it."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import replace

from otx_opt.entities.report import Candidate
from otx_opt.gate.gate import Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.pruning import Pruning
from otx_opt.modifiers.pruning.shrinking import Shrinker
from otx_opt.modifiers.quantization.post_training import quantize
from otx_opt.modifiers.quantization.trials import best_int8
from otx_opt.network.network import Network
from otx_opt.runner.checkpoints import Checkpoints
from otx_opt.runner.devices import trains_faster_in_half
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner

_CALIBRATION_IMAGES = 100
_TRAINING_BYTES = 0.7e9
_STEPS_PER_TRIM = 16


class Students(Hook):
    def __init__(self, job: Job, options: Pruning) -> None:
        job.control.step("Finding what can be pruned")
        self._job, self._options, self.shrinker = job, options, Shrinker(job, options)
        int8, self._settings = best_int8(job)
        self.unpruned = int8 if options.quantize else None
        """The INT8 candidate that they are quantized like."""

    def proposal(self, network: Network, technique: str) -> Proposal:
        return_free_memory()
        self._job.control.step("Exporting to OpenVINO")
        graph = quantize(self._job, network, self._settings, _CALIBRATION_IMAGES) if self._options.quantize else None
        return Proposal(graph, network, technique)

    def runner(self, student: Candidate, name: str, epochs: int, rate_factor: float, hooks: Sequence[Hook]) -> Runner:
        """One that distils a copy of the student, which is its `job.network`."""
        job, options, rate = self._job, self._job.options.model_copy(deep=True), self._options.learning_rate
        network = job.gate.store.with_weights_of(student, self.shrinker.resized(name, student.working_size))
        if (learning := options.learning_parameters).batch_size is None:
            learning.batch_size = max(
                min(learning.images_per_batch, int(_TRAINING_BYTES / network.activation_bytes())), 2
            )
        if learning.mixed_precision is None:
            learning.mixed_precision = trains_faster_in_half(learning)
        rate = rate.model_copy(update={"peak": rate.peak * rate_factor})
        hooks = [*self._options.distil.hooks(), rate, self, *hooks, Checkpoints()]
        runner = Runner(replace(job, network=network, options=options), name, hooks, epochs)
        runner.frozen_batch_norm = True
        return runner

    def after_step(self, runner: Runner) -> None:
        # The teacher's small answers come to lie between the activations, and keep the heap from shrinking.
        if runner.step % _STEPS_PER_TRIM == 0:
            return_free_memory()


def return_free_memory() -> None:
    """glibc keeps what one step frees in small pieces, and the next step's large ones would come on top."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
