"""The runtimes that a job can be judged in."""

from otx_opt.entities.model import ModelEntity
from otx_opt.runtimes.base import Runtime
from otx_opt.runtimes.ir import IR_FILES
from otx_opt.runtimes.onnxruntime import ONNX_FILE, ONNX_RUNTIME
from otx_opt.runtimes.openvino import OPENVINO

RUNTIMES: dict[str, Runtime] = {each.name: each for each in (OPENVINO, ONNX_RUNTIME)}


def runtime_of(entity: ModelEntity) -> Runtime:
    return ONNX_RUNTIME if ONNX_FILE in entity.data_keys else OPENVINO


def kept_files(runtime: Runtime) -> tuple[str, ...]:
    """What a job keeps of each model."""
    return tuple(dict.fromkeys((*IR_FILES, *runtime.files)))
