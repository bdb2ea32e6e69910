"""Predicts the speed and distance of settings not yet tried, from those that were."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otx_opt.modifiers.pruning.planning import Plan


@dataclass(frozen=True)
class Point:
    """A setting with its figures, measured or predicted."""

    size: tuple[int, int]
    level: int
    """An index into the plans. 0 takes nothing."""
    speedup: float
    distance: float


def forecast(plans: Sequence[Plan], measured: Sequence[Point]) -> list[Point]:
    """Every untried level at each input size that was measured unpruned, once any level has been."""
    unpruned = {point.size: point for point in measured if point.level == 0}
    pruned = sorted((point for point in measured if point.level), key=lambda point: point.level)
    if not pruned:
        return []
    harms = np.log([plan.harm + 1e-30 for plan in plans])
    gains = np.log([plan.speedup for plan in plans])
    tried = {(point.size, point.level) for point in measured}
    # The distance that pruning adds to. Where it is mostly noise, a mild cut may measure less than none.
    floors = {
        size: min([start.distance, *(0.9 * point.distance for point in pruned if point.size == size)])
        for size, start in unpruned.items()
    }
    points = []
    for size, start in unpruned.items():
        # Harm and planned speed are right only up to factors, which the nearest measurements supply.
        known = [point for point in pruned if point.size == size] or pruned
        levels = [point.level for point in known]
        added = [max(point.distance - floors[point.size], 1e-9) for point in known]
        gained = np.log([point.speedup / unpruned[point.size].speedup for point in known])
        cost = np.interp(harms, harms[levels], np.log(np.maximum.accumulate(added)) - harms[levels])
        realized = np.clip(gained.sum() / gains[levels].sum(), 0.3, 1.2)
        speedups = start.speedup * np.exp(realized * gains)
        # One slow timing drags that line down, perhaps below the best candidate. A deeper cut still gains on a milder.
        lifts = np.ones(len(plans))
        for point in pruned:
            if point.size == size:
                lifts[point.level :] = max(point.speedup / speedups[point.level], 1)
        distances = floors[size] + np.exp(cost + harms)
        points += [
            Point(size, level, float(speedups[level] * lifts[level]), float(distances[level]))
            for level in range(1, len(plans))
            if (size, level) not in tried
        ]
    return points
