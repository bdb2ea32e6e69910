"""A model's masks: coefficients times prototypes, enlarged bilinearly, above 0, and cut to the box."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from otx_opt import Outputs, Region
from otx_opt_tasks.detection.boxes import LABEL, SCORE, Objects, overlaps
from otx_opt_tasks.detection.shape_metrics import ShapePrecision

_SKETCH_SIDE = 14
_SKETCH_LEVELS = 12
"""For one unit of a logit."""
_LEAST_SKETCHED = 0.02
"""A detection with a lower score weighs next to nothing, and its box stands in for its mask."""
Window = tuple[slice, slice]


class Masks:
    """Of one image. Each is made only when it is asked for, and only within its box."""

    def __init__(self, outputs: Outputs, rows: np.ndarray) -> None:
        """`rows` has the boxes. A fifth output is the region of the image that the prototypes show."""
        self._rows, self._coefficients = rows, outputs[2][0]
        self._prototypes = outputs[3][0]
        self._shown = Region(*outputs[4]) if len(outputs) > 4 else Region()

    def within_box(self, place: int, size: tuple[int, int]) -> tuple[Window, np.ndarray]:
        """Where the box lies on an image of this height and width, and the mask there."""
        left, top, right, bottom = (self._rows[place, :4] * (size[::-1] * 2) - 0.5 + 1e-3).tolist()
        down, across = (np.arange(np.ceil(start), np.ceil(end)) for start, end in ((top, bottom), (left, right)))
        if not len(down) or not len(across):
            return (slice(0), slice(0)), np.zeros((0, 0), bool)
        window = slice(int(down[0]), int(down[-1]) + 1), slice(int(across[0]), int(across[-1]) + 1)
        return window, self._logits(place, (down + 0.5) / size[0], (across + 0.5) / size[1]) > 0

    def whole(self, place: int, size: tuple[int, int]) -> np.ndarray:
        pixels, (window, inside) = np.zeros(size, bool), self.within_box(place, size)
        pixels[window] = inside
        return pixels

    def fits(self, objects: Objects) -> np.ndarray:
        """Each mask's IoU with each object of its class. With a crowd, the share of it that lies within."""
        fits = np.zeros((len(self._rows), len(objects)))
        shapes: Sequence[Any] = [box.shape for box in objects]
        near = overlaps(self._rows, np.array([box[:4] for box in objects]).reshape(-1, 4)) > 0
        near &= (self._rows[:, LABEL, None] == [box.label for box in objects]) & (self._rows[:, SCORE, None] > 0)
        truth = {column: shapes[column].pixels() for column in np.flatnonzero(near.any(0)).tolist() if shapes[column]}
        areas = {column: int(np.count_nonzero(each)) for column, each in truth.items()}
        for place in np.flatnonzero(near.any(1)).tolist():
            made: dict[tuple[int, int], tuple[Window, np.ndarray]] = {}
            for column in np.flatnonzero(near[place]).tolist():
                if column not in truth:  # it has only a box, and excuses any mask there
                    fits[place, column] = overlaps(self._rows[place, None], np.array([objects[column][:4]]))[0, 0]
                    continue
                if (size := truth[column].shape) not in made:
                    made[size] = self.within_box(place, size)
                window, ours = made[size]
                shared, own = (int(np.count_nonzero(each)) for each in (ours & truth[column][window], ours))
                fits[place, column] = shared / max(own if objects[column].crowd else own + areas[column] - shared, 1)
        return fits

    def sketches(self) -> np.ndarray:
        """Each mask's logits on a coarse grid over its box, for comparing it with another model's."""
        grid, count = (np.arange(_SKETCH_SIDE) + 0.5) / _SKETCH_SIDE, (self._rows[:, SCORE] > _LEAST_SKETCHED).sum()
        left, top, right, bottom = self._rows[:count, :4, None].transpose(1, 0, 2)
        cells = self._cells(top + grid * (bottom - top), left + grid * (right - left))
        maps = np.tensordot(self._coefficients[:count], self._prototypes, 1)
        sketches = np.zeros((len(self._rows), _SKETCH_SIDE, _SKETCH_SIDE), np.int8)
        sketches[:count] = (_SKETCH_LEVELS * _sampled(maps, *cells)).round().clip(-127, 127)
        return sketches

    def _logits(self, place: int, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """At these shares of the image."""
        rows, columns = self._cells(down, across)
        top, left = int(rows[0]), int(columns[0])
        near = self._prototypes[:, top : int(rows[-1]) + 2, left : int(columns[-1]) + 2]
        part = np.einsum("c,chw->hw", self._coefficients[place], near)
        return _blend(rows - top, len(part)) @ part @ _blend(columns - left, part.shape[1]).T

    def _cells(self, down: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shown, (_, height, width) = self._shown, self._prototypes.shape
        rows = (down - shown.top) / (shown.bottom - shown.top) * height - 0.5
        columns = (across - shown.left) / (shown.right - shown.left) * width - 0.5
        return rows.clip(0, height - 1), columns.clip(0, width - 1)


def _blend(positions: np.ndarray, count: int) -> np.ndarray:
    """The matrix that interpolates that many values at these positions."""
    return (1 - np.abs(positions[..., None].astype(np.float32) - np.arange(count, dtype=np.float32))).clip(0)


def _sampled(maps: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each map at its own rows and columns."""
    return _blend(rows, maps.shape[1]) @ maps @ _blend(columns, maps.shape[2]).transpose(0, 2, 1)


class MaskPrecision(ShapePrecision):
    def likeness(self, before: np.ndarray, after: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """The IoU of two sketches, on a finer grid over both boxes."""
        likeness = super().likeness(before, after, ours, theirs)
        sketched = np.minimum(before["rows"][ours, SCORE], after["rows"][theirs, SCORE]) > _LEAST_SKETCHED
        ours, theirs = ours[sketched], theirs[sketched]
        boxes = before["rows"][ours, :4], after["rows"][theirs, :4]
        near, far = np.minimum(*boxes)[:, :2, None], np.maximum(*boxes)[:, 2:, None]
        grid = near + (far - near) * (np.arange(2 * _SKETCH_SIDE) + 0.5) / (2 * _SKETCH_SIDE)

        def pixels(sketches: np.ndarray, box: np.ndarray) -> np.ndarray:
            shares = (grid - box[:, :2, None]) / (box[:, 2:] - box[:, :2] + 1e-9)[..., None]
            inside, cells = np.abs(shares - 0.5) <= 0.5, (shares * _SKETCH_SIDE - 0.5).clip(0, _SKETCH_SIDE - 1)
            return (_sampled(sketches, cells[:, 1], cells[:, 0]) > 0) & inside[:, 1, :, None] & inside[:, 0, None]

        first, second = pixels(before["shapes"][ours], boxes[0]), pixels(after["shapes"][theirs], boxes[1])
        likeness[sketched] = ((first & second).sum((1, 2)) + 1e-9) / ((first | second).sum((1, 2)) + 1e-9)
        return likeness
