"""Boxes, with their corners as shares of the image's width and height."""

from typing import NamedTuple, Protocol, Self

import numpy as np

from otx_opt import Region

SCORE, LABEL = 4, 5
"""The columns that follow the corners in an array of detections. Rows with a score of 0 are padding."""
_LEAST_VISIBLE = 0.3


class Shape(Protocol):
    """An object's mask or keypoints."""

    def seen_in(self, region: Region) -> Self: ...


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    label: int
    crowd: bool = False
    """Neither finding it nor missing it counts. VOC calls that `difficult`."""
    shape: Shape | None = None


Objects = tuple[Box, ...]


def as_array(objects: Objects) -> np.ndarray:
    """Corners and label of the objects that count."""
    return np.array([box[:5] for box in objects if not box.crowd]).reshape(-1, 5)


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:4] - corners[..., :2]).clip(0).prod(-1)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each of the first with each of the second."""
    return paired_overlaps(first[:, None], second)


def paired_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    width, height = (
        (
            np.minimum(first[..., 2 + axis], second[..., 2 + axis]) - np.maximum(first[..., axis], second[..., axis])
        ).clip(0)
        for axis in (0, 1)
    )
    return (shared := width * height) / (areas(first) + areas(second) - shared + 1e-12)


def best_fits(fits: np.ndarray) -> np.ndarray:
    """From each detection's IoU with each object, that with the one that it finds, or 0.

    They come best first, and an object is found once.
    """
    fits, found = fits.copy(), np.zeros(len(fits))
    for row in np.flatnonzero((fits >= 0.5).any(1)):
        if fits[row].max() >= 0.5:
            found[row] = fits[row].max()
            fits[:, fits[row].argmax()] = 0
    return found


def seen_in(objects: Objects, region: Region) -> Objects:
    width, height = region.right - region.left, region.bottom - region.top
    seen = []
    for box in objects:
        whole = (np.array(box[:4]) - (region.left, region.top) * 2) / ((width, height) * 2)
        if areas(whole.clip(0, 1)) > _LEAST_VISIBLE * areas(whole):
            left, top, right, bottom = whole.clip(0, 1).tolist()
            left, right = (1 - right, 1 - left) if region.mirrored else (left, right)
            seen.append(Box(left, top, right, bottom, box.label, box.crowd, box.shape and box.shape.seen_in(region)))
    return tuple(seen)
