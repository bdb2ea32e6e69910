"""The masks of labelled objects, run-length encoded as COCO has them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from otx_opt import Region
from otx_opt_tasks.detection.datasets.shapes import ShapeReader
from otx_opt_tasks.segmentation.masks import resampled, shown_part

# Masks are compared pixel by pixel. A model's are far coarser than this.
_LONGEST_SIDE = 1024


def scoring_size(size: tuple[int, int]) -> tuple[int, int]:
    """The height and width at which masks are compared, for an image of this width and height."""
    height, width = (math.ceil(side / max(max(size) / _LONGEST_SIDE, 1)) for side in size[::-1])
    return height, width


def _codec() -> Any:
    from faster_coco_eval.core import mask

    return mask


@dataclass(frozen=True)
class Outline:
    size: tuple[int, int]
    """Height and width."""
    runs: bytes
    region: Region = Region()  # noqa: RUF009

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        size = scoring_size(pixels.shape[::-1])
        return cls(size, _codec().encode(np.asfortranarray(resampled(pixels, size), np.uint8))["counts"])

    @classmethod
    def around(cls, polygons: Sequence[np.ndarray], size: tuple[int, int]) -> Self:
        """Their corners are shares of an image of this width and height."""
        height, width = scoring_size(size)
        parts = _codec().frPyObjects([(each * (width, height)).ravel().tolist() for each in polygons], height, width)
        return cls((height, width), _codec().merge(parts)["counts"])

    def pixels(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """Of the region, at this height and width or else at its own."""
        stored = _codec().decode({"size": list(self.size), "counts": self.runs}).astype(bool)
        return resampled(stored, size, self.region) & shown_part(size, self.region) if size else stored

    def seen_in(self, region: Region) -> Self:
        return replace(self, region=region)


class OutlineReader(ShapeReader):
    noun, coco_key, torch_key = "masks", "segmentation", "masks"

    def from_coco(self, record: dict[str, Any], category: dict[str, Any], size: tuple[int, int]) -> Outline | None:
        if not (given := record.get("segmentation")):
            return None
        if isinstance(given, dict):
            return _from_runs(given)
        parts = [np.array(each, float).reshape(-1, 2) / size for each in (given if np.ndim(given[0]) else [given])]
        return _from_polygons(parts, size)

    def from_yolo(self, values: Sequence[float], config: dict[str, Any], size: tuple[int, int]) -> Outline | None:
        return _from_polygons([np.reshape(values, (-1, 2))], size)

    def from_tensor(self, values: Any, box: Sequence[float], size: tuple[int, int]) -> Outline | None:
        return Outline.of(np.asarray(values) > 0)


def _from_polygons(polygons: Sequence[np.ndarray], size: tuple[int, int]) -> Outline | None:
    if not all((np.abs(each) < 10).all() for each in polygons):
        raise ValueError("a polygon lies far outside its image")
    closed = [each for each in polygons if len(each) >= 3]
    return Outline.around(closed, size) if closed else None


def _from_runs(given: dict[str, Any]) -> Outline:
    (height, width), runs = map(int, given["size"]), given["counts"]
    if not 0 < height * width <= 2**28 or min(height, width) < 1:
        raise ValueError(f"its size is {height}x{width}")
    if isinstance(runs, list):
        if min(runs) < 0 or sum(runs) != height * width:
            raise ValueError(f"its counts do not add up to {height}x{width} pixels")
        return Outline.of(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T)
    try:
        return Outline.of(Outline((height, width), runs.encode("ascii")).pixels())
    except RuntimeError as error:
        raise ValueError(f"its counts are not those of {height}x{width} pixels") from error
