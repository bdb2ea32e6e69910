"""How a task's outputs are scored. `outputs` are always the rows of `Problem.summarize`, one per image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_JACKKNIFE_GROUPS = 10
_UNSEEN_CLOSE_CALLS = 2


@dataclass(frozen=True)
class Deviation:
    """How far a candidate's outputs lie from the original's, in points."""

    by_image: np.ndarray
    """Their mean should be smooth, so steady on few images, and about as large as the drop to expect."""
    implied_drop: float | None = None
    """The drop that the changed answers would cause if the original's confidence is right, where that is known."""
    doubt: float = 0.35
    """How far the true drop may lie from what these suggest, as a share. Labels correct them by more if it is high."""
    change: float = 0
    """The squared change of the outputs, as a share of how much they vary, at most 1.

    Give it if `by_image` is near 0 for most images and large for a few close calls, which a small sample may lack.
    """

    @property
    def distance(self) -> float:
        """Their mean, as if the sample had a few more images that are close calls."""
        return float(self.by_image.mean()) + 100 * self.change * _UNSEEN_CLOSE_CALLS / len(self.by_image)

    @property
    def distance_error(self) -> float:
        return float(self.by_image.std()) / math.sqrt(len(self.by_image))


class Metric(ABC):
    name: str
    higher_is_better = True

    @abstractmethod
    def score(self, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        """In points, on a 0-100 scale."""

    @abstractmethod
    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> Deviation:
        """Targets may calibrate the original's confidence. They must not judge `outputs`.

        If the task has an `own_target`, rows of unlabelled images may follow those that the targets are for.
        """

    def drop(self, before: float, after: float) -> float:
        """How much worse the second score is."""
        return round(before - after if self.higher_is_better else after - before, 9)

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        """The standard error of the drop, paired by image. The default leaves out one group of images at a time."""
        groups = min(_JACKKNIFE_GROUPS, len(targets))
        if groups < 2:
            return 100
        drops = []
        for group in range(groups):
            rest = np.flatnonzero(np.arange(len(targets)) % groups != group)
            theirs = [targets[index] for index in rest.tolist()]
            drops.append(self.score(original[rest], theirs) - self.score(outputs[rest], theirs))
        return float(np.std(drops)) * math.sqrt(groups - 1)

    def class_scores(self, outputs: np.ndarray, targets: Sequence[Any]) -> dict[int, tuple[int, float]]:
        """The number of images and the score of each class that has images."""
        return {}

    def check_baseline(self, outputs: np.ndarray, targets: Sequence[Any], labels: Sequence[str]) -> None:  # noqa: B027
        """Raises `InputError` if these outputs show that the labels or the preprocessing are wrong."""

    def check_labels(self, outputs: np.ndarray, targets: Sequence[Any], labels: Sequence[str]) -> None:  # noqa: B027
        """The part of `check_baseline` that finds swapped classes. It also gets training images of rare ones."""
