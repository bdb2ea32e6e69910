"""Running a model on this CPU: in OpenVINO or, if it comes as the bytes of an ONNX file, in ONNX Runtime."""

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import TypeAlias

import numpy as np
import openvino as ov

from otx_opt.deploy.ir import CORE
from otx_opt.entities.report import Layer
from otx_opt.errors import require_extra

_WEIGHTED_KERNELS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


class CompiledModel:
    def __init__(self, model: ov.Model, objective: str = "latency", *, profiling: bool = False) -> None:
        # Without the precision hint, some CPUs silently run float layers in bf16 or f16.
        config = {"PERFORMANCE_HINT": objective.upper(), "INFERENCE_PRECISION_HINT": "f32"}
        self.compiled = CORE.compile_model(model, "CPU", config | {"PERF_COUNT": profiling})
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
                layers.append(Layer(name=name, kind=kind, precision="INT8" if precision in ("u8", "i8") else "FP32"))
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


def load_runnable(model: Runnable) -> CompiledModel | OnnxModel:
    return OnnxModel(model) if isinstance(model, bytes) else CompiledModel(model)


def layer_name(node_names: list[str]) -> str:
    """The PyTorch module behind some fused nodes, where the converter recorded one."""
    named = [name for name in node_names if name.startswith("__module.")]
    return named[0].removeprefix("__module.").split("/")[0] if named else node_names[0]


def cpu_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> dict[str, str]:
    return {
        "cpu": CORE.get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "cpu_threads": str(cpu_threads()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{package: version(package) for package in ("otx-opt", "openvino", "nncf", "torch")},
    }
