"""The task. torch is imported only where it is needed, so that `evaluate` and `predict` start quickly."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from otx_opt import BaseTask, DatasetEntity, InputError, LabelSchemaEntity, ModelTemplate
from otx_opt_tasks.classification import datasets, labels
from otx_opt_tasks.classification.accuracy import Accuracy, are_probabilities, as_logits, softmax

if TYPE_CHECKING:
    from torch import Tensor, nn

    from otx_opt import Network


class ClassificationTask(BaseTask):
    """Single-label image classification, scored by top-1 accuracy."""

    name = "classification"
    metric = Accuracy()
    output_name = "logits"
    model_info: ClassVar[dict[str, str]] = {
        "model_type": "Classification",
        "multilabel": "False",
        "hierarchical": "False",
        "output_raw_scores": "True",
    }

    @classmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        if isinstance(source, str | Path):
            return datasets.read_folder(Path(source), labels)
        return datasets.from_torch(source, labels)

    @classmethod
    def match_labels(
        cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, output_shape: Sequence[int]
    ) -> DatasetEntity:
        if len(output_shape) != 2 or output_shape[1] < 2:
            raise InputError(
                f"The model's output has the shape {tuple(output_shape)}. A classifier gives one score for "
                "each of two or more classes: (1, classes)."
            )
        return labels.in_model_order(dataset, known, output_shape[1])

    @classmethod
    def known_models(cls) -> list[str]:
        from otx_opt_tasks.classification.models.sources import SOURCES

        return [f"{kind}:{name}" for kind, source in SOURCES.items() for name in source.names()]

    def load_network(self, template: ModelTemplate, new_head: int | None = None) -> Network:
        from otx_opt_tasks.classification.models import load_network

        return load_network(template, new_head)

    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        from otx_opt_tasks.classification.models import rebuild_module

        return rebuild_module(architecture, own_model)

    def loss(self, outputs: Tensor, targets: Sequence[int]) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(_tensor_logits(outputs), outputs.new_tensor(targets).long())

    def distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
        student, teacher = ((_tensor_logits(each) / temperature).log_softmax(1) for each in (outputs, teacher_outputs))
        return temperature**2 * (teacher.exp() * (teacher - student)).sum(1).mean()

    @classmethod
    def decode(cls, output: np.ndarray, label_schema: LabelSchemaEntity) -> dict[str, Any]:
        probabilities = softmax(as_logits(output[None]))[0]
        label = label_schema.labels[int(probabilities.argmax())]
        described = {"description": label.description} if label.description else {}
        return {"label": label.name, "score": float(probabilities.max()), **described}


def _tensor_logits(outputs: Tensor) -> Tensor:
    """`as_logits`, for tensors that carry gradients."""
    return outputs.clamp_min(1e-12).log() if are_probabilities(outputs.detach().numpy()) else outputs
