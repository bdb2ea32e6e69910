"""Gives a model the input, the outputs and the metadata of the file that it came as."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import torch
import yaml
from onnx import helper
from openvino.preprocess import PrePostProcessor
from torch import Tensor, nn

from otx_opt.entities.interface import Interface, Port
from otx_opt.network.finishing import onnx_of, raw_names
from otx_opt.network.network import Network
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import forget_raw_outputs
from otx_opt.task.problem import Outputs, Problem
from otx_opt.task.raw_outputs import all_of, one_or_all

_REWRITTEN = ("imgsz", "batch", "args")


class OriginalInterface(nn.Module):
    """As a module, it makes the file's outputs of the raw ones."""

    def __init__(self, problem: Problem, network: Network, interface: Interface, batch: int) -> None:
        """A `batch` of -1 may vary."""
        super().__init__()
        self._problem, self._network, self._interface, self._batch = problem, network, interface, batch
        self.eval()

    def forward(self, *raw: Tensor) -> tuple[Tensor, ...]:
        def fitted(values: Tensor, port: Port) -> Tensor:
            if values.ndim != len(port.shape):
                own = [side if side > 0 else int(values.shape[-2]) for side in port.shape[1:]]
                values = values.reshape(-1, *own)
            return values.to(getattr(torch, port.dtype))

        outputs = self._problem.as_given(self._network, one_or_all(raw))
        return tuple(map(fitted, outputs, self._interface.outputs))

    def around_ir(self, raw: ov.Model) -> ov.Model:
        interface, raw = self._interface, raw.clone()
        forget_raw_outputs(raw)
        outputs = self._network.continued(
            [each.node.input_value(0) for each in raw.outputs], lambda values: self(*all_of(values))
        )
        adapter = PrePostProcessor(ov.Model(outputs, raw.get_parameters()).clone())
        adapter.input().model().set_layout(ov.Layout("NCHW"))
        adapter.input().tensor().set_layout(ov.Layout("NHWC" if interface.channels_last else "NCHW"))
        adapter.input().tensor().set_element_type(ov.Type(np.dtype(interface.input.dtype)))
        model = adapter.build()
        for value in (each for node in model.get_ops() for each in node.outputs()):
            value.tensor.set_names(set())
        for value, port in zip([*model.inputs, *model.outputs], [interface.input, *interface.outputs], strict=True):
            value.tensor.set_names({port.name})
        for key, text in interface.model_info.items():
            model.set_rt_info(text, ["model_info", key])
        return model

    def around_onnx(self, raw: onnx.ModelProto) -> onnx.ModelProto:
        interface, model = self._interface, onnx.ModelProto()
        model.CopyFrom(raw)
        graph, ending = model.graph, self._onnx_ending()
        _rename(graph, {port.name: f"inner/{port.name}" for port in (interface.input, *interface.outputs)})
        names = {ours.name: theirs.name for ours, theirs in zip(ending.input, graph.output, strict=True)}
        _rename(
            ending, names | {ours.name: port.name for ours, port in zip(ending.output, interface.outputs, strict=True)}
        )

        order, (image,) = [0, 3, 1, 2] if interface.channels_last else [0, 1, 2, 3], graph.input
        nodes = [
            helper.make_node("Cast", [interface.input.name], ["input/float"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Transpose", ["input/float"], [image.name], perm=order),
        ]
        sides = ["batch" if self._batch < 0 else self._batch, *self._network.preprocessing.input_shape[1:]]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(interface.input.dtype))
        given = helper.make_tensor_value_info(
            interface.input.name, kind, [sides[order.index(axis)] for axis in range(4)]
        )
        if not interface.channels_last and kind == onnx.TensorProto.FLOAT:
            _rename(graph, {image.name: interface.input.name})
            nodes = []
        for output in ending.output if self._batch < 0 else ():
            output.type.tensor_type.shape.dim[0].dim_param = "batch"
        parts = [*nodes, *graph.node, *ending.node], graph.name, [given], ending.output
        model.graph.CopyFrom(helper.make_graph(*parts, [*graph.initializer, *ending.initializer]))
        properties = dict(interface.properties)
        if interface.metadata_yaml:
            properties |= {key: repr(value) for key, value in self._metadata().items() if key in _REWRITTEN}
        helper.set_model_props(model, properties)
        return model

    def write_metadata(self, folder: Path) -> None:
        if self._interface.metadata_yaml:
            text = yaml.safe_dump(self._metadata(), sort_keys=False, allow_unicode=True)
            (folder / "metadata.yaml").write_text(text, encoding="utf-8")

    def reading(self, run: Run) -> Run:
        """Calls such a file with otx-opt's input, and gives otx-opt's outputs, so that it can be scored."""
        interface, problem, network = self._interface, self._problem, self._network

        def finished(batch: np.ndarray) -> Outputs:
            batch = batch.transpose(0, 2, 3, 1) if interface.channels_last else batch
            batch = batch.round() if np.dtype(interface.input.dtype).kind != "f" else batch
            outputs = [
                torch.from_numpy(np.array(each)) for each in run(np.ascontiguousarray(batch, interface.input.dtype))
            ]
            with torch.no_grad():
                return [each.numpy() for each in problem.finish_tensors(network, problem.from_given(network, outputs))]

        return finished

    def _metadata(self) -> dict[str, object]:
        """Ultralytics reads from it which inputs the file takes, and this one has one size."""
        metadata = yaml.safe_load(self._interface.metadata_yaml or "")
        batch = max(self._batch, 1)
        metadata |= {"imgsz": list(self._network.preprocessing.input_size), "batch": batch}
        if isinstance(metadata.get("args"), dict):
            metadata["args"] |= {"dynamic": False, "batch": batch}
        return metadata

    def _onnx_ending(self) -> onnx.GraphProto:
        count = 2 if self._batch < 0 else self._batch
        examples = tuple(torch.zeros(count, *each.shape[1:]) for each in self._network.example_outputs())
        shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),) if self._batch < 0 else None
        program = torch.export.export(self, examples, dynamic_shapes=shapes, strict=False)
        names = [f"output{place}" for place in range(len(self._interface.outputs))]
        return onnx.compose.add_prefix_graph(onnx_of(program, names, raw_names(len(examples))).graph, "ending/")


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _rename(attribute.g, names)
