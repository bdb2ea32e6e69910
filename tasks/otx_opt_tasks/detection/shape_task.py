"""Detection, with a shape in place of each box wherever a model is scored or shown."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from otx_opt import Outputs
from otx_opt_tasks.detection.boxes import Objects
from otx_opt_tasks.detection.task import DetectionTask

if TYPE_CHECKING:
    from otx_opt import Description


class ShapeTask(DetectionTask):
    dataset_layouts: ClassVar[tuple[str, ...]] = ("COCO", "YOLO")

    @classmethod
    @abstractmethod
    def summary(cls, outputs: Outputs, objects: Objects, description: Description) -> np.ndarray:
        """One image's row for the metrics."""

    @classmethod
    def summarize(cls, outputs: Iterable[Outputs], targets: Sequence[Objects], description: Description) -> np.ndarray:
        return np.stack(
            [cls.summary(own, objects, description) for own, objects in zip(outputs, targets, strict=False)]
        )

    @classmethod
    def model_info(cls, description: Description) -> dict[str, str]:
        """Model API has no wrapper for these outputs."""
        return {}
