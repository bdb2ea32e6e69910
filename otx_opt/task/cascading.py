"""What a task must say for a small model to answer its easy images."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Backbone:
    """A small pretrained model that a cascade may borrow."""

    label: str
    """Begins the names of its candidates."""
    spec: str
    """As `Problem.load_network` takes it."""
    sides: tuple[int, ...]
    """The input heights worth trying, in rising order."""
    first_side: int
    multiply_adds: float
    """At `first_side`, so that one that is too large for a job is not even downloaded."""
    quantize: bool
    """False if INT8 costs it much accuracy and saves it little time."""
    learning_rate: float | None
    """None if it is too slow to train on a CPU."""


class Cascading(ABC):
    """For a task whose file has one output, a row of scores for each image, which `summarize` leaves as it is."""

    backbones: Sequence[Backbone] = ()
    """In the order to try them."""

    @abstractmethod
    def confidence(self, scores: Tensor) -> Tensor:
        """A value for each image, higher where the answer is surer. It is exported into the file."""

    @abstractmethod
    def matching_gain(self, scores: np.ndarray, original: np.ndarray) -> float:
        """The factor that makes a model's scores mean what the original's do."""

    @abstractmethod
    def head_targets(self, teacher: Tensor, targets: Sequence[Any]) -> Tensor:
        """The scores that a borrowed backbone's last layer is fitted to, from the original's raw outputs and labels."""
