"""The drop to expect on unseen images.

On a few hundred images a measured drop is off by about a point, so the fastest of many candidates
that *measure* within the budget is usually a lucky one. A candidate's distance from the original's
outputs is far steadier. This module finds how many points a unit of distance costs.
"""

from collections.abc import Sequence

import numpy as np

from otx_opt.entities.report import Candidate

Z_95 = 1.96
# For small changes to a calibrated classifier, drop and distance are equal.
_PRIOR_SLOPE = 1.0
_PRIOR_VOTES = 0.25


def expected_drop(distance: float, candidates: Sequence[Candidate]) -> float:
    """The slope drifts with scale, so candidates count by how close they are to `distance`."""
    known = [candidate for candidate in candidates if candidate.distance > 0]
    if not known or distance <= 0:
        return _PRIOR_SLOPE * distance
    distances = np.array([candidate.distance for candidate in known])
    closeness = np.exp(-0.5 * np.log(distances / distance) ** 2) + 1e-9

    votes = np.array([candidate.implied_drop for candidate in known]) / distances
    label_free = (closeness @ votes + _PRIOR_VOTES * _PRIOR_SLOPE) / (closeness.sum() + _PRIOR_VOTES)

    # Labels then correct that slope as far as their precision allows. All candidates are scored on the
    # same images, so their errors are taken not to cancel.
    errors = np.array([(each.drop_interval[1] - each.drop) / Z_95 for each in known])
    measured = closeness @ [candidate.drop for candidate in known] / (closeness @ distances)
    measured_variance = (closeness @ errors / (closeness @ distances)) ** 2
    doubt = max(candidate.doubt for candidate in known)
    prior_variance = (doubt * label_free) ** 2
    trust = prior_variance / (prior_variance + measured_variance)
    slope = max(label_free + trust * (measured - label_free), label_free * np.exp(-2 * doubt))

    # Distance has a sampling error too, and choosing the fastest favours those whose distance came out low.
    margin = closeness @ [candidate.distance_error for candidate in known] / (closeness @ distances)
    return float(slope * distance * (1 + margin))
