"""Trains a network beside the job's own, within the memory of a small machine."""

from collections.abc import Sequence
from dataclasses import replace

from otx_opt.job.job import Job
from otx_opt.job.memory import return_free_memory
from otx_opt.network.network import Network
from otx_opt.runner.checkpoints import Checkpoints
from otx_opt.runner.devices import trains_faster_in_half
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner

_TRAINING_BYTES = 0.7e9
_STEPS_PER_TRIM = 16


def student_runner(job: Job, student: Network, epochs: int, hooks: Sequence[Hook]) -> Runner:
    """The student is its `job.network`, and gives it its name."""
    options = job.options.model_copy(deep=True)
    if (learning := options.learning_parameters).batch_size is None:
        learning.batch_size = max(min(learning.images_per_batch, int(_TRAINING_BYTES / student.activation_bytes())), 2)
    if learning.mixed_precision is None:
        learning.mixed_precision = trains_faster_in_half(learning)
    own = replace(job, network=student, options=options)
    runner = Runner(own, student.revision, [*hooks, _Trimming(), Checkpoints()], epochs)
    runner.frozen_batch_norm = True
    return runner


class _Trimming(Hook):
    def after_step(self, runner: Runner) -> None:
        # The teacher's small answers come to lie between the activations, and keep the heap from shrinking.
        if runner.step % _STEPS_PER_TRIM == 0:
            return_free_memory()
