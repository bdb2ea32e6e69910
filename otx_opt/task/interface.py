"""The interface through which a task is driven."""

from abc import ABC, abstractmethod

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import OptimizationParameters, OptimizationType
from otx_opt.entities.model import ModelEntity


class IOptimizationTask(ABC):
    @abstractmethod
    def optimize(
        self,
        optimization_type: OptimizationType,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        optimization_parameters: OptimizationParameters | None = None,
    ) -> None:
        """Fills `output_model`, or leaves it empty and raises an `OtxOptError`."""

    @abstractmethod
    def save_model(self, output_model: ModelEntity) -> None:
        """Fills `output_model` with the result of the last finished job."""

    @abstractmethod
    def cancel_training(self) -> None:
        """From any thread: makes the running job, or else the next one, raise `JobCancelled`."""
