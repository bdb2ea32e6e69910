"""COCO's object keypoint similarity (OKS), which takes the place of IoU."""

from typing import Any

import numpy as np

from otx_opt import InputError
from otx_opt_tasks.detection.boxes import Box, Objects, areas, overlaps
from otx_opt_tasks.detection.shape_metrics import ShapePrecision
from otx_opt_tasks.keypoints.poses import FILLED_SHARE

# How far COCO's labellers lay apart, for the nose and then for each pair from the eyes to the ankles.
_PERSON_SIGMAS = np.repeat([0.026, 0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089], [1] + [2] * 8)
VISIBLE = 0.5


def _similarity(offsets: np.ndarray, area: Any, counted: np.ndarray) -> np.ndarray:
    """From the offset of each keypoint, on a scale where the object has that area."""
    count = offsets.shape[-2]
    sigmas = _PERSON_SIGMAS if count == len(_PERSON_SIGMAS) else 1 / count
    each = np.exp(-np.square(offsets).sum(-1) / (8 * np.square(sigmas) * (area + 1e-12)))
    return (each * counted).sum(-1) / counted.sum(-1)


def fits_of(rows: np.ndarray, points: np.ndarray, objects: Objects) -> np.ndarray:
    """Each detection's OKS with each object."""
    fits = np.zeros((len(rows), len(objects)))
    for column, box in enumerate(objects):
        pose: Any = box.shape
        if pose is None:
            fits[:, column] = overlaps(rows, np.array([box[:4]]))[:, 0]
            continue
        truth, corners = np.array(pose.points), np.reshape(box[:4], (2, 2))
        if len(truth) != points.shape[1]:
            raise InputError(
                f"An object in the data has {len(truth)} keypoints, and the model gives {points.shape[1]}."
            )
        offsets, counted = points[..., :2] - truth[:, :2], truth[:, 2] > 0
        if not counted.any():  # anything near its box finds it
            reach = corners + np.outer((-1, 1), corners[1] - corners[0])
            offsets, counted = points[..., :2] - points[..., :2].clip(*reach), ~counted
        fits[:, column] = _similarity(offsets * (pose.aspect, 1), pose.area * pose.aspect, counted)
    return fits


class PosePrecision(ShapePrecision):
    most_detections = 20

    def is_group(self, box: Box) -> bool:
        return getattr(box.shape, "is_group", False)

    def likeness(self, before: np.ndarray, after: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        first, second = before["shapes"][ours], after["shapes"][theirs]
        area = FILLED_SHARE * areas(before["rows"][ours])[:, None]
        return _similarity((first - second)[..., :2], area, first[..., 2].clip(1e-3))
