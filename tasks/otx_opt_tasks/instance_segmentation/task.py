"""The task. It is detection, with masks in place of boxes wherever a model is scored or shown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from otx_opt import LabelSchemaEntity, Metric, Outputs, Region
from otx_opt_tasks.detection.boxes import Objects
from otx_opt_tasks.detection.metrics import LOOSE_THRESHOLDS, STRICT_THRESHOLDS
from otx_opt_tasks.detection.shape_metrics import with_shapes
from otx_opt_tasks.detection.shape_task import ShapeTask
from otx_opt_tasks.detection.task import detections_in
from otx_opt_tasks.instance_segmentation.masks import MaskPrecision, Masks
from otx_opt_tasks.instance_segmentation.outlines import Outline, OutlineReader, scoring_size

if TYPE_CHECKING:
    from otx_opt import Description


class InstanceSegmentationTask(ShapeTask):
    """Instance segmentation, scored by COCO's mask mAP."""

    name = kind = "instance_segmentation"
    domain = "INSTANCE_SEGMENTATION"
    dataset_layouts = ("COCO", "YOLO", "LabelMe")
    output_names = ("boxes", "labels", "coefficients", "prototypes")
    shapes = OutlineReader()
    script_shapes = """\
            cells, columns = outputs[3].shape[2:]
            shown = left * columns, top * cells, (left + width) * columns, (top + height) * cells
            for each, i in zip(found, kept):
                logits = Image.fromarray(np.tensordot(outputs[2][0, i], outputs[3][0], 1))
                inside = np.asarray(logits.resize(image.size, Image.Resampling.BILINEAR, shown).crop(boxes[i])) > 0
                each["area"] = int(inside.sum())  # `inside` is the mask within the box"""

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        return [MaskPrecision("mask_mAP", STRICT_THRESHOLDS), MaskPrecision("mask_mAP50", LOOSE_THRESHOLDS)]

    @classmethod
    def without_padding(cls, outputs: Outputs, description: Description, shown: Region) -> Outputs:
        return *super().without_padding(outputs, description, shown), np.array(shown[:4])

    @classmethod
    def shapes_in(
        cls, outputs: Outputs, description: Description, size: tuple[int, int], places: np.ndarray
    ) -> list[Outline]:
        masks = Masks(outputs, detections_in(outputs, description))
        return [Outline.of(masks.whole(place, scoring_size(size))) for place in places]

    @classmethod
    def summary(cls, outputs: Outputs, objects: Objects, description: Description) -> np.ndarray:
        masks = Masks(outputs, rows := detections_in(outputs, description))
        return with_shapes(rows, masks.fits(objects), objects, masks.sketches())

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        """In `mask`, a pixel has the number of its object, counted from 1. The surer one lies on top."""
        found, masks = super().decode(outputs, description, size), Masks(outputs, detections_in(outputs, description))
        numbers = np.zeros(size[::-1], np.uint16 if len(found["objects"]) > 255 else np.uint8)
        for place, each in reversed(list(enumerate(found["objects"]))):
            window, inside = masks.within_box(place, size[::-1])
            numbers[window][inside], each["area"] = place + 1, int(inside.sum())
        return found | {"mask": numbers}

    @classmethod
    def draw(cls, image: Image.Image, prediction: dict[str, Any], description: Description) -> Image.Image:
        schema, mask = description.label_schema, prediction["mask"]
        colors = [schema.color(schema.names.index(each["label"])) for each in prediction["objects"]]
        paint = Image.fromarray(np.array([(0, 0, 0), *colors], np.uint8)[mask])
        tinted = Image.composite(paint, image, Image.fromarray((mask > 0) * np.uint8(128)))
        return super().draw(tinted, prediction, description)
