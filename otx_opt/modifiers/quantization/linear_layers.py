"""Linear layers over many tokens, written as 1x1 convolutions.

On some CPUs OpenVINO's INT8 matrix product is no faster than its float one, while its INT8 convolution
does the same sums in under half the time. A transformer gains nothing from INT8 there without this.
"""

import math
from enum import StrEnum

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops

from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO

_FEWEST_TOKENS = 16
_WORTHWHILE = 1.2
_WORTH_THE_HARM = 1.5


def token_layers(graph: ov.Model) -> list[ov.Node]:
    return [
        node
        for node in graph.get_ordered_ops()
        if node.get_type_name() == "MatMul"
        and not node.get_transpose_a()
        and node.input_value(1).node.get_type_name() == "Constant"
        and len(node.input_value(1).shape) == 2
        and node.get_output_partial_shape(0).is_static
        and math.prod(list(node.shape)[:-1]) >= _FEWEST_TOKENS
    ]


class LinearForm(StrEnum):
    """How a model's linear layers over many tokens are best run on this CPU."""

    INT8 = "int8"
    CONVOLUTIONS = "convolutions"
    FLOAT = "float"


def best_linear_form(graph: ov.Model) -> LinearForm:
    """Times the graph's largest such layer."""
    layers = token_layers(graph)
    if not layers:
        return LinearForm.INT8
    largest = max(layers, key=multiply_adds)
    tokens = ops.parameter(largest.input_value(0).shape, np.float32)
    weights = ops.constant(largest.input_value(1).node.data)
    product = ov.Model([ops.matmul(tokens, weights, False, largest.get_transpose_b())], [tokens])
    example = nncf.Dataset([np.random.default_rng(0).standard_normal(tuple(tokens.shape), np.float32)])
    quantized = nncf.quantize(product, example, subset_size=1)
    convolutions = [node for node in graph.get_ops() if node.get_type_name() == "Convolution"]
    # Behind a convolutional backbone they take little of the time, and SmoothQuant would slow that backbone down.
    if sum(map(multiply_adds, layers)) < sum(map(multiply_adds, convolutions)):
        return LinearForm.INT8 if _speedup(product, quantized) > _WORTH_THE_HARM else LinearForm.FLOAT
    rewritten = nncf.quantize(as_convolutions(product), example, subset_size=1)
    return LinearForm.CONVOLUTIONS if _speedup(quantized, rewritten) > _WORTHWHILE else LinearForm.INT8


def _speedup(before: ov.Model, after: ov.Model) -> float:
    return timing.timer.compare([Deployment(OPENVINO, graph, "default") for graph in (before, after)], 0.5)[1].speedup


def multiply_adds(node: ov.Node) -> int:
    if node.get_output_partial_shape(0).is_dynamic:
        return 0
    shape = list(node.shape)
    outputs = shape[-1] if node.get_type_name() == "MatMul" else shape[1]
    return math.prod(shape) * math.prod(node.input_value(1).shape) // outputs


def as_convolutions(graph: ov.Model) -> ov.Model:
    """The same function. New nodes get names that are the same on every call."""
    graph = graph.clone()
    images: dict[tuple[str, int], ov.Node] = {}
    for node in token_layers(graph):
        name, source, shape = node.get_friendly_name(), node.input_value(0), list(node.shape)
        weights = node.input_value(1).node.data
        weights = np.ascontiguousarray(weights if node.get_transpose_b() else weights.T)
        # Layers that read the same tokens go on sharing them, and so one quantizer.
        key = (source.node.get_friendly_name(), source.index)
        if key not in images:
            row = ops.reshape(source, [1, 1, -1, weights.shape[1]], False, name=f"{name}/row")
            images[key] = ops.transpose(row, [0, 3, 1, 2], name=f"{name}/image")
        filters = ops.constant(weights[:, :, None, None], name=f"{name}/filters")
        result = ops.convolution(images[key], filters, [1, 1], [0, 0], [0, 0], [1, 1], name=name)

        # The bias moves along, because the runtime fuses it only if it comes straight after.
        replaced, (reader, *others) = node, (each.get_node() for each in node.output(0).get_target_inputs())
        bias = reader.input_value(1).node if reader.get_type_name() == "Add" and not others else None
        if (
            bias is not None
            and bias.get_type_name() == "Constant"
            and bias.data.size == bias.data.shape[-1] == shape[-1]
        ):
            offsets = ops.constant(bias.data.reshape(1, -1, 1, 1), name=f"{name}/bias")
            replaced, result = reader, ops.add(result, offsets, name=reader.get_friendly_name())
        row = ops.transpose(result, [0, 2, 3, 1], name=f"{name}/back")
        tokens = ops.reshape(row, shape, False)
        replaced.output(0).replace(tokens.output(0))
        tokens.set_friendly_name(f"{name}/tokens")
    graph.validate_nodes_and_infer_types()
    return graph
