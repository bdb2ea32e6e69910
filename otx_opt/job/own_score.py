"""The user's own score, from a function of the kind that NNCF's accuracy control takes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from otx_opt.errors import InputError, first_line
from otx_opt.runtimes.base import Run
from otx_opt.task.metric import Deviation, Metric

# Nothing says how this score relates to the task's distance, so the measured drops decide that.
_DOUBT = 1.5


class GivenModel:
    """Is called as OpenVINO's compiled model is, whichever runtime is behind it, and with any number of images."""

    def __init__(self, run: Run, names: Sequence[str]) -> None:
        self._run, self.outputs = run, list(names)

    def output(self, key: int | str = 0) -> str:
        return self.outputs[key] if isinstance(key, int) else key

    def __call__(self, images: Any) -> dict[int | str, np.ndarray]:
        """Gives each output under its place, and under its name."""
        if isinstance(images, Mapping | list | tuple):
            (images,) = images.values() if isinstance(images, Mapping) else images
        each = [self._run(np.ascontiguousarray(one[None], np.float32)) for one in np.asarray(images)]
        outputs = list(map(np.concatenate, zip(*each, strict=True)))
        return {**dict(enumerate(outputs)), **dict(zip(self.outputs, outputs, strict=True))}


def own_score(function: Callable[..., Any], model: GivenModel, pairs: Iterable[Any]) -> tuple[float, np.ndarray]:
    """The score, and any values for single images."""
    result = function(model, pairs)
    score, values = result if isinstance(result, tuple) else (result, None)
    try:
        if not math.isfinite(score := float(score)):
            raise ValueError(f"it is {score}")
    except (TypeError, ValueError) as error:
        raise InputError(f"validation_fn must return a number, or that and a list: {first_line(error)}.") from error
    is_numbers = values is not None and all(np.size(each) == 1 for each in values)
    return score, np.array([float(np.asarray(each).item()) for each in values] if is_numbers else [])


def with_score(rows: np.ndarray, score: float, values: np.ndarray) -> np.ndarray:
    """The score goes with the task's rows, so that it is stored and resumed as they are."""
    whole = np.zeros(len(rows), [("task", rows.dtype, rows.shape[1:]), ("own_score", float), ("value", float)])
    whole["task"], whole["own_score"], whole["value"] = rows, score, values if len(values) == len(rows) else 0
    return whole


def task_rows(rows: np.ndarray) -> np.ndarray:
    return rows["task"] if "own_score" in (rows.dtype.names or ()) else rows


class OwnScore(Metric):
    name = "validation_fn"

    def __init__(self, of_task: Metric) -> None:
        self._of_task = of_task

    def score(self, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        return float(outputs["own_score"][0])

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        return float((original["value"] - outputs["value"]).std()) / math.sqrt(len(outputs))

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> Deviation:
        found = self._of_task.deviation(task_rows(original), task_rows(outputs), targets)
        return Deviation(found.by_image, found.implied_drop, _DOUBT, found.change)
