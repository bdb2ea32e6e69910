"""How far a detector agrees with the original, where there are no labels.

mAP against the original's own boxes would count every close call and every pixel as an error. It loses 10 points on
changes that cost no accuracy at all. So only clear disagreements count here, which follows the true drop far better.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from otx_opt import Deviation, Metric
from otx_opt_tasks.detection.boxes import LABEL, SCORE, Objects
from otx_opt_tasks.detection.metrics import MeanAveragePrecision, real

DOUBTFUL_SCORE, SURE_SCORE = 0.1, 0.5
# A model lies further from true labels than this, so finer differences between two models say little.
_THRESHOLDS = np.linspace(0.5, 0.8, 7)


class Agreement(Metric):
    """The share of the objects that either model is sure of, and that the other finds too, if only with doubt.

    The targets are the original's detections, with those that it doubts as crowds.
    """

    name = "agreement"

    def __init__(self, precision: MeanAveragePrecision) -> None:
        self._precision = precision

    def score(self, outputs: np.ndarray, targets: Sequence[Objects]) -> float:
        _, _, fits = self._sure_objects(outputs, targets)
        return 100 * float(_credit(fits).mean()) if len(fits) else 0

    def class_scores(self, outputs: np.ndarray, targets: Sequence[Objects]) -> dict[int, tuple[int, float]]:
        _, labels, fits = self._sure_objects(outputs, targets)
        images = Counter(label for objects in targets for label in {box.label for box in objects if not box.crowd})
        return {label: (count, 100 * float(_credit(fits[labels == label]).mean())) for label, count in images.items()}

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Objects]) -> float:
        return float(self.deviation(original, outputs, targets).by_image.std()) / math.sqrt(len(targets))

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Objects]) -> Deviation:
        def losses(rows: np.ndarray) -> tuple[np.ndarray, float]:
            images, _, fits = self._sure_objects(rows[: len(targets)], targets)
            by_image = np.bincount(images, 1 - _credit(fits), len(targets)) * len(targets) / max(len(fits), 1)
            return 100 * by_image, float((1 - fits).mean()) if len(fits) else 1

        (before, misfit), (after, new_misfit) = losses(original), losses(outputs)
        return Deviation((after - before).clip(0), doubt=0.01, change=max(new_misfit - misfit, 0))

    def _sure_objects(self, outputs: np.ndarray, targets: Sequence[Objects]) -> tuple[np.ndarray, ...]:
        """For each: its image, its class, and how well the other model's best detection fits it."""
        found: list[tuple[int, int, float]] = []
        for image, (own, objects) in enumerate(zip(outputs, targets, strict=True)):
            rows = real(self._precision.rows(own))
            fits = self._precision.fits(own, objects) * (rows[:, LABEL, None] == [box.label for box in objects])
            of_theirs, of_ours = fits[rows[:, SCORE] > DOUBTFUL_SCORE].max(0, initial=0), fits.max(1, initial=0)
            found += [(image, box.label, fit) for box, fit in zip(objects, of_theirs, strict=True) if not box.crowd]
            found += [
                (image, row[LABEL], fit) for row, fit in zip(rows, of_ours, strict=True) if row[SCORE] >= SURE_SCORE
            ]
        images, labels, best = np.reshape(found, (-1, 3)).T
        return images.astype(int), labels, best


def _credit(fits: np.ndarray) -> np.ndarray:
    return (fits[:, None] >= _THRESHOLDS).mean(1)
