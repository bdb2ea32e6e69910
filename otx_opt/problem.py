"""What a task plugin knows: its kind of model, data and score. It knows nothing about compression."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.labels import LabelSchemaEntity

if TYPE_CHECKING:
    from torch import Tensor, nn

    from otx_opt.entities.environment import ModelTemplate
    from otx_opt.network.network import Network


@dataclass(frozen=True)
class Deviation:
    """How far a candidate's outputs lie from the original's, in points."""

    distance: float
    """Smooth, so steady on few images, and roughly proportional to the drop."""
    distance_error: float
    """The standard error of `distance` over images."""
    implied_drop: float
    """The drop that the changed answers would cause if the original's confidence is right."""


class Metric(ABC):
    """Scores a model's outputs, given as one row per image."""

    name: ClassVar[str]

    @abstractmethod
    def score(self, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        """0-100."""

    @abstractmethod
    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> float:
        """The standard error of the difference in score, paired by image."""

    @abstractmethod
    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> Deviation:
        """Targets may calibrate the original's confidence. They must not judge `outputs`."""

    @abstractmethod
    def class_scores(self, outputs: np.ndarray, targets: Sequence[Any]) -> dict[int, tuple[int, float]]:
        """The number of images and the score of each class that has images."""

    @abstractmethod
    def check_baseline(self, outputs: np.ndarray, targets: Sequence[Any], labels: Sequence[str]) -> None:
        """Raises `InputError` if these outputs show that the labels or the preprocessing are wrong."""


class Problem(ABC):
    name: ClassVar[str]
    metric: ClassVar[Metric]
    output_name: ClassVar[str]
    model_info: ClassVar[dict[str, str]]
    """The task's keys for OpenVINO Model API. Labels and preprocessing are added to them."""

    @classmethod
    @abstractmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        """Reads a folder, or a mapping from split names to torch datasets."""

    @classmethod
    @abstractmethod
    def match_labels(
        cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, output_shape: Sequence[int]
    ) -> DatasetEntity:
        """The dataset with its classes in the model's order. `known` holds the model's own names, if any."""

    @classmethod
    def known_models(cls) -> list[str]:
        """The specs that name a library's model, and so are safe to take from a stranger. The service takes these."""
        return []

    @abstractmethod
    def load_network(self, template: ModelTemplate, new_head: int | None = None) -> Network:
        """Builds the trained model. With `new_head`, it is about to be trained for that many classes."""

    @abstractmethod
    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        """An untrained module from `Network.architecture`, which is data and must never be run as code.

        A model that is the user's own code arrives as `own_model`.
        """

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor: ...

    @classmethod
    @abstractmethod
    def decode(cls, output: np.ndarray, label_schema: LabelSchemaEntity) -> dict[str, Any]:
        """One image's prediction, as `otx-opt predict` prints it."""
