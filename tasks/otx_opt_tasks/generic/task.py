"""The task. torch is imported only where it is needed, so that `evaluate` and `predict` start quickly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from otx_opt import (
    DatasetEntity,
    InputError,
    LabelSchemaEntity,
    Metric,
    Outputs,
    all_of,
    read_unlabelled,
    some_of,
)
from otx_opt_tasks.common.task import BuiltInTask
from otx_opt_tasks.common.torch_data import read_pairs
from otx_opt_tasks.generic.metrics import CosineSimilarity, RelativeError, sketch

if TYPE_CHECKING:
    from torch import Tensor

    from otx_opt import Description, Network
    from otx_opt_tasks.common.families import Loader

_MOST_LISTED_VALUES = 4096


class GenericTask(BuiltInTask):
    """Any image model, such as one for embeddings or depth, held close to its own outputs. It needs no labels."""

    name = "generic"
    uses_labels = False
    dataset_layouts = ("images",)
    export_formats = ("openvino", "onnx", "torchscript", "torch_export")

    @classmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        """A torch dataset's targets are kept for a `validation_fn`."""
        if isinstance(source, str | Path):
            return read_unlabelled(Path(source))

        def target_of(dataset: Any, index: int) -> Any:
            return item[1] if len(item := dataset[index]) > 1 else None

        return DatasetEntity(read_pairs(source, target_of, "(image, target)", ())[0])

    @classmethod
    def own_target(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> np.ndarray:
        return sketch(outputs)

    @classmethod
    def loader(cls) -> Loader:
        from otx_opt_tasks.generic.models import LOADER

        return LOADER

    def count_classes(self, network: Network) -> int:
        network.architecture["outputs"], network.label_schema = len(network.example_outputs()), None
        network.has_fixed_outputs = True
        return 0

    def output_names_of(self, network: Network) -> Sequence[str]:
        count = network.architecture.get("outputs") or len(network.example_outputs())
        return self.output_names if count == 1 else [f"output{place}" for place in range(count)]

    def loss(self, network: Network, outputs: Any, targets: Sequence[Any]) -> Tensor:
        raise InputError("The task `generic` has no labels to train on. It can only distil, with a hardness of 1.")

    def distillation_loss(self, network: Network, outputs: Any, teacher: Any, temperature: float) -> Tensor:
        """Each output counts alike, whatever its size and scale."""
        pairs = zip(all_of(outputs), all_of(teacher), strict=True)
        first, *others = ((ours - theirs).square().mean() / (theirs.square().mean() + 1e-12) for ours, theirs in pairs)
        return 100 * sum(others, first)

    @classmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        return [CosineSimilarity(), RelativeError()]

    @classmethod
    def summarize(cls, outputs: Iterable[Outputs], targets: Sequence[Any], description: Description) -> np.ndarray:
        return np.stack(list(map(sketch, outputs)))

    @classmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        """Small outputs are given whole."""
        found = [{"shape": list(each.shape), "mean": float(each.mean())} for each in outputs]
        for each, values in zip(found, outputs, strict=True):
            each |= {"values": values.ravel().tolist()} if values.size <= _MOST_LISTED_VALUES else {}
        return {"outputs": found}

    @classmethod
    def caption(cls, prediction: dict[str, Any]) -> str:
        def described(output: dict[str, Any]) -> str:
            values = some_of((f"{value:.4g}" for value in output.get("values", ())), 4)
            return values or f"{'x'.join(map(str, output['shape']))} with a mean of {output['mean']:.4g}"

        return "; ".join(map(described, prediction["outputs"]))
