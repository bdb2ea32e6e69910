"""Signs that the original model is being read wrongly."""

from collections.abc import Sequence

import numpy as np

from otx_opt import InputError, some_of

_ADVICE = "Check the order of the classes (--labels), the weights and the preprocessing."


def no_better_than_chance(score: float, chance: float) -> InputError:
    return InputError(
        f"The original model scores {score:.1f} on the validation images, which is no better than "
        f"chance ({chance:.1f}). {_ADVICE}"
    )


def chance_agreement(answers: np.ndarray, truth: np.ndarray, classes: int) -> float:
    """The share that would be right if the answers had nothing to do with the images."""
    shares = [np.bincount(each, minlength=classes) / len(truth) for each in (answers, truth)]
    return float(shares[0] @ shares[1]) if len(np.unique(truth)) > 1 else 1 / classes


def check_not_swapped(answers: np.ndarray, truth: np.ndarray, labels: Sequence[str]) -> None:
    """Refuses classes that nearly always get the name of another class that is itself misnamed."""
    misnamed = {}
    for right in np.flatnonzero(np.bincount(truth) >= 5):
        votes = np.bincount(answers[truth == right])
        if votes.argmax() != right and votes.max() >= 0.75 * votes.sum():
            misnamed[int(right)] = int(votes.argmax())
    if pairs := [f"{labels[right]} as {labels[given]}" for right, given in misnamed.items() if given in misnamed]:
        raise InputError(f"The original model consistently takes {some_of(pairs, 4)}. {_ADVICE}")
