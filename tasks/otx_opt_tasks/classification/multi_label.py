"""Metrics for images with any number of classes. Each is a mean over the classes that have images."""

from collections.abc import Sequence

import numpy as np

from otx_opt import Deviation, Metric
from otx_opt_tasks.common import calibration, sanity

Targets = Sequence[tuple[int, ...]]


def as_switches(targets: Targets, classes: int) -> np.ndarray:
    switches = np.zeros((len(targets), classes), bool)
    for row, target in zip(switches, targets, strict=True):
        row[list(target)] = True
    return switches


class AveragePrecision(Metric):
    name = "mAP"

    def score(self, outputs: np.ndarray, targets: Targets) -> float:
        return float(np.mean([score for _, score in self.class_scores(outputs, targets).values()] or 0))

    def class_scores(self, outputs: np.ndarray, targets: Targets) -> dict[int, tuple[int, float]]:
        truth = as_switches(targets, outputs.shape[1])
        return {
            int(index): (int(truth[:, index].sum()), 100 * self._of_class(outputs[:, index], truth[:, index]))
            for index in np.flatnonzero(truth.any(0))
        }

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Targets) -> Deviation:
        truth = as_switches(targets, outputs.shape[1])
        present = truth.any(0)
        before, after = original[:, present], outputs[:, present]
        chance = calibration.platt_scaling(before[: len(targets)], truth[:, present])
        costs = calibration.rank_cost(chance(before), chance(after)) / truth[:, present].mean(0)
        return Deviation(100 * costs.mean(1), change=calibration.relative_change(before, after))

    def check_baseline(self, outputs: np.ndarray, targets: Targets, labels: Sequence[str]) -> None:
        # On few images, even random scores have an average precision well above the share of positives.
        random, ranking = np.random.default_rng(0), AveragePrecision()
        by_chance = [ranking.score(random.normal(size=outputs.shape), targets) for _ in range(8)]
        chance, score = float(np.mean(by_chance)), ranking.score(outputs, targets)
        if score <= chance + min(3 * np.std(by_chance), (100 - chance) / 2):
            raise sanity.no_better_than_chance(score, chance)

    def _of_class(self, logits: np.ndarray, truth: np.ndarray) -> float:
        """The mean, over positives, of the precision among all images that score at least as high."""
        positives = np.sort(-logits[truth])
        found, flagged = (np.searchsorted(each, positives, "right") for each in (positives, np.sort(-logits)))
        return float((found / flagged).mean())


class F1(AveragePrecision):
    """Of the classes that `predict` gives: those with a probability above one half."""

    name = "f1"

    def _of_class(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return float(2 * (truth & (logits > 0)).sum() / (truth.sum() + (logits > 0).sum()))
