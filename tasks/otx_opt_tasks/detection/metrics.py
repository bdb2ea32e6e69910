"""COCO's mean average precision, and the confidence threshold with the best F-measure."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from otx_opt import Deviation, Metric
from otx_opt_tasks.common import calibration, sanity
from otx_opt_tasks.detection.boxes import (
    LABEL,
    SCORE,
    Box,
    Objects,
    areas,
    as_array,
    best_fits,
    overlaps,
    paired_overlaps,
)

_LEAST_MAP50 = 1
_SAME_OBJECT = 0.3
_DOUBT = 3**-0.5  # of a share that is spread evenly from 0 to twice its mean


class MeanAveragePrecision(Metric):
    """Of boxes. Masks and keypoints replace how well a detection fits an object, and another detection."""

    most_detections = 100  # of a class in an image, as COCO counts them

    def __init__(self, name: str, thresholds: np.ndarray) -> None:
        self.name, self._thresholds = name, thresholds

    def rows(self, outputs: np.ndarray) -> np.ndarray:
        """The detections in the outputs of one image, or of many."""
        return outputs

    def fits(self, found: np.ndarray, objects: Objects) -> np.ndarray:
        """For one image: how well each detection fits each object, from 0 to 1, whatever their classes."""
        rows, boxes = real(self.rows(found)), np.array([box[:4] for box in objects]).reshape(-1, 4)
        fits, is_crowd = overlaps(rows, boxes), np.array([box.crowd for box in objects], bool)
        # With a crowd, what counts is the share of the detection that lies within it.
        own, theirs = areas(rows)[:, None] + 1e-12, areas(boxes)
        return np.where(is_crowd, fits * (own + theirs) / (1 + fits) / own, fits)

    def likeness(self, before: np.ndarray, after: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """As `fits`, for pairs of two models' detections in one image."""
        return paired_overlaps(self.rows(before)[ours], self.rows(after)[theirs])

    def is_group(self, box: Box) -> bool:
        """Whether any number of detections may find it."""
        return box.crowd

    def score(self, outputs: np.ndarray, targets: Sequence[Objects]) -> float:
        return float(np.mean([score for _, score in self.class_scores(outputs, targets).values()] or 0))

    def class_scores(self, outputs: np.ndarray, targets: Sequence[Objects]) -> dict[int, tuple[int, float]]:
        from faster_coco_eval import COCO, COCOeval_faster

        images = Counter(label for objects in targets for label in {box.label for box in objects if not box.crowd})
        if not images:
            return {}

        def as_coco(records: Sequence[dict[str, Any]]) -> COCO:
            return COCO(
                {
                    "images": [{"id": index} for index in range(len(targets))],
                    "categories": [{"id": label} for label in sorted(images)],
                    "annotations": [record | {"id": number, "area": 1} for number, record in enumerate(records, 1)],
                }
            )

        fits = [self.fits(found, objects) for found, objects in zip(outputs, targets, strict=True)]
        detections = [real(rows) for rows in self.rows(outputs)]

        def fits_of(image: int, label: int) -> np.ndarray:
            best_first = np.argsort(-detections[image][:, SCORE], kind="stable")
            ours = best_first[detections[image][best_first, LABEL] == label][: self.most_detections]
            return fits[image][ours][:, [box.label == label for box in targets[image]]].astype(float)

        truth = [
            {"image_id": index, "category_id": box.label, "iscrowd": self.is_group(box), "num_keypoints": not box.crowd}
            for index, objects in enumerate(targets)
            for box in objects
        ]
        found = [
            {"image_id": index, "category_id": int(label), "score": score}
            for index, rows in enumerate(detections)
            for score, label in rows[:, SCORE:].tolist()
        ]
        # Only its mode for keypoints can ignore an object that is no group. With our own fits, that suits all.
        evaluation = COCOeval_faster(as_coco(truth), as_coco(found), "keypoints", print_function=lambda *_: None)
        evaluation.computeOks = fits_of
        evaluation.params.iouThrs, evaluation.params.maxDets = self._thresholds, [self.most_detections]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0, 0]
        return {
            label: (images[label], 100 * float(precision[..., place].mean()))
            for place, label in enumerate(sorted(images))
        }

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Objects]) -> Deviation:
        """Pairs the two models' detections. A pair costs for its change of rank, and for how far its box moved.

        If a move is independent of the original's own error, the two add as squares. If NMS only preferred an equally
        good box, it costs nothing. Without labels the truth may lie anywhere between, so half counts.
        """
        from scipy.optimize import linear_sum_assignment

        scores, fits = self.scores_and_fits(original[: len(targets)], targets)
        chance = calibration.platt_scaling(calibration.logit(scores), fits > 0)
        errors = np.quantile(1 - fits[fits > 0], np.linspace(0.02, 0.98, 25)) if fits.any() else np.zeros(1)
        counts = Counter(box.label for objects in targets for box in objects if not box.crowd)
        worth = {label: 100 * len(targets) / (count * len(counts)) for label, count in counts.items()}

        def credit(moves: np.ndarray) -> np.ndarray:
            """The share of the IoU thresholds that a found object passes, with their steps smoothed."""
            low, high = self._thresholds[0] - 0.05, self._thresholds[-1] + 0.05
            return ((1 - np.hypot(errors, moves[:, None]) - low) / (high - low)).clip(0, 1).mean(1)

        def cost(first: np.ndarray, second: np.ndarray) -> float:
            before, after = (real(self.rows(each)) for each in (first, second))
            p, q = (chance(calibration.logit(each[:, SCORE])) for each in (before, after))
            weights = [np.array([worth.get(label, 0) for label in each[:, LABEL]]) for each in (before, after)]
            fit = overlaps(before, after) * (before[:, None, LABEL] == after[:, LABEL])
            affinity = np.where(fit > _SAME_OBJECT, fit * np.sqrt(p[:, None] * q), 0)
            ours, theirs = linear_sum_assignment(affinity, maximize=True)
            ours, theirs = (each[affinity[ours, theirs] > 0] for each in (ours, theirs))
            partners, new = np.zeros_like(p), np.ones(len(q), bool)
            partners[ours], new[theirs] = q[theirs], False
            ranks = weights[0] @ calibration.rank_cost(p, partners)
            ranks += weights[1][new] @ calibration.rank_cost(0 * q[new], q[new])
            whole, moved = credit(np.zeros(1))[0], credit(1 - self.likeness(first, second, ours, theirs))
            moves = weights[0][ours] @ (np.minimum(p, partners)[ours] * (whole - moved))
            return (whole * ranks + moves) / 2

        return Deviation(np.array(list(map(cost, original, outputs))), doubt=_DOUBT)

    def check_labels(self, outputs: np.ndarray, targets: Sequence[Objects], labels: Sequence[str]) -> None:
        answers, truth = _names_given(self.rows(outputs), targets)
        if len(truth):
            sanity.check_not_swapped(answers, truth, labels)

    def check_baseline(self, outputs: np.ndarray, targets: Sequence[Objects], labels: Sequence[str]) -> None:
        self.check_labels(outputs, targets, labels)
        score = type(self)("", np.array([0.5])).score(outputs, targets)
        # With all classes shifted by one, objects are found but almost never named rightly.
        if score < _LEAST_MAP50 or np.mean(np.equal(*_names_given(self.rows(outputs), targets))) < 0.1:
            raise sanity.no_better_than_chance(score, _LEAST_MAP50)

    def scores_and_fits(self, outputs: np.ndarray, targets: Sequence[Objects]) -> tuple[np.ndarray, np.ndarray]:
        """Of all detections but those that only find a crowd."""
        scores, fits = [], []
        for found, objects in zip(outputs, targets, strict=True):
            rows, is_crowd = real(self.rows(found)), np.array([box.crowd for box in objects], bool)
            own = self.fits(found, objects) * (rows[:, LABEL, None] == [box.label for box in objects])
            fit = best_fits(own[:, ~is_crowd])
            counted = (fit > 0) | (own[:, is_crowd] < 0.5).all(1)
            scores.append(rows[counted, SCORE])
            fits.append(fit[counted])
        return np.concatenate(scores), np.concatenate(fits)


STRICT_THRESHOLDS, LOOSE_THRESHOLDS = np.linspace(0.5, 0.95, 10), np.array([0.5])
MAP = MeanAveragePrecision("mAP", STRICT_THRESHOLDS)
MAP50 = MeanAveragePrecision("mAP50", LOOSE_THRESHOLDS)


def best_threshold(outputs: np.ndarray, targets: Sequence[Objects]) -> float:
    """Halfway between the last score that the best F-measure keeps and the first that it drops."""
    scores, fits = MAP.scores_and_fits(outputs, targets)
    if not fits.any():
        return 0.5
    order = np.argsort(-scores)
    objects = sum(len(as_array(each)) for each in targets)
    ranked = np.append(scores[order], 0)
    f_measure = 2 * np.cumsum(fits[order] > 0) / (np.arange(1, len(order) + 1) + objects)
    last = int(np.where(ranked[:-1] > ranked[1:], f_measure, 0).argmax())  # no threshold parts equal scores
    return float(ranked[last : last + 2].mean())


def _names_given(outputs: np.ndarray, targets: Sequence[Objects]) -> tuple[np.ndarray, np.ndarray]:
    """For each object that is found at all: the class of its best detection, and its own."""
    answers, truth = [], []
    for rows, objects in zip(map(real, outputs), map(as_array, targets), strict=True):
        for fits, label in zip(overlaps(objects, rows), objects[:, 4], strict=True):
            if (fits >= 0.5).any():
                answers.append(int(rows[(fits >= 0.5).argmax(), LABEL]))
                truth.append(int(label))
    return np.array(answers), np.array(truth)


def real(rows: np.ndarray) -> np.ndarray:
    return rows[rows[:, SCORE] > 0]
