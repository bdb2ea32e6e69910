"""Mean IoU and Dice, from a few counts for each image."""

from collections.abc import Iterable, Sequence

import numpy as np

from otx_opt import Deviation, InputError, Metric
from otx_opt_tasks.common import calibration, sanity
from otx_opt_tasks.segmentation.masks import IGNORED, Mask, resampled

# Comparing two models takes their logits, of which this many are kept in all, whatever the number of masks.
_SAMPLED_LOGITS = 2**22
_MOST_PIXELS = 4096
_LEAST_AGREEMENT = 0.1


def summarize(logits: Iterable[np.ndarray], masks: Sequence[Mask], classes: int) -> np.ndarray:
    pixels = int(np.clip(_SAMPLED_LOGITS // (classes * len(masks)), 1, _MOST_PIXELS))
    counts = [(name, np.int32, (classes,)) for name in ("shared", "predicted", "true")]
    rows = np.zeros(len(masks), [*counts, ("logits", np.float16, (pixels, classes)), ("truth", np.int16, (pixels,))])
    for index, (row, scores, mask) in enumerate(zip(rows, logits, masks, strict=True)):
        truth = mask.load()
        counted = truth != IGNORED
        wanted, given = truth[counted], resampled(scores.argmax(0), truth.shape)[counted]
        for name, values in (("shared", wanted[wanted == given]), ("predicted", given), ("true", wanted)):
            row[name] = np.bincount(values, minlength=classes)
        # The same places for every model, whatever its input size.
        down, across = np.random.default_rng(index).random((2, pixels))
        sampled = scores[:, (down * scores.shape[1]).astype(int), (across * scores.shape[2]).astype(int)].T
        row["logits"] = (sampled - sampled.max(1, keepdims=True)).clip(-1e4)
        row["truth"] = truth[(down * truth.shape[0]).astype(int), (across * truth.shape[1]).astype(int)]
    return rows


class MeanIoU(Metric):
    """The mean is over the classes that the masks have."""

    name = "mIoU"

    def score(self, outputs: np.ndarray, targets: Sequence[Mask]) -> float:
        return float(np.mean([score for _, score in self.class_scores(outputs, targets).values()] or 0))

    def class_scores(self, outputs: np.ndarray, targets: Sequence[Mask]) -> dict[int, tuple[int, float]]:
        scores, images = self._from_iou(_iou(outputs)), (outputs["true"] > 0).sum(0)
        return {int(index): (int(images[index]), 100 * float(scores[index])) for index in np.flatnonzero(images)}

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Mask]) -> Deviation:
        """As for a classifier of pixels, where a mistake costs more the rarer its classes are."""
        counted, labelled = original["truth"] != IGNORED, original[: len(targets)]
        if not (known := int(counted[: len(targets)].sum())):
            return Deviation(np.zeros(len(original)))
        before, after = (each["logits"][counted].astype(np.float32) for each in (original, outputs))
        sharpness = calibration.sharpness(before[:known], original["truth"][counted][:known])
        p, q = (calibration.softmax(sharpness * each) for each in (before, after))

        # A wrong pixel shrinks one class's intersection, and widens another's union.
        iou, present = _iou(labelled), labelled["true"].any(0)
        union = np.maximum(_union(labelled), 1) / labelled["true"].sum()
        steepness = (self._from_iou(iou + 1e-4) - self._from_iou(iou)) / 1e-4
        worth = 100 * present * steepness / (union * present.sum() * counted.sum())
        distances = np.zeros(counted.shape)
        distances[counted] = calibration.le_cam(p, q) @ (worth * (1 + iou))

        was, now, rows = before.argmax(1), after.argmax(1), np.arange(len(p))
        cost = (worth * (1 + iou) / 2)[was] + (worth * (1 + iou) / 2)[now]
        return Deviation(len(original) * distances.sum(1), float((p[rows, was] - p[rows, now]) @ cost))

    def check_baseline(self, outputs: np.ndarray, targets: Sequence[Mask], labels: Sequence[str]) -> None:
        shared, predicted, true = (
            outputs[name].sum(0) / outputs["true"].sum() for name in ("shared", "predicted", "true")
        )
        chance = float(predicted @ true)
        if np.count_nonzero(true) < 2:
            raise InputError(
                "The validation masks have only one class, so any model that always gives it would be perfect."
            )
        if shared.sum() <= chance + _LEAST_AGREEMENT * (1 - chance):
            raise sanity.no_better_than_chance(100 * shared.sum(), 100 * chance)
        counted = outputs["truth"] != IGNORED
        sanity.check_not_swapped(outputs["logits"][counted].argmax(1), outputs["truth"][counted], labels)

    def _from_iou(self, iou: np.ndarray) -> np.ndarray:
        return iou


class MeanDice(MeanIoU):
    name = "mDice"

    def _from_iou(self, iou: np.ndarray) -> np.ndarray:
        return 2 * iou / (1 + iou)


def _union(rows: np.ndarray) -> np.ndarray:
    return rows["predicted"].sum(0) + rows["true"].sum(0) - rows["shared"].sum(0)


def _iou(rows: np.ndarray) -> np.ndarray:
    return rows["shared"].sum(0) / np.maximum(_union(rows), 1)
