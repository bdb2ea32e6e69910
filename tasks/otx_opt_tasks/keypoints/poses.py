"""The keypoints of labelled objects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from otx_opt import Region
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

# The usual share of its box that an object covers, where labels give no area.
FILLED_SHARE = 0.53
_OTHER_SIDE = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Pose:
    points: tuple[tuple[float, ...], ...]
    """Each has x and y as shares of the image, and is labelled if its third value is above 0."""
    area: float
    """As a share of the image's."""
    aspect: float
    """The image's width over its height."""
    mirror: tuple[int, ...] = ()
    """The keypoint that each becomes in a mirrored image, if that is another."""
    is_group: bool = False

    @classmethod
    def of(cls, points: np.ndarray, area: float, size: tuple[int, int], **more: Any) -> Self:
        if not np.isfinite(points).all():
            raise ValueError("a keypoint is not a number")
        if points.shape[1] == 2:
            points = np.column_stack([points, (points > 0).any(1) & (points >= 0).all(1)])
        return cls(tuple(map(tuple, points.tolist())), area, size[0] / size[1], **more)

    def seen_in(self, region: Region) -> Self:
        points, sides = np.array(self.points), (region.right - region.left, region.bottom - region.top)
        points[:, :2] = (points[:, :2] - region[:2]) / sides
        points[:, 2] *= (np.abs(points[:, :2] - 0.5) <= 0.5).all(1)
        if region.mirrored:
            points = (points * (-1, 1, 1) + (1, 0, 0))[list(self.mirror) or slice(None)]
        return replace(self, points=tuple(map(tuple, points.tolist())), area=self.area / (sides[0] * sides[1]))


class PoseReader(ShapeReader):
    noun, coco_key, torch_key, takes_poses = "keypoints", "keypoints", "keypoints", True

    def from_coco(self, record: dict[str, Any], category: dict[str, Any], size: tuple[int, int]) -> Pose | None:
        if not (given := record.get("keypoints")):
            return None
        points, names = (
            np.array(given, float).reshape(-1, 3) / (*size, 1),
            list(map(str, category.get("keypoints", ()))),
        )
        area = float(record.get("area") or FILLED_SHARE * record["bbox"][2] * record["bbox"][3]) / (size[0] * size[1])
        others = [re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], name) for name in names]
        mirror = tuple(map(names.index, others)) if sorted(others) == sorted(names) else ()
        return Pose.of(
            points, area, size, mirror=mirror * (len(mirror) == len(points)), is_group=bool(record["iscrowd"])
        )

    def from_yolo(self, values: Sequence[float], config: dict[str, Any], size: tuple[int, int]) -> Pose | None:
        box, rest = values[:4], np.array(values[4:])
        has_visibility = len(rest) % 3 == 0 and np.isin(rest[2::3], (0, 1, 2)).all()
        count, depth = config.get("kpt_shape") or (len(rest) // (depth := 3 if has_visibility else 2), depth)
        if depth not in (2, 3) or count * depth != len(rest):
            raise ValueError(f"it has {len(rest)} numbers after its box, and kpt_shape is [{count}, {depth}]")
        if (mirror := tuple(config.get("flip_idx") or ())) and sorted(mirror) != list(range(count)):
            raise ValueError(f"flip_idx does not name each of its {count} keypoints once")
        return Pose.of(rest.reshape(count, depth), FILLED_SHARE * box[2] * box[3], size, mirror=mirror)

    def from_tensor(self, values: Any, box: Sequence[float], size: tuple[int, int]) -> Pose | None:
        points = np.asarray(values, float)
        area = FILLED_SHARE * (box[2] - box[0]) * (box[3] - box[1])
        return Pose.of(points / (*size, 1)[: points.shape[1]], area, size)

    def counts(self, shape: Pose | None) -> bool:
        return shape is not None and any(point[2] > 0 for point in shape.points)
