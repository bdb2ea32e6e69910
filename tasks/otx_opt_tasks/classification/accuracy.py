"""Top-1 accuracy, and a steady measure of how far one classifier's outputs lie from another's."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from otx_opt import Deviation, InputError, Metric, some_of

_ROWS_AT_ONCE = 1000


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-3))


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """Some exported models end in a softmax of their own."""
    return np.log(np.maximum(outputs, 1e-12)) if are_probabilities(outputs) else outputs


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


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
        """The distance is Le Cam's, between calibrated probabilities.

        It equals the expected drop both for slight noise and for a confident answer that changes.
        """
        original, outputs = as_logits(original), as_logits(outputs)
        sharpness = _calibrate(original, np.asarray(targets))

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for start in range(0, len(original), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                yield softmax(sharpness * original[rows]), outputs[rows]

        def distances(scale: float) -> np.ndarray:
            pairs = ((truth, softmax(scale * sharpness * logits)) for truth, logits in chunks())
            return np.concatenate([50 * ((p - q) ** 2 / (p + q + 1e-12)).sum(1) for p, q in pairs])

        # Scaling all logits changes no answer, so it does not count.
        closest = min(distances(_minimize(lambda scale: distances(scale).mean(), 0.25, 4)), distances(1), key=np.mean)
        implied = sum(
            float((truth.max(1) - truth[np.arange(len(truth)), logits.argmax(1)]).sum()) for truth, logits in chunks()
        )
        return Deviation(
            float(closest.mean()), float(closest.std()) / math.sqrt(len(closest)), 100 * implied / len(original)
        )

    def class_scores(self, outputs: np.ndarray, targets: Sequence[int]) -> dict[int, tuple[int, float]]:
        images, right = np.bincount(targets), np.bincount(targets, _correct(outputs, targets))
        return {int(each): (int(images[each]), 100 * right[each] / images[each]) for each in images.nonzero()[0]}

    def check_baseline(self, outputs: np.ndarray, targets: Sequence[int], labels: Sequence[str]) -> None:
        answers, truth, classes = outputs.argmax(1), np.asarray(targets), len(labels)
        # What the model would score if its answers had nothing to do with the images.
        shares = [np.bincount(each, minlength=classes) / len(truth) for each in (answers, truth)]
        chance = float(shares[0] @ shares[1]) if len(set(targets)) > 1 else 1 / classes
        luck = min(3 * math.sqrt(chance * (1 - chance) / len(truth)), (1 - chance) / 2)
        advice = "Check the order of the classes (--labels), the weights and the preprocessing."
        if (score := self.score(outputs, targets)) <= 100 * (chance + luck):
            raise InputError(
                f"The original model scores {score:.1f} on the validation images, which is no better than "
                f"chance ({100 * chance:.1f}). {advice}"
            )
        if swapped := _swapped_classes(answers, truth):
            pairs = some_of((f"{labels[right]} as {labels[given]}" for right, given in swapped.items()), 4)
            raise InputError(f"The original model consistently takes {pairs}. {advice}")


def _correct(outputs: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    return outputs.argmax(1) == np.asarray(targets)


def _swapped_classes(answers: np.ndarray, truth: np.ndarray) -> dict[int, int]:
    """Classes that nearly always get the name of another class that is itself misnamed."""
    misnamed = {}
    for right in np.flatnonzero(np.bincount(truth) >= 5):
        votes = np.bincount(answers[truth == right])
        if votes.argmax() != right and votes.max() >= 0.75 * votes.sum():
            misnamed[int(right)] = int(votes.argmax())
    return {right: given for right, given in misnamed.items() if given in misnamed}


def _calibrate(logits: np.ndarray, targets: np.ndarray) -> float:
    """The factor on the logits that makes their confidence match how often they are right."""
    step = math.ceil(len(logits) / (2 * _ROWS_AT_ONCE))
    logits, targets = logits[::step], targets[::step]
    rows = np.arange(len(logits))
    runners_up = np.argpartition(logits, -2, axis=1)[:, -2]
    # One imagined mistake, spread over all images, keeps a flawless model from seeming infinitely sure.
    doubt = 1 / (len(logits) + 2)

    def surprise(factor: float) -> float:
        logs = np.log(softmax(factor * logits) + 1e-7)
        return -float((1 - doubt) * logs[rows, targets].sum() + doubt * logs[rows, runners_up].sum())

    spread = max(float(logits.std(axis=1).mean()), 1e-6)
    return _minimize(surprise, 0.1 / spread, 20 / spread)


def _minimize(function: Callable[[float], float], low: float, high: float) -> float:
    from scipy.optimize import minimize_scalar

    bounds = (math.log(low), math.log(high))
    return math.exp(minimize_scalar(lambda x: function(math.exp(x)), bounds=bounds, options={"xatol": 0.01}).x)
