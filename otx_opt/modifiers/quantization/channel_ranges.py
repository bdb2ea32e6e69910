"""Per-channel activation ranges, where the runtime gives them for free.

In MobileNet-like models a few channels can be a hundred times larger than the rest, and one range for
the tensor rounds the rest to zero. A convolution sums over channels and needs that one range. Pooling,
element-wise operations and depthwise convolutions do not, but NNCF gives most of them one all the same.
"""

from collections.abc import Iterable

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from otx_opt.runtimes.openvino import CompiledModel


def gains_from_channel_ranges(quantized: ov.Model) -> bool:
    return any(_is_gate(node) or _can_split(node) for node in quantized.get_ops())


def with_channel_ranges(quantized: ov.Model, graph: ov.Model, inputs: Iterable[np.ndarray]) -> ov.Model:
    """Changes `quantized`, with ranges measured on `graph`, its float original."""
    for node in quantized.get_ordered_ops():
        if _is_gate(node):
            node.output(0).replace(node.input_value(0))
    probe = graph.clone()
    float_nodes = {node.get_friendly_name(): node for node in probe.get_ops()}
    quantizers = [
        node
        for node in quantized.get_ordered_ops()
        if _can_split(node) and node.input_value(0).node.get_friendly_name() in float_nodes
    ]
    if not quantizers:
        return quantized

    extremes = []
    for quantizer in quantizers:
        source = quantizer.input_value(0)
        tensor = float_nodes[source.node.get_friendly_name()].output(source.index)
        extremes += [
            ops.reduce_max(ops.negative(tensor), [0, 2, 3], True),
            ops.reduce_max(tensor, [0, 2, 3], True),
        ]
    request = CompiledModel(ov.Model(extremes, probe.get_parameters())).request
    largest = [np.zeros(extreme.get_output_shape(0), np.float32) for extreme in extremes]
    for batch in inputs:
        for known, seen in zip(largest, request.infer([batch]).to_tuple(), strict=True):
            np.maximum(known, seen, out=known)

    for quantizer, below, above in zip(quantizers, largest[::2], largest[1::2], strict=True):
        # A channel that was silent on these images may not be on others.
        width = np.maximum(below + above, max(0.05 * np.median(below + above), 1e-4))
        low, high = (ops.constant(bound.astype(np.float32)) for bound in _with_exact_zero(-below, width))
        for port, bound in zip((1, 2, 3, 4), (low, high, low, high), strict=True):
            quantizer.input(port).replace_source_output(bound.output(0))
    quantized.validate_nodes_and_infer_types()
    return quantized


def _with_exact_zero(low: np.ndarray, width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Integer kernels round the zero point, so the range must put zero on a level."""
    step = width / 254
    low = np.floor(low / step) * step
    return low, low + 255 * step


def _is_gate(node: ov.Node) -> bool:
    """Squeeze-excite gates are one value per channel, so they cost nothing to leave in float."""
    return (
        node.get_type_name() == "FakeQuantize"
        and list(node.get_output_partial_shape(0))[2:] == [1, 1]
        and all(reader.get_node().get_type_name() == "Multiply" for reader in node.output(0).get_target_inputs())
    )


def _can_split(node: ov.Node) -> bool:
    if node.get_type_name() != "FakeQuantize" or (shape := node.get_output_partial_shape(0)).rank != 4:
        return False
    readers = node.output(0).get_target_inputs()
    return (
        shape[1].is_static
        and list(shape)[2:] != [1, 1]
        and np.prod(node.input_value(1).shape) == 1
        and all(_is_channel_wise(reader.get_node(), shape[1].get_length()) for reader in readers)
    )


def _is_channel_wise(node: ov.Node, channels: int) -> bool:
    if node.get_type_name() == "GroupConvolution":
        return node.input_value(1).shape[2] == 1
    if node.get_type_name() == "ReduceMean":
        return list(node.get_output_partial_shape(0))[1:2] == [channels]
    return node.get_type_name() in ("Add", "Multiply", "AvgPool")
