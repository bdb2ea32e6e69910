"""The task. torch is imported only where it is needed, so that `evaluate` and `predict` start quickly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from otx_opt import (
    DataFolder,
    DatasetEntity,
    LabelSchemaEntity,
    Metric,
    Outputs,
    Region,
    holds_only_images,
    read_unlabelled,
    some_of,
)
from otx_opt_tasks.common.task import BuiltInTask
from otx_opt_tasks.detection import datasets
from otx_opt_tasks.detection.agreement import DOUBTFUL_SCORE, SURE_SCORE, Agreement
from otx_opt_tasks.detection.boxes import LABEL, SCORE, Box, Objects, Shape, areas, seen_in
from otx_opt_tasks.detection.datasets.shapes import ShapeReader
from otx_opt_tasks.detection.metrics import MAP, MAP50, best_threshold

if TYPE_CHECKING:
    import openvino as ov
    from torch import Tensor

    from otx_opt import Description, Network
    from otx_opt_tasks.common.families import Loader


class DetectionTask(BuiltInTask):
    """Object detection, scored by COCO's mAP."""

    name = "detection"
    kind: ClassVar[str] = "detection"
    """Of its models and labels. A plugin that extends a built-in task keeps this."""
    script_shapes = ""
    """Lines of predict.py that add to each object that is `found`."""
    shapes: ClassVar[ShapeReader | None] = None
    domain = "DETECTION"
    own_models = r"^torchvision:(fcos|retinanet|ssd|fasterrcnn)|^torchvision\.models\.detection|ForObjectDetection"
    output_names: ClassVar[tuple[str, ...]] = ("boxes", "labels")
    needs_whole_image = True
    smallest_crop = 0.6  # a detector knows its objects at the sizes that they have
    takes_any_shape = False
    takes_batches = True
    features = ("training", "sparsification", "checkpoints", "logging")
    dataset_layouts: ClassVar[tuple[str, ...]] = ("COCO", "Pascal VOC", "YOLO", "LabelMe", "CSV")
    export_formats = ("openvino", "onnx", "torchscript", "torch_export")

    @classmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        if holds_only_images(source):
            return read_unlabelled(Path(source), labels)
        return datasets.read(source, labels, cls.shapes)

    @classmethod
    def recognizes_data(cls, folder: DataFolder) -> bool:
        return bool(datasets.layouts_in(folder))

    @classmethod
    def match_labels(cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
        return datasets.in_model_order(dataset, known, classes)

    def target_in(self, target: Objects, region: Region) -> Objects:
        return seen_in(target, region)

    def classes_in(self, target: Objects) -> set[int]:
        return {box.label for box in target}

    @classmethod
    def own_target(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> Objects:
        """What the original is sure of must be found. What it doubts may be found or not."""
        rows = detections_in(outputs, description)
        places = np.flatnonzero((rows[:, SCORE] > DOUBTFUL_SCORE) & (areas(rows) > 0))
        shapes = cls.shapes_in(outputs, description, size, places)
        return tuple(
            Box(left, top, right, bottom, int(label), score < SURE_SCORE, shape)
            for (left, top, right, bottom, score, label), shape in zip(rows[places].tolist(), shapes, strict=True)
        )

    @classmethod
    def shapes_in(
        cls, outputs: Outputs, description: Description, size: tuple[int, int], places: np.ndarray
    ) -> Sequence[Shape | None]:
        """Of the detections at these places."""
        return [None] * len(places)

    @classmethod
    def loader(cls) -> Loader:
        from otx_opt_tasks.detection.models import loader_for

        return loader_for(cls.kind)

    def count_classes(self, network: Network) -> int:
        return _detector(network).count_classes(network)

    def finish(self, network: Network, raw: Any) -> list[ov.Output]:
        return network.continued(raw, partial(self.finish_tensors, network))

    def finish_tensors(self, network: Network, raw: Any) -> tuple[Tensor, ...]:
        return _detector(network).detections(raw, network.preprocessing.input_size)

    def as_given(self, network: Network, raw: Any) -> tuple[Tensor, ...]:
        return _detector(network).as_given(raw, network)

    def from_given(self, network: Network, outputs: Sequence[Tensor]) -> Any:
        return _detector(network).from_given(outputs, network)

    def loss(self, network: Network, outputs: Any, targets: Sequence[Objects]) -> Tensor:
        return _detector(network).loss(outputs, targets, network)

    def distillation_loss(self, network: Network, outputs: Any, teacher: Any, temperature: float) -> Tensor:
        return _detector(network).distillation_loss(outputs, teacher, network)

    def perturbed(self, network: Network, raw: Any, noise: Any) -> Any:
        own = getattr(network.module, "perturbed", None)
        return own(raw, noise) if own else super().perturbed(network, raw, noise)

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        return [MAP, MAP50]

    @classmethod
    def metric_without_labels(cls, label_schema: LabelSchemaEntity) -> Metric:
        precision: Any = cls.metrics(label_schema)[0]
        return Agreement(precision)

    @classmethod
    def without_padding(cls, outputs: Outputs, description: Description, shown: Region) -> Outputs:
        (height, width), boxes = description.preprocessing.input_size, np.array(outputs[0])
        boxes[..., :4] *= (shown.right - shown.left, shown.bottom - shown.top) * 2
        boxes[..., :4] += (shown.left * width, shown.top * height) * 2
        return boxes, *outputs[1:]

    @classmethod
    def summarize(cls, outputs: Iterable[Outputs], targets: Sequence[Any], description: Description) -> np.ndarray:
        return np.stack([detections_in(each, description) for each in outputs])

    @classmethod
    def tune(cls, outputs: np.ndarray, targets: Sequence[Objects]) -> dict[str, float]:
        return {"confidence_threshold": best_threshold(outputs["rows"] if outputs.dtype.names else outputs, targets)}

    @classmethod
    def model_info(cls, description: Description) -> dict[str, str]:
        return {"model_type": "ssd"} | {key: str(value) for key, value in description.settings.items()}

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        rows, names = detections_in(outputs, description), description.label_schema.names
        return {
            "objects": [
                {
                    "label": names[int(row[LABEL])],
                    "score": float(row[SCORE]),
                    "box": (row[:4] * (size * 2)).round(1).tolist(),
                }
                for row in rows[rows[:, SCORE] > description.settings["confidence_threshold"]]
            ]
        }

    @classmethod
    def script_decoding(cls, description: Description) -> str:
        return (
            """
            rows, labels, (left, top, width, height) = outputs[0][0], outputs[1][0], boxed
            shares = (rows[:, :4] / (STEPS["input_size"][::-1] * 2) - (left, top) * 2) / ((width, height) * 2)
            boxes = (shares.clip(0, 1) * (image.size * 2)).round(1).tolist()
            kept = np.flatnonzero(rows[:, 4] > INFO["settings"]["confidence_threshold"])
            found = [{"label": NAMES[labels[i]], "score": float(rows[i, 4]), "box": boxes[i]} for i in kept]
        """.rstrip(" ")
            + cls.script_shapes
            + """
            return {"objects": found}
        """
        )

    @classmethod
    def caption(cls, prediction: dict[str, Any]) -> str:
        counts = Counter(each["label"] for each in prediction["objects"])
        return some_of(f"{count} {label}" for label, count in counts.most_common()) or "no objects"

    @classmethod
    def draw(cls, image: Image.Image, prediction: dict[str, Any], description: Description) -> Image.Image:
        drawn, schema, unit = image.copy(), description.label_schema, max(round(max(image.size) / 320), 1)
        pen, font = ImageDraw.Draw(drawn), ImageFont.load_default(8 * unit)
        for found in reversed(prediction["objects"]):
            color, text = schema.color(schema.names.index(found["label"])), f"{found['label']} {found['score']:.2f}"
            pen.rectangle(found["box"], outline=color, width=unit)
            pen.rectangle(pen.textbbox(found["box"][:2], text, font), fill=color)
            pen.text(found["box"][:2], text, "black", font)
        return drawn


def _detector(network: Network) -> Any:
    from otx_opt_tasks.detection.models import detector_of

    return detector_of(network)


def detections_in(outputs: Outputs, description: Description) -> np.ndarray:
    """From `boxes` and `labels`, which come best first."""
    height, width = description.preprocessing.input_size
    rows = np.column_stack([outputs[0][0] / (width, height, width, height, 1), outputs[1][0]]).astype(np.float32)
    rows[:, :4] = rows[:, :4].clip(0, 1)
    rows[:, 2:4] = np.maximum(rows[:, 2:4], rows[:, :2])
    return rows
