"""A network with its task's last steps, in each format."""

import ast
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import openvino as ov
import openvino.opset13 as ops
import torch
from torch import Tensor, nn

from otx_opt.errors import InputError, first_line, require_extra
from otx_opt.network.network import Network
from otx_opt.quiet import errors_only
from otx_opt.runtimes.base import Run, Runtime
from otx_opt.runtimes.ir import finished
from otx_opt.runtimes.onnxruntime import OnnxFile
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.problem import Problem
from otx_opt.task.raw_outputs import all_of, one_or_all


class FinishedModule(nn.Module):
    def __init__(self, problem: Problem | None, network: Network) -> None:
        """Without a problem, it ends at the raw outputs."""
        super().__init__()
        self.raw = network.module
        self._finish = partial(problem.finish_tensors, network) if problem else all_of
        self.eval()

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, ...]:
        return one_or_all(self._finish(self.raw(image)))


def to_openvino(problem: Problem, network: Network, graph: ov.Model | None = None) -> ov.Model:
    """`graph`, such as a quantized one, stands in for the network's own export."""
    raw = network.export() if graph is None else graph
    return finished(raw, partial(problem.finish, network), problem.output_names_of(network))


def run_without_export(problem: Problem, network: Network) -> Run:
    """PyTorch gives the raw outputs, and only the task's last steps are exported. That is quicker for few images."""
    if not network.is_editable:
        return CompiledModel(to_openvino(problem, network)).outputs
    raw = [ops.parameter(each.shape, np.float32) for each in network.example_outputs()]
    ending = problem.finish(network, one_or_all([ops.convert(each, "f32").output(0) for each in raw]))
    request = CompiledModel(ov.Model(ending, raw)).request
    return lambda batch: request.infer(list(map(np.ascontiguousarray, network.outputs(batch)))).to_tuple()


def finished_for(
    runtime: Runtime, problem: Problem, network: Network, compressed: ov.Model | OnnxFile | None = None
) -> Any:
    """The model that this runtime runs. A `compressed` IR ends at the raw outputs, and an ONNX file is whole."""
    if isinstance(compressed, OnnxFile):
        return compressed
    if runtime.runs_ir:
        return to_openvino(problem, network, compressed)
    return OnnxFile(to_onnx(problem, network).SerializeToString())


def to_program(problem: Problem | None, network: Network, batch: int = 1, dynamic: Collection[int] = ()) -> Any:
    """A `torch.export` program. `dynamic` holds the input's axes that may vary."""
    example = network.example_input(2 if 0 in dynamic else batch)  # a side of 1 would be taken for a constant
    module, shapes = FinishedModule(problem, network), {"image": dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)}
    try:
        with torch.no_grad(), errors_only("torch"):
            module(example)  # fills what a model works out at its first call
            return torch.export.export(module, (example,), dynamic_shapes=shapes if dynamic else None, strict=False)
    except Exception as error:
        varying = " with a dynamic shape" if dynamic else ""
        raise InputError(f"torch.export cannot export this model{varying}: {first_line(error)}") from error


def to_onnx(
    problem: Problem | None, network: Network, batch: int = 1, dynamic: Collection[int] = ()
) -> onnx.ModelProto:
    require_extra("onnx", "onnxscript", "onnxruntime")
    names = problem.output_names_of(network) if problem else raw_names(len(network.example_outputs()))
    return onnx_of(to_program(problem, network, batch, dynamic), names)


def raw_names(count: int) -> list[str]:
    return [f"raw{place}" for place in range(count)]


def onnx_of(program: Any, output_names: Sequence[str], input_names: Sequence[str] = ("image",)) -> onnx.ModelProto:
    try:
        with errors_only("torch.onnx"), errors_only("onnxscript"), errors_only("onnx_ir"):
            names = {"input_names": list(input_names), "output_names": list(output_names)}
            model = torch.onnx.export(program, verbose=False, **names).model_proto  # type: ignore[arg-type, union-attr]
    except Exception as error:
        raise InputError(f"The model cannot be exported to ONNX: {first_line(error.__cause__ or error)}") from error
    for number, node in enumerate(model.graph.node):
        notes = {each.key: each.value for each in node.metadata_props}
        *scopes, call = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "['', '']"))
        # Named as OpenVINO names them, so that one rule finds a layer in both.
        path = scopes[-1].removeprefix("raw").removeprefix(".") if scopes else ""
        node.name = f"__module.{path}/{call.rstrip('0123456789').rstrip('_') or node.op_type}/{number}"
    # These hold stack traces, with this machine's paths.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")
    return model
