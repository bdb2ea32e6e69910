"""INT8 as standard QDQ, by ONNX Runtime's own quantizer: it runs a layer in INT8 only with quantizers on both sides."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.modifiers.quantization.scopes import unquantized_nodes
from otx_opt.network.network import Network
from otx_opt.quiet import errors_only

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def quantize_onnx(
    model: onnx.ModelProto, network: Network, calibration: Iterable[np.ndarray], settings: QuantizationSettings
) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    nodes, batches = model.graph.node, iter(calibration)
    has_attention = any(
        node.op_type in ("Softmax", "Attention") and node.name not in _last_steps(model) for node in nodes
    )
    outside = unquantized_nodes(settings, network, [node.name for node in nodes])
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
            nodes_to_exclude=sorted(_last_steps(model) | outside),
            extra_options={"CalibMovingAverage": settings.range_estimator != "minmax"},
        )
        return onnx.load(result)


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
