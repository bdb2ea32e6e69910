"""The drop to expect on unseen images.

On a few hundred images a measured drop is off by about a point. So of many candidates that measure within
the budget, the fastest has usually measured too well. A candidate's distance from the original's outputs has
far less sampling error. This module estimates the slope from distance to drop, and adds a margin.

Distance counts every change as harm. So labels can also pass a candidate, if their evidence is clear.
"""

import math
from collections.abc import Sequence

import numpy as np

from otx_opt.entities.report import Candidate, Interval

Z_95 = 1.96
# For small changes to a calibrated classifier, drop and distance are equal.
_PRIOR_SLOPE = 1.0
# The slope is learned from changed answers, and a small validation set has none. The prior counts as this many.
_PRIOR_IMAGES = 3
# Standard errors of the distance to add. Taking the fastest of many favours those whose distance came out low.
_MARGIN, _MARGIN_IN_A_SEARCH = 1, 3
_UNSEEN_CHANGES = 1


def bound_by_labels(interval: Interval, images: float) -> float:
    """The upper end of a measured drop's 95% interval, widened as if a few more answers had changed.

    The usual interval is far too narrow where only one or two have.
    """
    low, high = interval
    return (low + high) / 2 + math.hypot((high - low) / 2, Z_95 * 100 * math.sqrt(_UNSEEN_CHANGES) / images)


def bound_of_cascade(interval: Interval, added: Interval, last_stage: Candidate, images: float) -> float:
    """By labels against the original, or else against the last stage, whose own drop is known more precisely."""
    return min(bound_by_labels(interval, images), last_stage.expected_drop + bound_by_labels(added, images))


def expected_drop(
    distance: float, candidates: Sequence[Candidate], images: float, own_error: float = 0, *, searched: bool = True
) -> float:
    """The slope drifts with scale, so candidates count by how close they are to `distance`.

    `images` counts the independent validation images. `own_error` is the standard error of a measured `distance`.
    """
    known = [candidate for candidate in candidates if candidate.distance > 0]
    if not known or distance <= 0:
        return _PRIOR_SLOPE * distance
    distances = np.array([candidate.distance for candidate in known])
    closeness = np.exp(-0.5 * np.log(distances / distance) ** 2) + 1e-9

    votes = np.array([candidate.implied_drop for candidate in known]) / distances
    label_free = closeness @ votes / closeness.sum()
    label_free += max(_PRIOR_SLOPE - label_free, 0) / (1 + (distance / 100 * images / _PRIOR_IMAGES) ** 2)

    # Labels then correct that slope as far as their precision allows. All candidates are scored on the
    # same images, so their errors are taken not to cancel.
    errors = np.array([(each.drop_interval[1] - each.drop) / Z_95 for each in known])
    measured = closeness @ [candidate.drop for candidate in known] / (closeness @ distances)
    measured_variance = (closeness @ errors / (closeness @ distances)) ** 2
    doubt = max(candidate.doubt for candidate in known)
    prior_variance = (doubt * label_free) ** 2
    trust = prior_variance / (prior_variance + measured_variance)
    slope = max(label_free + trust * (measured - label_free), label_free * np.exp(-2 * doubt))

    relative_error = closeness @ [candidate.distance_error for candidate in known] / (closeness @ distances)
    return float(
        slope * (distance + (_MARGIN_IN_A_SEARCH if searched else _MARGIN) * max(relative_error * distance, own_error))
    )
