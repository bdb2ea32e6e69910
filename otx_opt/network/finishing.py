"""A network with its task's last steps, in each format."""

import ast
from collections.abc import Collection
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
from otx_opt.runtimes.ir import finished
from otx_opt.runtimes.openvino import CompiledModel, Run
from otx_opt.task.problem import Problem


class Shipped(nn.Module):
    def __init__(self, problem: Problem, network: Network) -> None:
        super().__init__()
        self.raw = network.torch_module
        self._finish = lambda raw: problem.finish_tensors(network, raw)
        self.eval()

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self._finish(self.raw(image))
        return outputs[0] if len(outputs) == 1 else outputs


def to_openvino(problem: Problem, network: Network, graph: ov.Model | None = None) -> ov.Model:
    """`graph`, such as a quantized one, stands in for the network's own export."""
    raw = network.export() if graph is None else graph
    return finished(raw, partial(problem.finish, network), problem.output_names)


def run_without_export(problem: Problem, network: Network) -> Run:
    """PyTorch gives the raw outputs, and only the task's last steps are exported. That is quicker for few images."""
    if network.module is None:
        return CompiledModel(to_openvino(problem, network)).outputs
    raw = ops.parameter(network.output_shape(), np.float32)
    last_steps = CompiledModel(ov.Model(problem.finish(network, ops.convert(raw, "f32").output(0)), [raw]))
    return lambda batch: last_steps.outputs(np.ascontiguousarray(network.run(batch)))


def to_program(problem: Problem, network: Network, batch: int = 1, dynamic: Collection[int] = ()) -> Any:
    """A `torch.export` program. `dynamic` holds the input's axes that may vary."""
    example = network.example_input(2 if 0 in dynamic else batch)  # a side of 1 would be taken for a constant
    module, shapes = Shipped(problem, network), {"image": dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)}
    try:
        with torch.no_grad(), errors_only("torch"):
            module(example)  # fills what a model works out at its first call
            return torch.export.export(module, (example,), dynamic_shapes=shapes if dynamic else None, strict=False)
    except Exception as error:
        varying = " with a dynamic shape" if dynamic else ""
        raise InputError(f"torch.export cannot export this model{varying}: {first_line(error)}") from error


def to_onnx(problem: Problem, network: Network, batch: int = 1, dynamic: Collection[int] = ()) -> onnx.ModelProto:
    require_extra("onnx", "onnxscript", "onnxruntime")
    program = to_program(problem, network, batch, dynamic)
    try:
        with errors_only("torch.onnx"), errors_only("onnxscript"), errors_only("onnx_ir"):
            names = {"input_names": ["image"], "output_names": list(problem.output_names)}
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
