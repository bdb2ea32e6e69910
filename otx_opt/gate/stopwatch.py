"""Times a job's models on its own validation images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.job.job import Job
from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment

_IMAGES = 8
_CASCADE_IMAGES = 32


class Timed(NamedTuple):
    deployment: Deployment
    preprocessing: Preprocessing
    paths: np.ndarray | None = None
    """For a cascade: the stage that answers each validation image."""


def time_together(job: Job, models: Sequence[Timed], seconds: float) -> list[timing.Timing]:
    """Speed-ups are over the first."""
    items, inputs = job.data.splits.validation, dict[tuple[str, int], np.ndarray]()

    def images(places: Sequence[int], preprocessing: Preprocessing) -> list[np.ndarray]:
        keys = [(preprocessing.model_dump_json(), place) for place in places]
        for key in set(keys) - inputs.keys():
            inputs[key] = next(job.data.loader.inputs([items[key[1]]], preprocessing))
        return [inputs[key] for key in keys]

    def workload(model: Timed) -> timing.Workload:
        if model.paths is None:
            places = range(0, len(items), max(len(items) // _IMAGES, 1))[:_IMAGES]
            return timing.Workload(images(places, model.preprocessing))
        sample = _sample_of_each_path(model.paths)
        shares = np.bincount(model.paths) / len(items)
        return timing.Workload(images(sample, model.preprocessing), model.paths[sample].tolist(), shares.tolist())

    deployments = [each.deployment for each in models]
    return timing.timer.compare(deployments, seconds, job.options.job.objective, list(map(workload, models)))


def _sample_of_each_path(paths: np.ndarray) -> list[int]:
    """In random order, and in about the shares that the paths have."""
    order = np.random.default_rng(0).permutation(len(paths))
    counts = np.ceil(np.bincount(paths) * _CASCADE_IMAGES / len(paths)).astype(int)
    chosen = np.concatenate([order[paths[order] == path][:count] for path, count in enumerate(counts)])
    return order[np.isin(order, chosen)].tolist()
