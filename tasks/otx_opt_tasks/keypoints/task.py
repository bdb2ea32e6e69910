"""The task. It is detection, with keypoints in place of boxes wherever a model is scored or shown."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw

from otx_opt import LabelSchemaEntity, Metric, Outputs, Region
from otx_opt_tasks.detection.boxes import Objects, areas
from otx_opt_tasks.detection.metrics import LOOSE_THRESHOLDS, STRICT_THRESHOLDS
from otx_opt_tasks.detection.shape_metrics import with_shapes
from otx_opt_tasks.detection.shape_task import ShapeTask
from otx_opt_tasks.detection.task import detections_in
from otx_opt_tasks.keypoints.poses import FILLED_SHARE, Pose, PoseReader
from otx_opt_tasks.keypoints.similarity import VISIBLE, PosePrecision, fits_of

if TYPE_CHECKING:
    from otx_opt import Description

# Chains of COCO's 17 keypoints: the face, the arms, the legs and the trunk's sides.
_PERSON_POINTS, _LIMBS = 17, ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


class KeypointsTask(ShapeTask):
    """Keypoints of each object, such as human poses, scored by COCO's OKS mAP."""

    name = kind = "keypoints"
    domain = "KEYPOINT_DETECTION"
    output_names = ("boxes", "labels", "keypoints")
    shapes = PoseReader()
    script_shapes = """\
            for each, i in zip(found, kept):
                places = (outputs[2][0, i, :, :2] / STEPS["input_size"][::-1] - (left, top)) / (width, height)
                each["keypoints"] = np.column_stack([places * image.size, outputs[2][0, i, :, 2]]).round(2).tolist()"""

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        return [PosePrecision("OKS_mAP", STRICT_THRESHOLDS), PosePrecision("OKS_mAP50", LOOSE_THRESHOLDS)]

    @classmethod
    def without_padding(cls, outputs: Outputs, description: Description, shown: Region) -> Outputs:
        height, width = description.preprocessing.input_size
        gain, offset = (
            (shown.right - shown.left, shown.bottom - shown.top, 1),
            (shown.left * width, shown.top * height, 0),
        )
        return *super().without_padding(outputs[:2], description, shown), outputs[2] * gain + offset

    @classmethod
    def shapes_in(
        cls, outputs: Outputs, description: Description, size: tuple[int, int], places: np.ndarray
    ) -> list[Pose]:
        points, boxes = _points_in(outputs, description), detections_in(outputs, description)
        points[..., 2] = points[..., 2] >= np.minimum(points[..., 2].max(1, keepdims=True), VISIBLE)
        return [Pose.of(points[place], FILLED_SHARE * float(areas(boxes[place])), size) for place in places]

    @classmethod
    def summary(cls, outputs: Outputs, objects: Objects, description: Description) -> np.ndarray:
        rows, points = detections_in(outputs, description), _points_in(outputs, description)
        return with_shapes(rows, fits_of(rows, points, objects), objects, points)

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        """A keypoint is x, y and its chance to be visible."""
        found = super().decode(outputs, description, size)
        for each, points in zip(found["objects"], _points_in(outputs, description), strict=False):
            each["keypoints"] = (points * (*size, 1)).round(2).tolist()
        return found

    @classmethod
    def draw(cls, image: Image.Image, prediction: dict[str, Any], description: Description) -> Image.Image:
        drawn = super().draw(image, prediction, description)
        pen, unit = ImageDraw.Draw(drawn), max(round(max(image.size) / 320), 1)
        for found in prediction["objects"]:
            seen = {place: (x, y) for place, (x, y, chance) in enumerate(found["keypoints"]) if chance >= VISIBLE}
            for limb in _LIMBS if len(found["keypoints"]) == _PERSON_POINTS else ():
                for ends in itertools.pairwise(limb):
                    if seen.keys() >= {*ends}:
                        pen.line([seen[end] for end in ends], "white", unit)
            for place, point in seen.items():
                pen.circle(point, 1.5 * unit, LabelSchemaEntity.hue(place), "black")
        return drawn


def _points_in(outputs: Outputs, description: Description) -> np.ndarray:
    """With x and y as shares of the image."""
    height, width = description.preprocessing.input_size
    return (outputs[2][0] / (width, height, 1)).astype(np.float32)
