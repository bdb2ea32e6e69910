"""Running a model on this CPU: in OpenVINO or, if it comes as the bytes of an ONNX file, in ONNX Runtime."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import openvino as ov

from otx_opt.entities.report import InferencePrecision, Layer
from otx_opt.errors import require_extra
from otx_opt.runtimes.ir import CORE

_WEIGHTED_KERNELS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_PRECISION_NAMES = {"u8": "INT8", "i8": "INT8", "bf16": "BF16", "f16": "FP16"}


class CompiledModel:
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
        self.compiled = CORE.compile_model(model, "CPU", config | hint)
        self.request = self.compiled.create_infer_request()

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return self.outputs(batch)[0]

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.request.infer([batch], share_inputs=True).to_tuple()

    def run(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([self(batch) for batch in batches])

    def kernel_times(self) -> list[tuple[list[str], float]]:
        """After profiled runs: the nodes that each kernel fuses, and its mean time in milliseconds."""
        kernels = []
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info = node.get_rt_info()
            if (microseconds := info["execTimeMcs"].astype(str)) != "not_executed":
                kernels.append((info["originalLayersNames"].astype(str).split(","), float(microseconds) / 1000))
        return kernels

    def layers(self) -> list[Layer]:
        """The weighted layers, with the precision of the kernels that really run them."""
        layers = []
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info = node.get_rt_info()
            kind, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
            if kind in _WEIGHTED_KERNELS:
                name = layer_name(info["originalLayersNames"].astype(str).split(","))
                layers.append(Layer(name=name, kind=kind, precision=_PRECISION_NAMES.get(precision, "FP32")))
        return layers


class OnnxModel:
    def __init__(self, model: bytes) -> None:
        require_extra("onnx", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = cpu_threads(), 3
        # Threads that spin after a call would take time from the model that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.session.run(None, {self.session.get_inputs()[0].name: batch}))


Runnable: TypeAlias = ov.Model | bytes
Run = Callable[[np.ndarray], Sequence[np.ndarray]]


class Deployment(NamedTuple):
    """A model, and how its runtime is set up."""

    model: Runnable
    precision: InferencePrecision = "f32"

    def load(self) -> CompiledModel | OnnxModel:
        return OnnxModel(self.model) if isinstance(self.model, bytes) else CompiledModel(self.model, self.precision)


def precisions_for(model: Runnable) -> list[InferencePrecision]:
    """The ways that a user may run the model on this CPU: pinned to FP32 and, if that is another, by default."""
    return ["f32"] if isinstance(model, bytes) or default_float_type() == "FP32" else ["f32", "default"]


def runs_of(model: Runnable) -> dict[InferencePrecision, Run]:
    return {precision: Deployment(model, precision).load().outputs for precision in precisions_for(model)}


def default_float_type() -> str:
    """What OpenVINO runs float layers in on this CPU, if it is given no hint."""
    return _PRECISION_NAMES.get(CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name(), "FP32")


def float_type(precision: InferencePrecision) -> str:
    return "FP32" if precision == "f32" else default_float_type()


def layer_name(node_names: list[str]) -> str:
    """The PyTorch module behind some fused nodes, where the converter recorded one."""
    named = [name for name in node_names if name.startswith("__module.")]
    return named[0].removeprefix("__module.").split("/")[0] if named else node_names[0]


def cpu_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
