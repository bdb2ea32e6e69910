"""Models that come as ONNX or OpenVINO IR files."""

from collections.abc import Callable
from pathlib import Path

import openvino as ov
import openvino.opset13 as ops
from openvino.preprocess import PrePostProcessor

from otx_opt import Description, InputError, LabelSchemaEntity, Network, Preprocessing, read_model

_QUANTIZED = {"FakeQuantize", "QuantizeLinear", "DequantizeLinear"}


def load_exported(path: Path, raw_outputs: Callable[[ov.Model, Path, tuple[int, int]], ov.Output]) -> Network:
    """`raw_outputs` finds the task's tensor in the graph, given the input size."""
    graph = read_model(path)
    if any(node.get_type_name() in _QUANTIZED for node in graph.get_ops()):
        raise InputError(f"{path} is already quantized. Give the float model that it was made from.")
    shape = graph.inputs[0].partial_shape
    if len(graph.inputs) != 1 or shape.rank != 4:
        shapes = ", ".join(str(each.partial_shape) for each in graph.inputs)
        raise InputError(f"{path} has the inputs {shapes}. Valid: one image input with four dimensions.")
    if Description.is_in(graph):
        described = Description.read(graph)
        raw = raw_outputs(graph, path, described.preprocessing.input_size)
        graph = ov.Model([raw], graph.get_parameters(), graph.friendly_name)
        return Network(None, described.preprocessing, label_schema=described.label_schema, graph=graph)

    sides = [side.get_length() if side.is_static else None for side in shape]
    channels_last = sides[3] in (1, 3) and sides[1] not in (1, 3)
    channels, height, width = (sides[3], sides[1], sides[2]) if channels_last else sides[1:]
    channels, size = channels or 3, (height or 224, width or 224)
    info = {key: value.astype(str) for key, value in _model_info(graph).items()}
    takes_bytes = graph.inputs[0].element_type == ov.Type.u8
    if info or takes_bytes:
        # Model API's defaults: raw pixel values, stretched to size.
        mean, scale = (info.get(key, "").split() for key in ("mean_values", "scale_values"))
        preprocessing = Preprocessing(
            input_size=size,
            mean=tuple(float(value) / 255 for value in mean or [0] * channels),
            std=tuple(float(value) / 255 for value in scale or [1] * channels),
            resize="crop" if info.get("resize_type") == "crop" else "stretch",
            crop_pct=1,
            antialias=False,
        )
    elif channels == 1:
        preprocessing = Preprocessing(input_size=size, mean=(0.449,), std=(0.226,))
    else:
        preprocessing = Preprocessing(input_size=size)

    raw = raw_outputs(graph, path, size)
    if raw.element_type != ov.Type.f32:
        raw = ops.convert(raw, ov.Type.f32).output(0)
    graph = ov.Model([raw], graph.get_parameters(), graph.friendly_name)
    if channels_last or graph.input(0).element_type != ov.Type.f32:
        adapter = PrePostProcessor(graph)
        adapter.input().model().set_layout(ov.Layout("NHWC" if channels_last else "NCHW"))
        adapter.input().tensor().set_element_type(ov.Type.f32).set_layout(ov.Layout("NCHW"))
        graph = adapter.build()
    names = info.get("labels", "").split()
    labels = LabelSchemaEntity.from_labels(names) if names else None
    return Network(None, preprocessing, label_schema=labels, graph=graph, has_own_preprocessing=bool(info))


def _model_info(graph: ov.Model) -> dict[str, ov.OVAny]:
    if not graph.has_rt_info(["model_info"]):
        return {}
    keys = ("labels", "mean_values", "scale_values", "resize_type")
    return {key: graph.get_rt_info(["model_info", key]) for key in keys if graph.has_rt_info(["model_info", key])}


def only_output(graph: ov.Model, path: Path, name: str) -> ov.Output:
    """OTX's exports add saliency maps and features beside the output of this name."""
    outputs = graph.outputs if len(graph.outputs) == 1 else [each for each in graph.outputs if name in each.names]
    if len(outputs) != 1:
        raise InputError(f"{path} has {len(graph.outputs)} outputs. Valid: one, or one that is named '{name}'.")
    return outputs[0].node.input_value(0)
