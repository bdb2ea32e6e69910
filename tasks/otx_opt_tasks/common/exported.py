"""Models that come as ONNX or OpenVINO IR files."""

from collections.abc import Callable
from pathlib import Path

import openvino as ov
import openvino.opset13 as ops
from openvino.preprocess import PrePostProcessor

from otx_opt import Description, ExportedNetwork, InputError, LabelSchemaEntity, Network, Preprocessing, read_model
from otx_opt_tasks.common.model_api import model_info, stated_preprocessing

_USUAL_SIDE = 224


def load_exported(path: Path, raw_outputs: Callable[[ov.Model, Path, tuple[int, int]], ov.Output]) -> Network:
    """`raw_outputs` finds the task's tensor in the graph, given the input size."""
    graph = read_model(path)
    shape, element = graph.inputs[0].partial_shape, graph.inputs[0].element_type
    if len(graph.inputs) != 1 or shape.rank != 4:
        shapes = ", ".join(str(each.partial_shape) for each in graph.inputs)
        raise InputError(f"{path} has the inputs {shapes}. Valid: one image input with four dimensions.")
    if Description.is_in(graph):
        described = Description.read(graph)
        if described.takes_photos:
            raise InputError(f"{path} has its preprocessing embedded. Give the model that it was exported from.")
        raw = raw_outputs(graph, path, described.preprocessing.input_size)
        graph = ov.Model([raw], graph.get_parameters(), graph.friendly_name)
        return ExportedNetwork.of(graph, described.preprocessing, label_schema=described.label_schema)

    info, sides = model_info(graph), [side.get_length() if side.is_static else None for side in shape]
    channels_last = sides[3] in (1, 3) and sides[1] not in (1, 3)
    channels, height, width = (sides[3], sides[1], sides[2]) if channels_last else sides[1:]
    height, width = height or int(info.get("orig_height", 0)), width or int(info.get("orig_width", 0))
    channels, size = channels or 3, (height or _USUAL_SIDE, width or _USUAL_SIDE)
    if info or element == ov.Type.u8:
        preprocessing = stated_preprocessing(info, size, channels, path)
    elif channels == 1:
        preprocessing = Preprocessing(input_size=size, mean=(0.449,), std=(0.226,))
    else:
        preprocessing = Preprocessing(input_size=size)

    raw = raw_outputs(graph, path, size)
    if raw.element_type != ov.Type.f32:
        raw = ops.convert(raw, ov.Type.f32).output(0)
    graph = ov.Model([raw], graph.get_parameters(), graph.friendly_name)
    names = info.get("labels", "").split()
    # Tools differ on what Model API's keys mean, so even these are tested on the data.
    network = ExportedNetwork.of(
        graph, preprocessing, has_own_preprocessing=False, takes_unknown_size=not (height and width)
    )
    network.label_schema = LabelSchemaEntity.from_labels(names) if names else None
    if channels_last or element != ov.Type.f32:
        adapter = PrePostProcessor(graph)
        adapter.input().model().set_layout(ov.Layout("NHWC" if channels_last else "NCHW"))
        adapter.input().tensor().set_element_type(ov.Type.f32).set_layout(ov.Layout("NCHW"))
        network.graph = adapter.build()
        network.key_notes.append(
            f"{path.name} takes {element.get_type_name()} of shape {shape}. The result takes f32 with its channels "
            "first, as (1, channels, height, width)."
        )
    return network


def only_output(graph: ov.Model, path: Path, name: str) -> ov.Output:
    """OTX's exports add saliency maps and features beside the output of this name."""
    outputs = graph.outputs if len(graph.outputs) == 1 else [each for each in graph.outputs if name in each.names]
    if len(outputs) != 1:
        raise InputError(f"{path} has {len(graph.outputs)} outputs. Valid: one, or one that is named '{name}'.")
    return outputs[0].node.input_value(0)
