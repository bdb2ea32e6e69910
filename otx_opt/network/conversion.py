"""From PyTorch to OpenVINO."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from openvino._offline_transformations import compress_quantize_weights_transformation
from torch import nn

from otx_opt.errors import InputError, first_line
from otx_opt.network.quantizers import QUANTIZERS


def convert(module: nn.Module, example: torch.Tensor, shape: Sequence[int] | None = None) -> ov.Model:
    """In `shape`, -1 is a side that may vary."""
    try:
        with torch.no_grad():
            # Traced here rather than by OpenVINO, which would trace twice more to check.
            traced = torch.jit.trace(module, example, check_trace=False)
            graph = ov.convert_model(traced, example_input=example, input=list(shape or example.shape))
    except Exception as error:
        raise InputError(f"The model cannot be exported to OpenVINO: {first_line(error)}") from error
    graph.input(0).tensor.set_names({"image"})
    _name_convolutions(graph, module)
    _name_norm_scales(graph)
    if hasattr(module, QUANTIZERS):
        compress_quantize_weights_transformation(graph)
    return graph


def appended(
    function: Callable[..., Any], inputs: Sequence[ov.Output], shapes: Sequence[Sequence[int]] = ()
) -> list[ov.Output]:
    """Continues a graph with a function of float tensors. In any `shapes` of the inputs, -1 is a side that may vary."""
    declared = list(map(list, shapes or [each.shape for each in inputs]))
    examples = tuple(torch.zeros([2 if side < 0 else side for side in shape]) for shape in declared)
    with torch.no_grad():
        traced = torch.jit.trace(lambda *values: function(*values), examples, check_trace=False)
    ending = ov.convert_model(traced, example_input=examples, input=declared)
    for number, node in enumerate(ending.get_ordered_ops()):
        node.set_friendly_name(f"decoding/{number}")
        for output in node.outputs():
            output.tensor.set_names(set())
    for parameter, value in zip(ending.get_parameters(), inputs, strict=True):
        source = value if value.element_type == ov.Type.f32 else ops.convert(value, "f32").output(0)
        for reader in parameter.output(0).get_target_inputs():
            reader.replace_source_output(source)
    return [each.input_value(0) for each in ending.get_results()]


def _name_convolutions(graph: ov.Model, module: nn.Module) -> None:
    """Folding batch norm into a convolution loses its name, but only scales its filters, which give it away."""
    by_size = defaultdict(list)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            by_size[len(layer.weight), layer.weight.numel()].append((name, layer.weight.detach().numpy()))
    uses: dict[str, int] = defaultdict(int)
    for node in graph.get_ordered_ops():
        if "Convolution" not in node.get_type_name() or node.get_friendly_name().startswith("__module."):
            continue
        weights, filters = node.input_value(1).node, node.get_output_partial_shape(0)[1]
        if weights.get_type_name() != "Constant" or filters.is_dynamic:
            continue
        folded = weights.data.reshape(filters.get_length(), -1)
        if same_size := by_size[len(folded), folded.size]:
            name, _ = max(same_size, key=lambda each: _alignment(folded, each[1].reshape(folded.shape)))
            uses[name] += 1
            node.set_friendly_name(f"__module.{name}/folded/{uses[name]}")


def _name_norm_scales(graph: ov.Model) -> None:
    """A batch norm that follows no convolution becomes a product and a sum, and only the sum keeps its name."""
    for node in graph.get_ops():
        if node.get_type_name() == "Add" and "aten::batch_norm/" in (name := node.get_friendly_name()):
            scale = node.input_value(0).node
            if scale.get_type_name() == "Multiply" and not scale.get_friendly_name().startswith("__module."):
                scale.set_friendly_name(f"{name}/scale")


def _alignment(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.astype(float), second.astype(float)  # the squares of a dead filter underflow in 32 bits
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float((np.abs((first * second).sum(1)) / (lengths + 1e-300)).sum())
