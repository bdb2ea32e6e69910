"""The float model that a job works on."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import openvino as ov
import torch
from torch import nn

from otx_opt.data.loader import View
from otx_opt.entities.interface import Interface
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError, first_line
from otx_opt.network.conversion import appended, convert
from otx_opt.network.edits import Edits
from otx_opt.network.positions import resample_positions
from otx_opt.network.resizing import InnerResize, Recolouring, set_resize
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.raw_outputs import all_of, one_or_all

# A dense model has a few exact zeros too.
_LEAST_SPARSITY = 0.01


class Call(NamedTuple):
    name: str
    layer: nn.Module
    inputs: tuple[Any, ...]
    options: dict[str, Any]
    outputs: Any


@dataclass
class Network:
    """A float PyTorch model, with all that it takes to feed it, export it and build it again.

    Steps that change it work on a copy: `network.cloned("pruned3")`. Structural changes go into `edits` as data.
    """

    module: nn.Module
    """Maps a batch of images to the raw outputs."""
    preprocessing: Preprocessing
    architecture: dict[str, Any] = field(default_factory=dict)
    """Plain data from which the task rebuilds the module."""
    label_schema: LabelSchemaEntity | None = None
    """The classes that the model's own config names and, once a job has begun, the job's."""
    graph: ov.Model | None = None
    """The exported model; `export` fills it for a module."""
    file_graph: ov.Model | None = None
    """The graph that the module was made from, if the model came as a file. Speed-ups count from this one."""
    has_own_preprocessing: bool = True
    """False if `preprocessing` is only a default."""
    takes_unknown_size: bool = False
    """Its input size is only a default too, and it may run at others."""
    shorter_side: tuple[int, int] | None = None
    """For a model that takes any aspect ratio: the least and most for that side. The images then set the size."""
    largest_size: tuple[int, int] | None = None
    """The height and width that such a model's input must fit into."""
    has_fixed_outputs: bool = False
    """Its raw outputs are the result's, and so must keep their shapes."""
    untrained: list[str] = field(default_factory=list)
    """The modules that start from random values, if those are more than the last layer."""
    notes: list[str] = field(default_factory=list)
    key_notes: list[str] = field(default_factory=list)
    """Notes that the job's closing summary repeats."""
    edits: Edits = field(default_factory=Edits)
    methods: list[str] = field(default_factory=list)
    """Names of the `OptimizationMethod`s that made it from the original."""
    features: list[int] | None = None
    """If pruning took some, which of the starting model's last features its last layer still reads."""
    sparse: list[str] = field(default_factory=list)
    """The parameters that were sparsified. Any training holds their zeros."""
    simulation: list[dict[str, Any]] = field(default_factory=list)
    """What passes have put into the module that no runtime gains from: each a `type` of pass and its `data`."""
    statistics: dict[str, Any] = field(default_factory=dict)
    """What passes have measured, by node."""
    revision: str = "start"
    """Names these weights within a job."""

    is_editable: ClassVar[bool] = True
    """False for an ONNX or IR file that has no PyTorch form, and so can only be quantized."""

    @property
    def working_size(self) -> tuple[int, int]:
        """What the first layer reads."""
        return self.edits.resize.size if self.edits.resize else self.preprocessing.input_size

    @property
    def crop_share(self) -> float:
        """How much of the input's height the first layer sees."""
        return 1 - 2 * self.edits.resize.margins[0] / self.preprocessing.input_size[0] if self.edits.resize else 1

    @property
    def is_borrowed(self) -> bool:
        """It is a hub's backbone, which has the job's classes and input but none of the original's layers."""
        return bool(self.architecture.get("borrowed"))

    @property
    def interface(self) -> Interface | None:
        """Of the file that it came as."""
        return Interface(**self.architecture["interface"]) if "interface" in self.architecture else None

    def add_method(self, method: str) -> None:
        self.methods = list(dict.fromkeys([*self.methods, method]))

    def sparse_weights(self) -> dict[str, nn.Parameter]:
        names = set(self.sparse)
        return {name: each for name, each in self.module.named_parameters() if name in names}

    def sparsity(self) -> float:
        """The share of zeros in `sparse_weights`."""
        weights = self.sparse_weights().values()
        size = sum(each.numel() for each in weights)
        share = 1 - sum(int(each.count_nonzero()) for each in weights) / size if size else 0
        return share if share >= _LEAST_SPARSITY else 0

    def record_sparse(self, names: Iterable[str]) -> None:
        self.sparse = list(dict.fromkeys([*self.sparse, *names]))

    @property
    def applied_methods(self) -> list[str]:
        """`methods`, with those that hold only as long as the module shows them."""
        return self.methods + ["SPARSITY"] * bool(self.sparsity()) + ["SIMULATION"] * bool(self.simulation)

    def revised(self, revision: str, **changes: Any) -> Self:
        """The same network under a new name, because its weights have changed or are about to."""
        return replace(self, revision=revision, graph=None, file_graph=None, **changes)

    def cloned(self, revision: str, **changes: Any) -> Self:
        own = {"module": copy.deepcopy(self.module), "edits": self.edits.model_copy(deep=True)}
        return self.revised(revision, **(own | changes))

    def example_input(self, batch_size: int = 1) -> torch.Tensor:
        shape = (batch_size, *self.preprocessing.input_shape[1:])
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def render(self, views: Sequence[View]) -> torch.Tensor:
        return torch.from_numpy(np.stack([view.render(self.preprocessing) for view in views]))

    def example_outputs(self) -> tuple[np.ndarray, ...]:
        try:
            return self.outputs(self.example_input().numpy())
        except InputError:
            raise
        except Exception as error:
            advice = (
                "Set preprocessing.input_size to the size that it was trained at."
                if isinstance(error, RuntimeError | AssertionError | ValueError)
                and type(error) is not NotImplementedError
                else "Its forward() must take a batch of images, and nothing else."
            )
            raise InputError(
                f"The model fails on an input of shape {self.preprocessing.input_shape}: "
                f"{first_line(error).rstrip('.')}. {advice}"
            ) from error

    def output_shape(self) -> tuple[int, ...]:
        return self.example_outputs()[0].shape

    def continued(self, raw: Any, function: Callable[[Any], Any]) -> list[ov.Output]:
        """Appends a function of the raw outputs to a graph of this network."""
        values = all_of(raw)
        is_static = all(each.partial_shape.is_static for each in values)
        shapes = [] if is_static else [(-1, *each.shape[1:]) for each in self.example_outputs()]
        return appended(lambda *tensors: function(one_or_all(tensors)), values, shapes)

    def resize_inside(self, size: tuple[int, int], crop_share: float, trim: tuple[int, int] = (0, 0)) -> None:
        """The model still takes its input, and gives outputs of the same shape, but works on a smaller image."""
        shapes = tuple(each.shape[1:] for each in self.example_outputs())
        resize = InnerResize(
            size=size,
            margins=self._margins(crop_share),
            trim=trim,
            output_sizes=tuple(shape[1:] if len(shape) == 3 else None for shape in shapes),
            outer_size=self.preprocessing.input_size,
            output_shapes=shapes,
        )
        self._set_resize(resize)
        self.add_method("INPUT_RESOLUTION")
        self.adapt_to_input_size()
        if tuple(each.shape[1:] for each in self.example_outputs()) != shapes and (
            self.interface or self.has_fixed_outputs
        ):
            raise InputError("Its outputs would have another shape.")

    def borrow_for(self, given: Preprocessing, size: tuple[int, int], crop_share: float) -> None:
        """Makes a published model take another model's input, and work on it at this size."""
        resize = self.edits.resize
        colours = resize.colours if resize else Recolouring.between(given, self.preprocessing)
        self.preprocessing, self.architecture = given, self.architecture | {"borrowed": True}
        self._set_resize(InnerResize(size=size, margins=self._margins(crop_share), colours=colours))
        self.adapt_to_input_size()

    def _margins(self, crop_share: float) -> tuple[int, int]:
        rows, columns = (round(side * (1 - crop_share) / 2) for side in self.preprocessing.input_size)
        return rows, columns

    def resize_outside(self) -> None:
        """Leaves any inner resize to the preprocessing, so that the model takes the small input."""
        if self.edits.resize:
            crop_pct = round(self.preprocessing.crop_pct * self.crop_share, 4)
            self.preprocessing = self.preprocessing.changed(input_size=self.working_size, crop_pct=crop_pct)
            self._set_resize(None)

    def _set_resize(self, resize: InnerResize | None) -> None:
        self.edits.resize, self.graph = resize, None
        set_resize(self.module, resize)

    def adapt_to_input_size(self) -> bool:
        """Whether the module had to change to take its `working_size`. Raises if it cannot."""
        try:
            self.output_shape()
        except InputError:
            self.edits.input_size, self.graph = self.working_size, None
            resample_positions(self.module, self.working_size)
            self.output_shape()
            return True
        return False

    def run(self, batch: np.ndarray) -> np.ndarray:
        """The first of the raw outputs."""
        return self.outputs(batch)[0]

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        with torch.no_grad():
            return tuple(each.numpy() for each in all_of(self.module.eval()(torch.from_numpy(batch))))

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """The same weights."""
        graph = self.graph if preprocessing.input_size == self.preprocessing.input_size else None
        return replace(self, preprocessing=preprocessing, graph=graph)

    def use_fast_layout(self) -> None:
        """Convolutions run faster on channels-last weights, whose outputs a forward() with `view` cannot take."""
        self.module.to(memory_format=torch.channels_last)
        try:
            with torch.no_grad():
                self.module.eval()(self.example_input(2))
        except RuntimeError:
            self.module.to(memory_format=torch.contiguous_format)

    def calls(self, kinds: Any = nn.Conv2d | nn.Linear) -> list[Call]:
        """Runs one image, and returns each call of such a module in the order that they end."""
        found: list[Call] = []
        with ExitStack() as watchers:
            for name, layer in self.module.named_modules():
                if isinstance(layer, kinds):
                    watchers.enter_context(
                        layer.register_forward_hook(
                            lambda *call, name=name: found.append(Call(name, *call)), with_kwargs=True
                        )
                    )
            self.output_shape()
        return found

    def multiply_adds(self) -> int:
        """Of the convolutions and linear layers, for one image."""
        weights = ((call.outputs, call.layer.get_parameter("weight")) for call in self.calls())
        return sum(outputs.numel() * weight[0].numel() for outputs, weight in weights)

    def activation_bytes(self) -> int:
        """About what a backward pass keeps of one image."""
        return self.example_input().nbytes + sum(call.inputs[0].nbytes + call.outputs.nbytes for call in self.calls())

    def export(self) -> ov.Model:
        """The model for one image at a time. Callers that change it take a clone."""
        if self.graph is None:
            self.graph = convert(self.module.eval(), self.example_input())
        if self.graph.input(0).partial_shape != ov.PartialShape(self.preprocessing.input_shape):
            try:
                self.graph.reshape(self.preprocessing.input_shape)
            except RuntimeError as error:
                raise InputError(
                    f"The model's input is {self.graph.input(0).partial_shape} and cannot be made "
                    f"{self.preprocessing.input_shape}: {first_line(error)}"
                ) from error
        return self.graph

    def original_graph(self) -> ov.Model:
        """As the user has it."""
        if self.file_graph is None:
            return self.export()
        try:
            (graph := self.file_graph.clone()).reshape(self.preprocessing.input_shape)
        except RuntimeError:  # the file is tied to another size than the job's
            return self.export()
        return graph


@dataclass
class ExportedNetwork(Network):
    """An ONNX or IR file that has only its `graph`. Its `module` has no layers."""

    is_editable: ClassVar[bool] = False

    @classmethod
    def of(cls, graph: ov.Model, preprocessing: Preprocessing, **fields: Any) -> Self:
        return cls(nn.Module(), preprocessing, graph=graph, **fields)

    def example_outputs(self) -> tuple[np.ndarray, ...]:
        return self.outputs(self.example_input().numpy())

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        return CompiledModel(self.export()).outputs(batch)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        return replace(self, preprocessing=preprocessing, graph=self.export().clone())

    def adapt_to_input_size(self) -> bool:
        return False


def as_tensors(outputs: Sequence[np.ndarray], device: torch.device | str = "cpu") -> Any:
    """Raw outputs as a task takes them."""
    return one_or_all([torch.from_numpy(each).to(device) for each in outputs])
