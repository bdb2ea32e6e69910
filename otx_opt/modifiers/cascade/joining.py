"""Joins finished models into one file, in which each later one runs inside an `If`."""

from collections.abc import Sequence

import numpy as np
import onnx
import openvino as ov
import openvino.opset13 as ops
import torch
from onnx import helper
from torch import Tensor, nn

from otx_opt.entities.report import CascadeStage
from otx_opt.network.conversion import appended
from otx_opt.network.finishing import onnx_of
from otx_opt.runtimes.ir import forget_raw_outputs
from otx_opt.runtimes.onnxruntime import OnnxFile
from otx_opt.task.cascading import Cascading


class Decision(nn.Module):
    """From a stage's scores to those scores on the original's scale, and whether they are sure enough to stand."""

    def __init__(self, cascading: Cascading, stage: CascadeStage) -> None:
        super().__init__()
        self._confidence, self._gain, self._threshold = cascading.confidence, stage.gain, stage.threshold
        self.eval()

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores * self._gain
        return scores, self._confidence(scores) >= (self._threshold or 0)


def joined(
    models: Sequence[ov.Model | OnnxFile], stages: Sequence[CascadeStage], cascading: Cascading
) -> ov.Model | OnnxFile:
    """The result has the input and the output of its parts, in their format."""
    if isinstance(models[0], OnnxFile):
        parts = [onnx.load_from_string(each.content) for each in models]
        return OnnxFile(joined_onnx(parts, stages, cascading).SerializeToString())
    return joined_irs(models, stages, cascading)


def joined_irs(models: Sequence[ov.Model], stages: Sequence[CascadeStage], cascading: Cascading) -> ov.Model:
    first = models[0].clone()
    forget_raw_outputs(first)
    (image,), names, own = first.get_parameters(), first.output(0).names, first.output(0).node.input_value(0)
    if len(models) == 1:
        return ov.Model([own], [image])
    scores, is_sure = appended(Decision(cascading, stages[0]), [own])
    own.tensor.set_names(set())

    standing, rest = ops.parameter(own.shape, np.float32), joined_irs(models[1:], stages[1:], cascading)
    branch, early_exit = ops.if_op(is_sure), ov.Model([standing], [standing])
    branch.set_then_body(early_exit)
    branch.set_else_body(rest)
    branch.set_input(scores, standing, None)
    branch.set_input(image.output(0), None, rest.get_parameters()[0])
    model = ov.Model([branch.set_output(early_exit.results[0], rest.results[0])], [image], "cascade")
    model.output(0).tensor.set_names(names)
    return model


def joined_onnx(
    models: Sequence[onnx.ModelProto], stages: Sequence[CascadeStage], cascading: Cascading
) -> onnx.ModelProto:
    (image,), (output,) = models[0].graph.input, models[0].graph.output
    example = torch.zeros([side.dim_value for side in output.type.tensor_type.shape.dim])

    def graph_of(parts: Sequence[onnx.GraphProto], node: onnx.NodeProto, inputs: Sequence[object]) -> onnx.GraphProto:
        result = helper.make_value_info(node.output[0], output.type)
        nodes, weights = ([each for part in parts for each in getattr(part, kind)] for kind in ("node", "initializer"))
        return helper.make_graph([*nodes, node], node.output[0], inputs, [result], weights)

    def from_stage(place: int, name: str, inputs: Sequence[object] = ()) -> onnx.GraphProto:
        """An inner graph reads the image, and the scores before it, from the graph around it."""
        own = _part(models[place], f"stage{place}/", image.name)
        if place == len(models) - 1:
            return graph_of([own], helper.make_node("Identity", [own.output[0].name], [name]), inputs)
        exported = onnx_of(torch.export.export(Decision(cascading, stages[place]), (example,)), ["scores", "is_sure"])
        decision = _part(exported, f"decision{place}/", own.output[0].name)
        scores, is_sure = (each.name for each in decision.output)
        early_exit = graph_of([], helper.make_node("Identity", [scores], [f"exit{place}"]), [])
        rest = from_stage(place + 1, f"after{place}")
        branch = helper.make_node("If", [is_sure], [name], then_branch=early_exit, else_branch=rest)
        return graph_of([own, decision], branch, inputs)

    opsets = {each.domain: each for model in models for each in model.opset_import}
    graph = from_stage(0, output.name, [image])
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=models[0].ir_version)


def _part(model: onnx.ModelProto, prefix: str, source: str) -> onnx.GraphProto:
    """With names of its own, and reading `source` in place of its input."""
    graph = onnx.compose.add_prefix_graph(model.graph, prefix)
    for node in graph.node:
        node.input[:] = [source if name == graph.input[0].name else name for name in node.input]
    return graph
