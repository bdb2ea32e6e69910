"""Average precision of masks or keypoints. They are too large to keep, so each is fitted to the objects as it comes."""

import numpy as np

from otx_opt_tasks.detection.boxes import LABEL, Objects
from otx_opt_tasks.detection.metrics import MeanAveragePrecision, real

_MOST_FITS = 4


def with_shapes(rows: np.ndarray, fits: np.ndarray, objects: Objects, shapes: np.ndarray) -> np.ndarray:
    """One image's outputs: its detections, the objects of its class that each fits best, and a sketch of its shape."""
    fits = np.pad(fits * (rows[:, LABEL, None] == [box.label for box in objects]), ((0, 0), (0, _MOST_FITS)))
    best = np.argsort(-fits, 1)[:, :_MOST_FITS]
    parts = {
        "rows": rows,
        "objects": best.astype(np.int32),
        "fits": np.take_along_axis(fits, best, 1),
        "shapes": shapes,
    }
    return np.array(tuple(parts.values()), [(name, each.dtype, each.shape) for name, each in parts.items()])


class ShapePrecision(MeanAveragePrecision):
    def rows(self, outputs: np.ndarray) -> np.ndarray:
        return outputs["rows"]

    def fits(self, found: np.ndarray, objects: Objects) -> np.ndarray:
        fits = np.zeros((len(found["rows"]), len(objects) + _MOST_FITS))
        np.put_along_axis(fits, found["objects"], found["fits"], 1)
        return fits[: len(real(found["rows"])), : len(objects)]
