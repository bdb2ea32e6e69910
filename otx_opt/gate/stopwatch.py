"""Times a job's models on its own validation images."""

from collections.abc import Sequence

import numpy as np

from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.job.job import Job
from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment

_IMAGES = 8


def time_together(job: Job, models: Sequence[tuple[Deployment, Preprocessing]], seconds: float) -> list[timing.Timing]:
    """Speed-ups are over the first."""
    items, samples = job.data.splits.validation, dict[str, list[np.ndarray]]()
    some = items[:: max(len(items) // _IMAGES, 1)][:_IMAGES]
    for _, preprocessing in models:
        if (key := preprocessing.model_dump_json()) not in samples:
            samples[key] = list(job.data.loader.inputs(some, preprocessing))
    images = [samples[preprocessing.model_dump_json()] for _, preprocessing in models]
    return timing.timer.compare([each for each, _ in models], seconds, job.options.job.objective, images)
