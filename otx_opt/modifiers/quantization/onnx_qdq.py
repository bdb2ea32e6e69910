"""INT8 as standard QDQ, by ONNX Runtime's own quantizer: it runs a layer in INT8 only with quantizers on both sides."""

import copy
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.modifiers.quantization.scopes import unquantized_nodes
from otx_opt.network.network import Network
from otx_opt.quiet import errors_only
from otx_opt.runtimes.onnxruntime import OnnxFile, OnnxSession

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def quantize_onnx(
    model: onnx.ModelProto, network: Network, calibration: Iterable[np.ndarray], settings: QuantizationSettings
) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    last_steps = _last_steps(model)
    outside = last_steps | unquantized_nodes(settings, network, [node.name for node in model.graph.node])
    weights = {each.name for each in model.graph.initializer}
    linear = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights]
    # A convolutional model with a little attention, such as YOLO11, is quantized as any convolutional one.
    attends = any(node.op_type in ("Softmax", "Attention") and node.name not in last_steps for node in model.graph.node)
    if has_attention := attends and len(linear) > 1:
        model = _smoothed(model, [node.name for node in linear if node.name not in outside], calibration, settings)
    elif attends:
        outside |= {node.name for node in model.graph.node if node.op_type in ("Softmax", "MatMul")}
    batches = iter(calibration)
    reader = SimpleNamespace(get_next=lambda: next(({"image": batch} for batch in batches), None))
    with tempfile.TemporaryDirectory() as folder, errors_only(""):
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            result,
            reader,
            quant_format=QuantFormat.QDQ,
            # A transformer's norms and softmaxes do not survive 8 bits.
            op_types_to_quantize=list(_WEIGHTED) if has_attention else None,
            per_channel=settings.channel_weights,
            reduce_range=settings.overflow_fix == "enable",
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            nodes_to_exclude=sorted(outside),
            extra_options={"CalibMovingAverage": settings.range_estimator != "minmax"},
        )
        return onnx.load(result)


def _smoothed(
    model: onnx.ModelProto, layers: Collection[str], calibration: Iterable[np.ndarray], settings: QuantizationSettings
) -> onnx.ModelProto:
    """SmoothQuant (Xiao et al., 2023): moves the range of a linear layer's largest input channels into its weights."""
    alpha, smoothed = settings.smooth_quant_alpha, copy.deepcopy(model)
    graph, readers = smoothed.graph, defaultdict[str, list[onnx.NodeProto]](list)
    weights, uses = (
        {each.name: each for each in graph.initializer},
        Counter(name for node in graph.node for name in node.input),
    )
    for node in graph.node:
        if node.name in layers and len(weights[node.input[1]].dims) == 2 and uses[node.input[1]] == 1:
            readers[node.input[0]].append(node)
    scaling = {}
    for source, largest in _channel_ranges(model, list(readers), calibration).items():
        # Each as (inputs, outputs).
        turned = [any(each.name == "transB" and each.i for each in node.attribute) for node in readers[source]]
        matrices = [numpy_helper.to_array(weights[node.input[1]]) for node in readers[source]]
        matrices = [each.T if is_turned else each for each, is_turned in zip(matrices, turned, strict=True)]
        factors = (largest + 1e-6) ** alpha / (np.abs(np.hstack(matrices)).max(1) + 1e-6) ** (1 - alpha)
        factors = np.maximum(factors, 0.01 * np.quantile(factors, 0.9)).astype(np.float32)
        for node, matrix, is_turned in zip(readers[source], matrices, turned, strict=True):
            scaled = matrix * factors[:, None]
            weights[node.input[1]].CopyFrom(numpy_helper.from_array(scaled.T if is_turned else scaled, node.input[1]))
            node.input[0] = f"{source}/smoothed"
        graph.initializer.append(numpy_helper.from_array(1 / factors, f"{source}/smoothing"))
        product = helper.make_node("Mul", [source, f"{source}/smoothing"], [f"{source}/smoothed"], f"{source}/smooth")
        scaling[readers[source][0].name] = [product]
    nodes = [copy.deepcopy(each) for node in graph.node for each in (*scaling.get(node.name, ()), node)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return smoothed


def _channel_ranges(
    model: onnx.ModelProto, values: list[str], calibration: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """The mean, over images, of each channel's largest magnitude."""
    if not values:
        return {}
    watched = copy.deepcopy(model)
    watched.graph.ClearField("output")
    watched.graph.output.extend(map(helper.make_empty_tensor_value_info, values))
    session = OnnxSession(OnnxFile(watched.SerializeToString()))
    each = [
        [np.abs(value).reshape(-1, value.shape[-1]).max(0) for value in session.outputs(batch)] for batch in calibration
    ]
    return {name: np.mean(ranges, 0) for name, ranges in zip(values, zip(*each, strict=True), strict=True)}


def _last_steps(model: onnx.ModelProto) -> set[str]:
    """The nodes that feed no weighted layer."""
    feeding: set[str] = set()
    last = set()
    for node in reversed(model.graph.node):
        if node.op_type in _WEIGHTED or feeding.intersection(node.output):
            feeding.update(node.input)
        else:
            last.add(node.name)
    return last
