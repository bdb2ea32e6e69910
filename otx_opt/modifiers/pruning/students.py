"""Turns a pruning level into a candidate: cuts the model, distils it if asked, and quantizes it."""

from collections.abc import Sequence

from otx_opt.entities.report import Candidate
from otx_opt.gate.gate import Proposal
from otx_opt.job.job import Job
from otx_opt.job.memory import return_free_memory
from otx_opt.modifiers.pruning import Pruning
from otx_opt.modifiers.pruning.shrinking import Shrinker
from otx_opt.modifiers.quantization.post_training import few_images, quantize
from otx_opt.modifiers.quantization.trials import best_int8
from otx_opt.modifiers.student_training import student_runner
from otx_opt.network.network import Network
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner


class Students:
    def __init__(self, job: Job, options: Pruning) -> None:
        job.control.step("Finding what can be pruned")
        self._job, self._options, self.shrinker = job, options, Shrinker(job, options)
        int8, self._settings = best_int8(job)
        self.unpruned = int8 if options.quantize else None
        """The INT8 candidate that they are quantized like."""

    def proposal(self, network: Network, technique: str) -> Proposal:
        return_free_memory()
        self._job.control.step("Exporting to OpenVINO")
        graph = quantize(self._job, network, self._settings, few_images(network)) if self._options.quantize else None
        return Proposal(graph, network, technique)

    def runner(self, student: Candidate, name: str, epochs: int, rate_factor: float, hooks: Sequence[Hook]) -> Runner:
        """One that distils a copy of the student, which is its `job.network`."""
        job, rate = self._job, self._options.learning_rate
        network = job.gate.store.with_weights_of(student, self.shrinker.resized(name, student.working_size))
        rate = rate.model_copy(update={"peak": rate.peak * rate_factor})
        return student_runner(job, network, epochs, [*self._options.distil.hooks(), rate, *hooks])
