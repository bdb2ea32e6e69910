"""What a task plugin knows: its kind of model, data and score. It knows nothing about compression."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from otx_opt.data.transform import window
from otx_opt.entities.dataset import DatasetEntity, Region
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Resize
from otx_opt.entities.schema import Options
from otx_opt.errors import InputError, unknown_name
from otx_opt.task.cascading import Cascading
from otx_opt.task.metric import Metric
from otx_opt.task.raw_outputs import all_of, one_or_all

if TYPE_CHECKING:
    import openvino as ov
    from PIL import Image
    from torch import Tensor, nn

    from otx_opt.data.folder import DataFolder
    from otx_opt.entities.environment import ModelTemplate
    from otx_opt.network.network import Network
    from otx_opt.runtimes.ir import Description

Feature = Literal["training", "sparsification", "checkpoints", "logging"]
Outputs = Sequence[np.ndarray]
"""What the exported file gives for one image, in the order of `Problem.output_names`."""


class Problem(ABC):
    """A task's module gives the *raw* outputs, which training and compression work on: a tensor, or a tuple of them.

    `finish` turns those into the exported file's outputs, and only these are scored. Methods that take raw outputs
    get them as the module gives them.
    """

    name: ClassVar[str]
    domain: ClassVar[str] = "NULL"
    """As in OTX's label schema."""
    options: ClassVar[type[Options]] = Options
    """The schema of the hyperparameter group `task_options`."""
    output_names: ClassVar[tuple[str, ...]] = ("output",)
    needs_whole_image: ClassVar[bool] = False
    """If so, images are never cropped to the input size. They are stretched or, with `without_padding`, letterboxed."""
    smallest_crop: ClassVar[float] = 0
    """Training never crops to less than this share of an image's area."""
    takes_any_shape: ClassVar[bool] = True
    """False if `finish` works for one image of one size only."""
    takes_batches: ClassVar[bool] = False
    """True if it works for several images all the same."""
    uses_labels: ClassVar[bool] = True
    """False if a model is only ever compared with the original."""

    # What `otx-opt tasks --status` shows. The contract suite checks each entry.
    features: ClassVar[tuple[Feature, ...]] = ()
    dataset_layouts: ClassVar[tuple[str, ...]] = ()
    export_formats: ClassVar[tuple[str, ...]] = ("openvino",)
    """Any other needs a `finish_tensors` that matches `finish`."""

    # Data

    @classmethod
    @abstractmethod
    def read_dataset(cls, source: Any, labels: Path | None = None) -> DatasetEntity:
        """Reads a folder, or a mapping from split names to torch datasets."""

    @classmethod
    def recognizes_data(cls, folder: DataFolder) -> bool:
        """Whether it seems to hold this task's labels. That chooses the task where the caller names none."""
        return False

    @classmethod
    def named_dataset(cls, name: str, root: Path, *, download: bool) -> Any:
        """What `read_dataset` takes, for `torchvision:NAME`. Its files are kept under `root`."""
        raise InputError(f"The task '{cls.name}' has no datasets by name. Give a folder.")

    @classmethod
    def configure(cls, dataset: DatasetEntity, options: Any) -> DatasetEntity:
        """Applies the task's own `options` to a dataset."""
        return dataset

    @classmethod
    def match_labels(cls, dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
        """The dataset with its classes in the model's order. `known` holds the model's own names, if any."""
        return dataset

    @classmethod
    def own_target(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> Any:
        """The original's answer for an image of this width and height, as a target. It stands in for a label."""
        raise NotImplementedError

    @classmethod
    def takes_unlabelled(cls) -> bool:
        return inspect.getattr_static(cls, "own_target") is not vars(Problem)["own_target"]

    def target_in(self, target: Any, region: Region) -> Any:
        """An image's target, for a training crop of it."""
        return target

    def classes_in(self, target: Any) -> Collection[int]:
        """The classes that an image has, for `Metric.check_labels`."""
        return ()

    # Models

    @classmethod
    def known_models(cls) -> list[str]:
        """The specs that name a library's model, and so are safe to take from a stranger. The service takes these."""
        return []

    @classmethod
    def models_for(cls, weights: Path) -> list[str]:
        """Some of `known_models` that these weights fit, to suggest."""
        return []

    @classmethod
    def recognizes(cls, file: Path) -> bool:
        """Whether an ONNX or IR file's metadata says that it is for this task."""
        return False

    @classmethod
    def recognizes_model(cls, kind: str) -> bool:
        """Whether a spec, or the class of a live or Hugging Face model, is for this task and no other."""
        return False

    @abstractmethod
    def load_network(self, template: ModelTemplate, new_head: int | None = None) -> Network:
        """Builds the trained model. With `new_head`, it is about to be trained for that many classes."""

    @abstractmethod
    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        """An untrained module from `Network.architecture`, which is data and must never be run as code.

        A model that is the user's own code arrives as `own_model`.
        """

    def count_classes(self, network: Network) -> int:
        """Also the place to refuse a model whose outputs do not fit the task."""
        return network.output_shape()[1]

    def finish(self, network: Network, raw: Any) -> list[ov.Output]:
        """Appends the steps after the raw outputs. That happens after quantization, so they stay in float."""
        return list(all_of(raw))

    def finish_tensors(self, network: Network, raw: Any) -> tuple[Tensor, ...]:
        """`finish` in PyTorch, for the formats that are exported from there."""
        return all_of(raw)

    def output_names_of(self, network: Network) -> Sequence[str]:
        return self.output_names

    def as_given(self, network: Network, raw: Any) -> tuple[Tensor, ...]:
        """For a model that came as a file: from the raw outputs to those of its `Network.interface`."""
        return all_of(raw)

    def from_given(self, network: Network, outputs: Sequence[Tensor]) -> Any:
        """The way back, to raw outputs that `finish_tensors` makes the same of."""
        return one_or_all(outputs)

    # Training

    @abstractmethod
    def loss(self, network: Network, outputs: Any, targets: Sequence[Any]) -> Tensor: ...

    def distillation_loss(self, network: Network, outputs: Any, teacher: Any, temperature: float) -> Tensor:
        """Between raw outputs. The teacher's may come from a larger input."""
        first, *others = ((a - b).square().mean() for a, b in zip(all_of(outputs), all_of(teacher), strict=True))
        return sum(others, first)

    def perturbed(self, network: Network, raw: Any, noise: Any) -> Any:
        """Raw outputs with a small error. Pruning measures with it what they are sensitive to.

        `noise` is standard normal, in their shapes.
        """
        pairs = zip(all_of(raw), all_of(noise), strict=True)
        return one_or_all([each + 0.1 * each.std() * own for each, own in pairs])

    @classmethod
    def cascading(cls, label_schema: LabelSchemaEntity) -> Cascading | None:
        """None if a model's outputs do not say how sure it is of a whole image."""
        return None

    # Scoring and showing. These must work without torch.

    @classmethod
    @abstractmethod
    def metrics(cls, label_schema: LabelSchemaEntity) -> Sequence[Metric]:
        """The default comes first."""

    @classmethod
    def metric_without_labels(cls, label_schema: LabelSchemaEntity) -> Metric:
        """The default where the targets are from `own_target`."""
        return cls.metrics(label_schema)[0]

    @classmethod
    def metric_named(cls, name: str | None, label_schema: LabelSchemaEntity, *, has_labels: bool = True) -> Metric:
        metrics = [*([] if has_labels else [cls.metric_without_labels(label_schema)]), *cls.metrics(label_schema)]
        for metric in metrics:
            if name is None or metric.name.lower() == name.lower():
                return metric
        raise InputError(unknown_name("metric", str(name), {metric.name for metric in metrics}))

    @classmethod
    def resizes(cls) -> tuple[Resize, ...]:
        if not cls.needs_whole_image:
            return "crop", "stretch", "letterbox"
        has_way_back = inspect.getattr_static(cls, "without_padding") is not vars(Problem)["without_padding"]
        return ("stretch", "letterbox") if has_way_back else ("stretch",)

    @classmethod
    def without_padding(cls, outputs: Outputs, description: Description, shown: Region) -> Outputs:
        """The outputs as if the image had filled the input, when the input showed this region of it."""
        return outputs

    @classmethod
    def of_whole_image(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> Outputs:
        """What `summarize` and `decode` get, for an image of this width and height."""
        steps = description.preprocessing
        return (
            cls.without_padding(outputs, description, window(size, steps)) if steps.resize == "letterbox" else outputs
        )

    @classmethod
    def summarize(cls, outputs: Iterable[Outputs], targets: Sequence[Any], description: Description) -> np.ndarray:
        """A row for each image, with all that the metrics need. Large outputs must be reduced as they come."""
        return np.concatenate([each[0] for each in outputs])

    @classmethod
    def tune(cls, outputs: np.ndarray, targets: Sequence[Any]) -> dict[str, float]:
        """Thresholds and the like, chosen on validation images. They become the `Description.settings` of an IR."""
        return {}

    @classmethod
    def model_info(cls, description: Description) -> dict[str, str]:
        """The task's keys for OpenVINO Model API. Labels and preprocessing are added to them."""
        return {}

    @classmethod
    @abstractmethod
    def decode(cls, outputs: Outputs, description: Description, size: tuple[int, int]) -> dict[str, Any]:
        """The prediction for an image of this width and height: plain data and, if need be, masks as arrays."""

    @classmethod
    def script_decoding(cls, description: Description) -> str:
        """The body of `decode(outputs, boxed, image)` in an export's predict.py, which can use only NumPy and Pillow.

        `boxed` is the left, top, width and height of the image within the input, as shares. `INFO` is export.json.
        """
        return 'return {name: each.tolist() for name, each in zip(INFO["outputs"], outputs)}'

    @classmethod
    def caption(cls, prediction: dict[str, Any]) -> str:
        return "\t".join(f"{value:.3f}" if isinstance(value, float) else str(value) for value in prediction.values())

    @classmethod
    def draw(cls, image: Image.Image, prediction: dict[str, Any], description: Description) -> Image.Image | None:
        """A copy of the image with the prediction on it, if there is more to show than the caption."""
        return None
