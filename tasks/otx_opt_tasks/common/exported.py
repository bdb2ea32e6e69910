"""Models that come as ONNX or OpenVINO IR files."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import yaml
from openvino.preprocess import PrePostProcessor

from otx_opt import (
    Description,
    ExportedNetwork,
    InputError,
    Interface,
    LabelSchemaEntity,
    Port,
    Preprocessing,
    first_line,
    fold_constants,
    read_model,
)
from otx_opt_tasks.common import ultralytics
from otx_opt_tasks.common.model_api import model_info, stated_preprocessing

_USUAL_SIDE = 224
_ONLY_MOVING = ("Convert", "Reshape", "Squeeze", "Unsqueeze")


@dataclass
class ModelFile:
    path: Path
    graph: ov.Model
    """For one image of `size`, in f32 with its channels first."""
    size: tuple[int, int]
    metadata: dict[str, Any]
    """Ultralytics', or else empty."""

    def misfit(self, valid: str) -> InputError:
        found = ", ".join(f"{min(each.names, default='?')} {each.partial_shape}" for each in self.graph.outputs)
        return InputError(
            f"{self.path} has the outputs {found}. {valid} The task `generic` takes a model with any outputs."
        )


@dataclass
class Reading:
    """What a task finds in a file."""

    raw: list[ov.Output]
    given: Sequence[ov.Output]
    """The file's outputs that follow from those."""
    architecture: dict[str, Any] = field(default_factory=dict)
    """What the task needs to know to make them again."""
    is_yolo: bool = False


def load_exported(
    path: Path, size: tuple[int, int] | None, task: str, read: Callable[[ModelFile], Reading]
) -> ExportedNetwork:
    """`size` counts where the file leaves its own open."""
    graph, metadata = read_model(path), ultralytics.metadata_of(path)
    if len(graph.inputs) != 1 or graph.input(0).partial_shape.rank != 4:
        shapes = ", ".join(str(each.partial_shape) for each in graph.inputs)
        raise InputError(f"{path} has the inputs {shapes}. Valid: one image input with four dimensions.")
    described = Description.read(graph) if Description.is_in(graph) else None
    if described and described.takes_photos:
        raise InputError(f"{path} has its preprocessing embedded. Give the model that it was exported from.")
    ultralytics.check_task(metadata, path, task)

    info, image = model_info(graph), _port(graph.input(0), "image")
    channels_last = image.shape[3] in (1, 3) and image.shape[1] not in (1, 3)
    channels, *own = [image.shape[axis] for axis in ((3, 1, 2) if channels_last else (1, 2, 3))]
    stated = size or metadata.get("imgsz") or [int(info.get(f"orig_{side}", 0)) for side in ("height", "width")]
    stated = described.preprocessing.input_size if described and not size else stated
    height, width = (side if side > 0 else other for side, other in zip(own, stated, strict=True))
    channels, size = channels if channels > 0 else 3, (height or _USUAL_SIDE, width or _USUAL_SIDE)
    if channels not in (1, 3):
        raise InputError(f"{path} has the input {graph.input(0).partial_shape}. Valid: images of 1 or 3 channels.")
    graph = _for_one_image(graph, path, (1, channels, *size), channels_last)
    reading = read(ModelFile(path, graph, size, metadata))
    outputs = [_port(each, f"output{place}") for place, each in enumerate(reading.given)]

    is_yolo = bool(metadata) or info.get("model_type") == "YOLO"
    if described:
        steps = described.preprocessing.changed(input_size=size)
    elif is_yolo or (reading.is_yolo and not info):
        steps = ultralytics.preprocessing_for(metadata, size, channels)
    elif info or image.dtype == "uint8":
        steps = stated_preprocessing(info, size, channels, path)
    else:
        steps = Preprocessing(input_size=size, **({"mean": 0.449, "std": 0.226} if channels == 1 else {}))

    raw = [each if each.element_type == ov.Type.f32 else ops.convert(each, "f32").output(0) for each in reading.raw]
    network = ExportedNetwork.of(
        _with_distinct_names(ov.Model(raw, graph.get_parameters(), graph.friendly_name).clone()),
        steps,
        architecture={"source": "file", "name": path.name} | reading.architecture,
        # Tools differ on what Model API's keys mean, so even those are tested on the data.
        has_own_preprocessing=bool(described or metadata),
        takes_unknown_size=not (height and width),
    )
    if described:
        network.label_schema = described.label_schema
        return network
    names = LabelSchemaEntity.from_labels(info["labels"].split()) if "labels" in info else None
    network.label_schema = ultralytics.labels_in(metadata) if metadata else names
    network.architecture["interface"] = _interface(path, image, outputs, channels_last, info, metadata).model_dump()
    if channels_last or image.dtype != "float32":
        network.key_notes.append(
            f"{path.name} takes {image.dtype} of shape {image.shape}. openvino.xml takes float32 with its channels "
            "first, as (1, channels, height, width)."
        )
    return network


def only_output(file: ModelFile, name: str) -> ov.Output:
    """OTX's exports add saliency maps and features beside the output of this name."""
    outputs = file.graph.outputs
    outputs = outputs if len(outputs) == 1 else [each for each in outputs if name in each.names]
    if len(outputs) != 1:
        raise file.misfit(f"Valid: one, or one that is named '{name}'.")
    return outputs[0]


def before_activation(output: ov.Output) -> tuple[ov.Output, str | None]:
    """The logits behind one of the file's outputs, and what turns them into it: softmax, sigmoid, argmax or nothing."""
    given = value = output.node.input_value(0)
    while value.node.get_type_name() in _ONLY_MOVING:
        value = value.node.input_value(0)
    kind, scores = value.node.get_type_name(), value.node.input_value(0) if value.node.inputs() else value
    if kind == "Sigmoid":
        return scores, "sigmoid"
    if kind in ("Softmax", "TopK") and value.node.get_attributes()["axis"] % len(scores.partial_shape) == 1:
        if kind == "Softmax":
            return scores, "softmax"
        if value.index == 1 and value.partial_shape[1] == 1:
            return scores, "argmax"
    return given, None


def _with_distinct_names(graph: ov.Model) -> ov.Model:
    """NNCF tells nodes apart by their names."""
    uses = Counter[str]()
    for node in graph.get_ordered_ops():
        uses[name := node.get_friendly_name()] += 1
        node.set_friendly_name(name if uses[name] == 1 else f"{name}/{uses[name]}")
    return graph


def _port(value: ov.Output, unnamed: str) -> Port:
    shape = [side.get_length() if side.is_static else -1 for side in value.partial_shape]
    # An ONNX file's own name for an output is also that of its last node.
    own = value.node.get_friendly_name().removesuffix("/sink_port_0")
    name = own if own in value.names else value.any_name if value.names else unnamed
    return Port(name=name, shape=shape, dtype=value.element_type.to_dtype().name)


def _interface(
    path: Path, image: Port, outputs: list[Port], channels_last: bool, info: dict[str, str], metadata: dict[str, Any]
) -> Interface:
    is_onnx = path.suffix.lower() == ".onnx"
    return Interface(
        format="onnx" if is_onnx else "openvino",
        input=image,
        outputs=outputs,
        channels_last=channels_last,
        properties=ultralytics.onnx_properties(path) if is_onnx else {},
        model_info=info,
        folder=re.sub(r"[^A-Za-z0-9-]+", "_", path.stem)[:80] + "_openvino_model" if metadata else None,
        metadata_yaml=yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True) if metadata else None,
    )


def _for_one_image(graph: ov.Model, path: Path, shape: tuple[int, ...], channels_last: bool) -> ov.Model:
    if channels_last or graph.input(0).element_type != ov.Type.f32:
        adapter = PrePostProcessor(graph)
        adapter.input().model().set_layout(ov.Layout("NHWC" if channels_last else "NCHW"))
        adapter.input().tensor().set_element_type(ov.Type.f32).set_layout(ov.Layout("NCHW"))
        graph = adapter.build()
    given = ov.PartialShape(graph.input(0).partial_shape)
    try:
        if given[0].is_static and given[0].get_length() > 1:
            _free_the_batch(graph, given[0].get_length())
        graph.reshape(shape)
    except RuntimeError as error:
        raise InputError(
            f"{path} has the input {given}, and cannot take {list(shape)}: {first_line(error)}. Export it for one "
            "image, or set preprocessing.input_size to the size that it was trained at."
        ) from error
    return graph


def _free_the_batch(graph: ov.Model, batch: int) -> None:
    """A file for a fixed number of images has that number in its reshapes, and may have it in its constants."""
    fold_constants(graph)
    for node in graph.get_ops():
        for port in node.inputs():
            if (source := port.get_source_output().node).get_type_name() != "Constant":
                continue
            values = source.data
            if node.get_type_name() == "Reshape" and values[0] > 0 and values[0] % batch == 0:
                port.replace_source_output(ops.constant(np.array([values[0] // batch, *values[1:]])).output(0))
            elif values.ndim > 2 and len(values) == batch and (values == values[:1]).all():
                port.replace_source_output(ops.constant(values[:1].copy()).output(0))
    (image,) = graph.get_parameters()
    image.set_partial_shape(ov.PartialShape([1, *list(image.get_partial_shape())[1:]]))
    graph.validate_nodes_and_infer_types()
