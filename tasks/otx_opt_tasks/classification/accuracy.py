"""Top-1 accuracy, and a steady measure of how far one classifier's outputs lie from another's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from otx_opt import Deviation, Metric
from otx_opt_tasks.common import calibration, sanity
from otx_opt_tasks.common.calibration import softmax

_ROWS_AT_ONCE = 1000


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-3))


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """Some exported models end in a softmax of their own."""
    return np.log(np.maximum(outputs, 1e-12)) if are_probabilities(outputs) else outputs


class Accuracy(Metric):
    name = "accuracy"

    def score(self, outputs: np.ndarray, targets: Sequence[int]) -> float:
        return 100 * float(_correct(outputs, targets).mean())

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[int]) -> float:
        # Agresti and Min's interval: half an image added to each cell, so that no changes is not no doubt.
        before, after = _correct(original, targets), _correct(outputs, targets)
        lost, gained, images = (before & ~after).sum() + 0.5, (after & ~before).sum() + 0.5, len(targets) + 2
        return 100 * math.sqrt(lost + gained - (lost - gained) ** 2 / images) / images

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[int]) -> Deviation:
        original, outputs = as_logits(original), as_logits(outputs)
        sharpness = calibration.sharpness(original[: len(targets)], np.asarray(targets))

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for start in range(0, len(original), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                yield softmax(sharpness * original[rows]), outputs[rows]

        def distances(scale: float) -> np.ndarray:
            pairs = ((truth, softmax(scale * sharpness * logits)) for truth, logits in chunks())
            return np.concatenate([100 * calibration.le_cam(p, q).sum(1) for p, q in pairs])

        # Scaling all logits changes no answer, so it does not count.
        scale = calibration.minimize(lambda scale: distances(scale).mean(), 0.25, 4)
        closest = min(distances(scale), distances(1), key=lambda each: each.mean())
        implied = [truth.max(1) - truth[np.arange(len(truth)), logits.argmax(1)] for truth, logits in chunks()]
        weights = self._image_weights([*targets, *original[len(targets) :].argmax(1)])
        change = _relative_change(original, outputs)
        return Deviation(weights * closest, 100 * float((weights * np.concatenate(implied)).mean()), change=change)

    def class_scores(self, outputs: np.ndarray, targets: Sequence[int]) -> dict[int, tuple[int, float]]:
        images, right = np.bincount(targets), np.bincount(targets, _correct(outputs, targets))
        return {int(each): (int(images[each]), 100 * right[each] / images[each]) for each in images.nonzero()[0]}

    def check_baseline(self, outputs: np.ndarray, targets: Sequence[int], labels: Sequence[str]) -> None:
        answers, truth = outputs.argmax(1), np.asarray(targets)
        chance = sanity.chance_agreement(answers, truth, len(labels))
        margin = min(3 * math.sqrt(chance * (1 - chance) / len(truth)), (1 - chance) / 2)
        if (right := float((answers == truth).mean())) <= chance + margin:
            raise sanity.no_better_than_chance(100 * right, 100 * chance)
        self.check_labels(outputs, targets, labels)

    def check_labels(self, outputs: np.ndarray, targets: Sequence[int], labels: Sequence[str]) -> None:
        sanity.check_not_swapped(outputs.argmax(1), np.asarray(targets), labels)

    def _image_weights(self, targets: Sequence[int]) -> np.ndarray:
        return np.ones(len(targets))


class BalancedAccuracy(Accuracy):
    """The mean over classes, so that a rare one counts as much as a common one."""

    name = "balanced_accuracy"

    def score(self, outputs: np.ndarray, targets: Sequence[int]) -> float:
        return 100 * float((self._image_weights(targets) * _correct(outputs, targets)).mean())

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[int]) -> float:
        unevenness = math.sqrt(np.square(self._image_weights(targets)).mean())
        return unevenness * super().drop_error(original, outputs, targets)

    def _image_weights(self, targets: Sequence[int]) -> np.ndarray:
        weights = 1 / np.bincount(targets)[np.asarray(targets)]
        return weights / weights.mean()


class Agreement(Accuracy):
    """Against the original's own answers, every changed answer is a loss, however close the call."""

    name = "agreement"

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[int]) -> Deviation:
        changed = original.argmax(1) != outputs.argmax(1)
        return Deviation(100.0 * changed, doubt=0.01, change=_relative_change(as_logits(original), as_logits(outputs)))


def _relative_change(original: np.ndarray, outputs: np.ndarray) -> float:
    return calibration.relative_change(*(each - each.mean(1, keepdims=True) for each in (original, outputs)))


def _correct(outputs: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    return outputs.argmax(1) == np.asarray(targets)
