"""What a job needs from the runtime that its models are judged in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import openvino as ov

from otx_opt.entities.model import ModelEntity
from otx_opt.entities.report import InferencePrecision, Layer

Run = Callable[[np.ndarray], Sequence[np.ndarray]]


class Session(ABC):
    """A model that is loaded and ready to run."""

    @abstractmethod
    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]: ...

    @abstractmethod
    def timed_call(self, image: np.ndarray) -> Callable[[], object]:
        """A call that runs the model on that image and does as little else as the runtime allows."""

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    def layers(self) -> list[Layer]:
        """The weighted layers with the precision that they really run in, if the runtime tells."""
        return []


class Runtime(ABC):
    """Saves, reads and loads models of its own type. Every model is also kept as an IR, which holds its description."""

    name: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    """What it runs."""
    runs_ir: ClassVar[bool] = False
    """If so, what NNCF makes of an IR and what OpenVINO's profiler says of it hold for this runtime."""

    @abstractmethod
    def read(self, folder: Path) -> Any: ...

    @abstractmethod
    def stored_in(self, entity: ModelEntity, folder: str = "") -> Any: ...

    @abstractmethod
    def as_ir(self, model: Any) -> ov.Model: ...

    @abstractmethod
    def save_beside_ir(self, model: Any, folder: Path) -> None: ...

    @abstractmethod
    def load(self, model: Any, precision: InferencePrecision = "f32", objective: str = "latency") -> Session: ...

    @abstractmethod
    def is_quantized(self, model: Any, layers: Sequence[Layer]) -> bool: ...

    def precisions(self) -> list[InferencePrecision]:
        """The ways that a user may run a model on this CPU."""
        return ["f32"]

    def runs_of(self, model: Any) -> dict[InferencePrecision, Run]:
        return {precision: self.load(model, precision).outputs for precision in self.precisions()}


class Deployment(NamedTuple):
    """A model, and how it is run."""

    runtime: Runtime
    model: Any
    precision: InferencePrecision = "f32"

    def load(self, objective: str = "latency") -> Session:
        return self.runtime.load(self.model, self.precision, objective)


def cpu_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
