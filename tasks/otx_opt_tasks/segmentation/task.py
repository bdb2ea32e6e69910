"""The task. torch is imported only where it is needed, so that `evaluate` and `predict` start quickly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from pydantic import Field

from otx_opt import (
    DataFolder,
    DatasetEntity,
    InputError,
    LabelSchemaEntity,
    Metric,
    Options,
    Outputs,
    Region,
    holds_only_images,
    model_api_labels,
    read_unlabelled,
    some_of,
)
from otx_opt_tasks.common import labelme
from otx_opt_tasks.common.task import BuiltInTask
from otx_opt_tasks.segmentation import datasets, metrics
from otx_opt_tasks.segmentation.masks import Mask, resampled

if TYPE_CHECKING:
    from torch import Tensor, nn

    from otx_opt import Description, Network
    from otx_opt_tasks.common.families import Loader


class SegmentationOptions(Options):
    ignore_value: int | None = Field(None, ge=0)
    """A mask value that is neither trained on nor scored, beside 255 and classes named void or unlabelled."""


class SegmentationTask(BuiltInTask):
    """Semantic segmentation, scored by mIoU."""

    name = "segmentation"
    domain = "SEGMENTATION"
    own_models = r"^smp:|^torchvision:(fcn|deeplabv3|lraspp)_|models\.segmentation|segmentation_models|ForSemanticSeg"
    options = SegmentationOptions
    needs_whole_image = True
    smallest_crop = 0.6  # a segmenter knows its classes at the sizes that they have
    features = ("training", "sparsification", "checkpoints", "logging")
    dataset_layouts = ("index masks", "palette masks", "colour masks", "LabelMe")
    export_formats = ("openvino", "onnx", "torchscript", "torch_export")

    @classmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        if holds_only_images(source):
            return read_unlabelled(Path(source), labels)
        return datasets.read(source, labels)

    @classmethod
    def recognizes_data(cls, folder: DataFolder) -> bool:
        return bool(folder.masks and folder.images) or labelme.has_polygons(folder)

    @classmethod
    def configure(cls, dataset: DatasetEntity, options: SegmentationOptions) -> DatasetEntity:
        return datasets.configured(dataset, options.ignore_value)

    @classmethod
    def match_labels(cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
        return datasets.in_model_order(dataset, known, classes)

    @classmethod
    def own_target(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> Mask:
        return Mask.holding(outputs[0][0].argmax(0))

    def target_in(self, target: Mask, region: Region) -> Mask:
        return replace(target, region=region)

    @classmethod
    def loader(cls) -> Loader:
        from otx_opt_tasks.segmentation.models import LOADER

        return LOADER

    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        segmenter: Any = super().rebuild_module(architecture, own_model)
        segmenter.activation = architecture.get("activation")
        return segmenter

    def count_classes(self, network: Network) -> int:
        from otx_opt_tasks.segmentation.models import undo_own_activation

        if len(shape := network.output_shape()) != 4:
            raise InputError(
                f"The model's output has the shape {shape}. A segmenter gives (1, classes, H, W). "
                "The task `generic` takes any outputs."
            )
        undo_own_activation(network)
        return shape[1]

    def as_given(self, network: Network, raw: Tensor) -> tuple[Tensor, ...]:
        from otx_opt_tasks.common.activations import with_activation

        return (with_activation(network, raw[:, 1:] if network.architecture["is_single"] else raw),)

    def from_given(self, network: Network, outputs: Sequence[Tensor]) -> Tensor:
        from torch.nn.functional import pad

        from otx_opt_tasks.common.activations import without_activation

        logits = without_activation(network, outputs[0])
        logits = logits.reshape(len(logits), -1, *logits.shape[-2:])
        return pad(logits, (0, 0, 0, 0, 1, 0)) if network.architecture["is_single"] else logits

    def loss(self, network: Network, outputs: Tensor, targets: Sequence[Mask]) -> Tensor:
        from otx_opt_tasks.segmentation.losses import label_loss

        return label_loss(outputs, targets)

    def distillation_loss(self, network: Network, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        from otx_opt_tasks.segmentation.losses import distillation_loss

        return distillation_loss(outputs, teacher, temperature)

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        return [metrics.MeanIoU(), metrics.MeanDice()]

    @classmethod
    def without_padding(cls, outputs: Outputs, description: Description, shown: Region) -> Outputs:
        def kept(length: int, start: float, end: float) -> slice:
            first, last = (round((edge - start) / (end - start) * length) for edge in (0, 1))
            return slice(min(first, length - 1), max(last, first + 1))

        height, width = outputs[0].shape[2:]
        return (outputs[0][..., kept(height, shown.top, shown.bottom), kept(width, shown.left, shown.right)],)

    @classmethod
    def summarize(cls, outputs: Iterable[Outputs], targets: Sequence[Mask], description: Description) -> np.ndarray:
        return metrics.summarize((each[0][0] for each in outputs), targets, len(description.label_schema.labels))

    @classmethod
    def model_info(cls, description: Description) -> dict[str, str]:
        # Model API takes the first class for the background, and counts its labels from the second.
        return {"model_type": "Segmentation"} | model_api_labels(description.label_schema.names[1:])

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        names = description.label_schema.names
        mask = resampled(outputs[0][0].argmax(0), size[::-1]).astype(np.uint8 if len(names) <= 256 else np.uint16)
        shares = np.bincount(mask.ravel()) / mask.size
        return {
            "classes": {names[each]: float(shares[each]) for each in np.argsort(-shares) if shares[each]},
            "mask": mask,
        }

    @classmethod
    def script_decoding(cls, description: Description) -> str:
        return """
            classes, (left, top, width, height) = outputs[0][0].argmax(0), boxed
            down = (top + (np.arange(image.height) + 0.5) / image.height * height) * classes.shape[0]
            across = (left + (np.arange(image.width) + 0.5) / image.width * width) * classes.shape[1]
            mask = classes[down.astype(int)][:, across.astype(int)]  # the class of each of the image's pixels
            return {"classes": {NAMES[each]: float((mask == each).mean()) for each in np.unique(mask)}}
        """

    @classmethod
    def caption(cls, prediction: dict[str, Any]) -> str:
        return some_of((f"{name} {share:.1%}" for name, share in prediction["classes"].items()), 5)

    @classmethod
    def draw(cls, image: Image.Image, prediction: dict[str, Any], description: Description) -> Image.Image:
        schema = description.label_schema
        colors = np.array([schema.color(index) for index in range(len(schema.labels))], np.uint8)
        return Image.blend(image, Image.fromarray(colors[prediction["mask"]]), 0.5)
