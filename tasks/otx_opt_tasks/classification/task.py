"""The task. torch is imported only where it is needed, so that `evaluate` and `predict` start quickly."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from otx_opt import (
    Cascading,
    DataFolder,
    DatasetEntity,
    InputError,
    LabelSchemaEntity,
    Metric,
    Outputs,
    holds_only_images,
    read_unlabelled,
)
from otx_opt_tasks.classification import datasets, multi_label
from otx_opt_tasks.classification.accuracy import Accuracy, Agreement, BalancedAccuracy, are_probabilities, as_logits
from otx_opt_tasks.classification.cascading import ManyLabels, OneLabel
from otx_opt_tasks.classification.named import named_dataset
from otx_opt_tasks.classification.targets import in_model_order
from otx_opt_tasks.common.calibration import sigmoid, softmax
from otx_opt_tasks.common.task import BuiltInTask

if TYPE_CHECKING:
    import openvino as ov
    from torch import Tensor

    from otx_opt import Description, Network
    from otx_opt_tasks.common.families import Loader

_LEAST_PROBABILITY = 1e-30


class ClassificationTask(BuiltInTask):
    """Image classification, scored by top-1 accuracy or, if images have several classes, by mAP."""

    name = "classification"
    domain = "CLASSIFICATION"
    output_names = ("logits",)
    features = ("training", "sparsification", "checkpoints", "logging")
    dataset_layouts = ("class folders", "lists", "CSV")
    export_formats = ("openvino", "onnx", "torchscript", "torch_export")
    _ends_in_softmax = False

    @classmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        if holds_only_images(source):
            return read_unlabelled(Path(source), labels)
        if isinstance(source, str | Path):
            return datasets.read_folder(Path(source), labels)
        return datasets.from_torch(source, labels)

    @classmethod
    def recognizes_data(cls, folder: DataFolder) -> bool:
        try:
            return cls.read_dataset(folder.source).has_labels
        except InputError:
            return False

    @classmethod
    def named_dataset(cls, name: str, root: Path, *, download: bool) -> Any:
        return named_dataset(name, root, download)

    @classmethod
    def match_labels(cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
        return in_model_order(dataset, known, classes)

    @classmethod
    def own_target(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> int | tuple[int, ...]:
        if description.label_schema.multi_label:
            return tuple(np.flatnonzero(outputs[0][0] > 0).tolist())
        return int(outputs[0].argmax())

    @classmethod
    def loader(cls) -> Loader:
        from otx_opt_tasks.classification.models import LOADER

        return LOADER

    def count_classes(self, network: Network) -> int:
        outputs = network.example_outputs()[0]
        if network.is_editable and network.architecture.get("source") != "file":
            from otx_opt_tasks.classification.models.logits import notice_single_output

            notice_single_output(network)
        if network.architecture.get("is_single"):
            network.key_notes.append(
                "The model has one output, which is taken for the second class's. The result gives a logit for each."
            )
            outputs = network.example_outputs()[0]
        if outputs.ndim != 2 or outputs.shape[1] < 2:
            raise InputError(
                f"The model's output has the shape {outputs.shape}. A classifier gives one score for each "
                "class: (1, classes). For other models, see --task: `generic` takes any outputs."
            )
        self._ends_in_softmax = are_probabilities(outputs)
        if self._ends_in_softmax or network.architecture.get("last_step") == "softmax":
            network.key_notes.append("The model gives probabilities. The result gives their logarithms, as `logits`.")
        return outputs.shape[1]

    def finish(self, network: Network, raw: ov.Output) -> list[ov.Output]:
        """The result gives logits, whether or not the model has a softmax or a sigmoid of its own."""
        import openvino.opset13 as ops

        if _is_multi_label(network) and raw.node.get_type_name() == "Sigmoid":
            return [raw.node.input_value(0)]
        if self._gives_probabilities(network):
            return [ops.log(ops.maximum(raw, np.float32(_LEAST_PROBABILITY))).output(0)]
        return [raw]

    def finish_tensors(self, network: Network, raw: Tensor) -> tuple[Tensor, ...]:
        last_step = network.export().output(0).node.input_value(0).node if _is_multi_label(network) else None
        if last_step and last_step.get_type_name() == "Sigmoid":
            return (raw.logit(1e-7),)
        return (raw.clamp_min(_LEAST_PROBABILITY).log() if self._gives_probabilities(network) else raw,)

    def as_given(self, network: Network, raw: Tensor) -> tuple[Tensor, ...]:
        from otx_opt_tasks.common.activations import with_activation

        return (with_activation(network, raw[:, 1:] - raw[:, :1] if network.architecture.get("is_single") else raw),)

    def from_given(self, network: Network, outputs: Sequence[Tensor]) -> Tensor:
        from otx_opt_tasks.classification.models.logits import with_first_class
        from otx_opt_tasks.common.activations import without_activation

        return with_first_class(without_activation(network, outputs[0].reshape(len(outputs[0]), -1)))

    def _gives_probabilities(self, network: Network) -> bool:
        return self._ends_in_softmax and not network.is_borrowed

    def classes_in(self, target: int | tuple[int, ...]) -> tuple[int, ...]:
        return (target,) if isinstance(target, int) else ()

    def loss(self, network: Network, outputs: Tensor, targets: Sequence[Any]) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

        if _is_multi_label(network):
            switches = outputs.new_tensor(multi_label.as_switches(targets, outputs.shape[1]))
            return binary_cross_entropy_with_logits(_yes_or_no(outputs)[..., 0], switches)
        return cross_entropy(_tensor_logits(outputs), outputs.new_tensor(targets).long())

    def distillation_loss(self, network: Network, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        logits = _yes_or_no if _is_multi_label(network) else _tensor_logits
        ours, theirs = ((logits(each) / temperature).log_softmax(-1) for each in (outputs, teacher))
        return temperature**2 * (theirs.exp() * (theirs - ours)).sum() / len(outputs)

    @classmethod
    def cascading(cls, label_schema: LabelSchemaEntity) -> Cascading:
        return ManyLabels() if label_schema.multi_label else OneLabel()

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        if label_schema.multi_label:
            return [multi_label.AveragePrecision(), multi_label.F1()]
        return [Accuracy(), BalancedAccuracy()]

    @classmethod
    def metric_without_labels(cls, label_schema: LabelSchemaEntity) -> Metric:
        return multi_label.F1() if label_schema.multi_label else Agreement()

    @classmethod
    def model_info(cls, description: Description) -> dict[str, str]:
        return {
            "model_type": "Classification",
            "multilabel": str(description.label_schema.multi_label),
            "hierarchical": "False",
            "output_raw_scores": "True",
        }

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        labels = description.label_schema.labels
        if description.label_schema.multi_label:
            chances = sigmoid(outputs[0][0])
            likely = [index for index in np.argsort(-chances) if chances[index] > 0.5]
            return {"labels": [{"label": labels[index].name, "score": float(chances[index])} for index in likely]}
        probabilities = softmax(as_logits(outputs[0]))[0]
        label = labels[int(probabilities.argmax())]
        described = {"description": label.description} if label.description else {}
        return {"label": label.name, "score": float(probabilities.max()), **described}

    @classmethod
    def script_decoding(cls, description: Description) -> str:
        if description.label_schema.multi_label:
            return """
                chances = (1 + np.tanh(outputs[0][0] / 2)) / 2
                likely = [index for index in np.argsort(-chances) if chances[index] > 0.5]
                return {"labels": [{"label": NAMES[index], "score": float(chances[index])} for index in likely]}
            """
        return """
            logits = outputs[0][0]
            return {"label": NAMES[logits.argmax()], "score": float(1 / np.exp(logits - logits.max()).sum())}
        """

    @classmethod
    def caption(cls, prediction: dict[str, Any]) -> str:
        if "labels" not in prediction:
            return super().caption(prediction)
        return ", ".join(f"{each['label']} {each['score']:.3f}" for each in prediction["labels"]) or "no class"


def _is_multi_label(network: Network) -> bool:
    return network.label_schema is not None and network.label_schema.multi_label


def _tensor_logits(outputs: Tensor) -> Tensor:
    """`as_logits`, for tensors that carry gradients."""
    return outputs.clamp_min(1e-12).log() if are_probabilities(outputs.detach().cpu().numpy()) else outputs


def _yes_or_no(outputs: Tensor) -> Tensor:
    """Each class as a choice between two, in a last dimension."""
    logits = outputs.logit(1e-7) if outputs.min() >= 0 and outputs.max() <= 1 else outputs
    return logits[..., None] * outputs.new_tensor([1, 0])
