"""Running a model in ONNX Runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov

from otx_opt.entities.model import ModelEntity
from otx_opt.entities.report import InferencePrecision, Layer
from otx_opt.errors import InputError, require_extra
from otx_opt.runtimes.base import Runtime, Session, cpu_threads
from otx_opt.runtimes.ir import CORE

ONNX_FILE = "model.onnx"


@dataclass(frozen=True)
class OnnxFile:
    content: bytes


class OnnxSession(Session):
    def __init__(self, model: OnnxFile) -> None:
        require_extra("onnx", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = cpu_threads(), 3
        # Threads that spin after a call would take time from the model that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model.content, options, providers=["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0]

    def outputs(self, batch: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self._session.run(None, {self._input.name: batch}))

    def timed_call(self, image: np.ndarray) -> Callable[[], object]:
        return partial(self.outputs, image)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self._input.shape)


class OnnxRuntime(Runtime):
    name, files = "onnxruntime", (ONNX_FILE,)

    def read(self, folder: Path) -> OnnxFile:
        return OnnxFile((folder / ONNX_FILE).read_bytes())

    def stored_in(self, entity: ModelEntity, folder: str = "") -> OnnxFile:
        if folder + ONNX_FILE not in entity.data_keys:
            raise InputError("This entity holds its original for OpenVINO only. Start from the original model.")
        return OnnxFile(entity.get_data(folder + ONNX_FILE))

    def as_ir(self, model: OnnxFile) -> ov.Model:
        return CORE.read_model(model.content)

    def save_beside_ir(self, model: OnnxFile, folder: Path) -> None:
        (folder / ONNX_FILE).write_bytes(model.content)

    def load(self, model: OnnxFile, precision: InferencePrecision = "f32", objective: str = "latency") -> Session:
        return OnnxSession(model)

    def is_quantized(self, model: OnnxFile, layers: Sequence[Layer]) -> bool:
        return b"DequantizeLinear" in model.content


ONNX_RUNTIME = OnnxRuntime()
