"""Running a model in OpenVINO, on this CPU."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import openvino as ov

from otx_opt.entities.model import ModelEntity
from otx_opt.entities.report import InferencePrecision, Layer
from otx_opt.errors import InputError, first_line
from otx_opt.runtimes.base import Runtime, Session
from otx_opt.runtimes.ir import CORE, IR_FILES, entity_model, read_model

_WEIGHTED_KERNELS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_PRECISION_NAMES = {"u8": "INT8", "i8": "INT8", "bf16": "BF16", "f16": "FP16"}


class CompiledModel(Session):
    def __init__(
        self,
        model: ov.Model,
        precision: InferencePrecision = "f32",
        objective: str = "latency",
        *,
        profiling: bool = False,
    ) -> None:
        hint = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "f32" else {}
        config = {"PERFORMANCE_HINT": objective.upper(), "PERF_COUNT": profiling}
        try:
            self.compiled = CORE.compile_model(model, "CPU", config | hint)
        except RuntimeError as error:
            nodes = [node for node in model.get_ops() if node.get_friendly_name() in str(error)]
            if not (node := max(nodes, key=lambda each: len(each.get_friendly_name()), default=None)):
                raise
            raise InputError(
                f"OpenVINO cannot compile the model's operation {node.get_type_name()} ({node.get_friendly_name()}) "
                f"for this CPU: {first_line(error)}"
            ) from error
        self.request = self.compiled.create_infer_request()

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return self.outputs(batch)[0]

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.request.infer([batch], share_inputs=True).to_tuple()

    def run(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([self(batch) for batch in batches])

    def timed_call(self, image: np.ndarray) -> Callable[[], object]:
        tensor = ov.Tensor(image)

        def call() -> None:
            self.request.set_input_tensor(tensor)
            self.request.infer(share_outputs=True)

        return call

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.compiled.input(0).shape)

    def kernel_times(self) -> list[tuple[list[str], float]]:
        """After profiled runs: the nodes that each kernel fuses, and its mean time in milliseconds."""
        kernels = []
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info = node.get_rt_info()
            if (microseconds := info["execTimeMcs"].astype(str)) != "not_executed":
                kernels.append((info["originalLayersNames"].astype(str).split(","), float(microseconds) / 1000))
        return kernels

    def layers(self) -> list[Layer]:
        layers = []
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info = node.get_rt_info()
            kind, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
            if kind in _WEIGHTED_KERNELS:
                name = layer_name(info["originalLayersNames"].astype(str).split(","))
                layers.append(Layer(name=name, kind=kind, precision=_PRECISION_NAMES.get(precision, "FP32")))
        return layers


class OpenVino(Runtime):
    name, files, runs_ir = "openvino", IR_FILES, True

    def read(self, folder: Path) -> ov.Model:
        return read_model(folder / IR_FILES[0])

    def stored_in(self, entity: ModelEntity, folder: str = "") -> ov.Model:
        return entity_model(entity, folder)

    def as_ir(self, model: ov.Model) -> ov.Model:
        return model

    def save_beside_ir(self, model: ov.Model, folder: Path) -> None:
        """The IR is all that it needs."""

    def load(self, model: ov.Model, precision: InferencePrecision = "f32", objective: str = "latency") -> Session:
        return CompiledModel(model, precision, objective)

    def is_quantized(self, model: ov.Model, layers: Sequence[Layer]) -> bool:
        return any(each.precision == "INT8" for each in layers)

    def precisions(self) -> list[InferencePrecision]:
        return ["f32"] if default_float_type() == "FP32" else ["f32", "default"]


OPENVINO = OpenVino()


def default_float_type() -> str:
    """What OpenVINO runs float layers in on this CPU, if it is given no hint."""
    return _PRECISION_NAMES.get(CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name(), "FP32")


def float_type(precision: InferencePrecision) -> str:
    return "FP32" if precision == "f32" else default_float_type()


def layer_name(node_names: list[str]) -> str:
    """The PyTorch module behind some fused nodes, where the converter recorded one."""
    named = [name for name in node_names if name.startswith("__module.")]
    return named[0].removeprefix("__module.").split("/")[0] if named else node_names[0]
