"""Finds a detector's raw outputs in an ONNX or IR file, or in what the user's own module gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from otx_opt import ExportedNetwork, InputError, Preprocessing, appended
from otx_opt_tasks.common import ultralytics
from otx_opt_tasks.common.exported import ModelFile, Reading
from otx_opt_tasks.detection.models.detector import Selection
from otx_opt_tasks.detection.models.rows import rows_of
from otx_opt_tasks.detection.models.yolo import Head

Shape = Sequence[int]
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS_OF_V5 = 3
_USUAL_CONFIDENCE, _USUAL_OVERLAP = 0.25, 0.7
_VALID = {
    "detection": "Valid: a YOLO's (1, 4+classes, cells); `boxes` (1,N,5) with `labels` (1,N); `bboxes`, `scores` and "
    "`labels`; rows (1,N,6) of corners in pixels, score and class; or one output (1,1,N,7).",
    "instance_segmentation": "Valid: a YOLO-seg's (1, 4+classes+K, cells) with its prototypes (1, K, H, W).",
    "keypoints": "Valid: a YOLO-pose's (1, 4+classes+3*keypoints, cells).",
}


def read_detector(file: ModelFile, task: str) -> Reading:
    if task == "detection" and (found := _final_rows(file)):
        layout, given = found
        values = [each.node.input_value(0) for each in given]
        shapes = [[side.get_length() if side.is_static else -1 for side in each.partial_shape] for each in values]
        raw = appended(lambda *outputs: rows_of(layout, outputs, file.size), values, shapes)
        return Reading(raw, given, {"rows": layout})
    given = sorted(file.graph.outputs, key=lambda each: len(each.partial_shape))
    if len(given) > 2 and file.metadata:  # YOLOv5 adds its maps
        given = [each for each in given if len(each.partial_shape) < 5]
    values, *prototypes = (each.node.input_value(0) for each in given)
    if len(values.partial_shape) != 3 or [len(each.partial_shape) for each in prototypes] != [4] * ("seg" in task):
        raise file.misfit(_VALID[task])
    metadata, selection = file.metadata, None
    if metadata.get("end2end") or (metadata.get("args") or {}).get("nms") or _ends_in_a_choice(file):
        values, selection = _before_choice(file, values, task)
    shapes = [list(each.shape) for each in (values, *prototypes) if each.partial_shape.is_static]
    names = len(metadata["names"]) if metadata else None
    is_rt_detr = ultralytics.is_rt_detr(metadata)
    if not (head := head_for(shapes, file.size, task, metadata.get("kpt_shape"), names, is_known=bool(metadata))):
        raise file.misfit(_VALID[task])
    if head.places_first:
        values = ops.transpose(values, [0, 2, 1]).output(0)
    if selection:
        boxes = _example_outputs(file, [values])[0][0, :4]
        head.corners = bool((boxes[2:] >= boxes[:2]).mean() > 0.9)
        head.final_rows, head.selection, head.one_class = True, selection, selection.nms_overlap < 1
    elif is_rt_detr:
        head.in_shares, head.one_class, head.selection = True, True, Selection(0, 1, shapes[0][1])
    return Reading([values, *prototypes], given, {"yolo": head.model_dump(mode="json")}, is_yolo=True)


def head_for(
    shapes: Sequence[Shape],
    size: tuple[int, int],
    task: str,
    keypoints: Sequence[int] | None,
    classes: int | None = None,
    *,
    is_known: bool,
) -> Head | None:
    """None unless these are a YOLO's outputs. One that is not known to be a YOLO must have the usual cells."""
    if len(shapes) != 1 + (task == "instance_segmentation") or len(shapes[0]) != 3:
        return None
    (_, values, places), cells = shapes[0], [_cells(size, strides) for strides in _STRIDES]
    coefficients = shapes[1][1] if len(shapes) > 1 else 0
    if task != "keypoints":
        keypoints = (0, 0)
    elif not keypoints:
        keypoints = ((values - 4 - (classes or 1)) // 3, 3)
    extras = coefficients + math.prod(keypoints)
    objectness = values in [_ANCHORS_OF_V5 * each for each in cells] and places not in cells
    if places_first := objectness or (classes is not None and values != 4 + classes + extras):
        values, places = places, values
    found = values - 4 - objectness - extras
    if found < 1 or found != (classes or found) or not (is_known or objectness or places in cells):
        return None
    if task == "keypoints" and not extras:
        return None
    own: dict[str, Any] = {"coefficients": coefficients, "keypoints": keypoints, "places_first": places_first}
    return Head(classes=found, objectness=objectness, **own)


def own_head(module: Any, task: str) -> Head:
    """Of a module that gives what a YOLO's export gives."""
    side = 64
    try:
        with torch.no_grad():
            outputs = module.eval()(torch.zeros(1, 3, side, side))
        shapes = [list(each.shape) for each in (outputs if isinstance(outputs, tuple | list) else [outputs])]
    except Exception:  # whatever the user's forward() raises, or gives
        shapes = []
    head = head_for(shapes, (side, side), task, getattr(module, "kpt_shape", None), is_known=task != "detection")
    if head is None or head.places_first:
        kinds = "torchvision's SSD, RetinaNet and FCOS, Hugging Face's DETR family, and " * (task == "detection")
        raise InputError(
            f"A {type(module).__name__} is not a model for the task '{task}' that otx-opt knows. Valid: {kinds}modules "
            f"that give what a YOLO's export gives{f', not {shapes}' * bool(shapes)}. The task `generic` takes any."
        )
    return head


def _cells(size: tuple[int, int], strides: Sequence[int]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)


def _final_rows(file: ModelFile) -> tuple[str, list[ov.Output]] | None:
    """The layouts that Model API's `ssd` takes, RT-DETR's, and six columns from anything but a YOLO."""
    outputs = file.graph.outputs

    def named(word: str) -> ov.Output | None:
        return next((each for each in outputs if any(word in name for name in each.names)), None)

    last_sides = [list(each.partial_shape)[-1:] if each.partial_shape.rank.is_static else [] for each in outputs]
    is_rt_detr = ultralytics.is_rt_detr(file.metadata)
    if last_sides == [[6]] and (is_rt_detr or not (file.metadata or _joins(file) or _is_anchored(file))):
        classes = _example_outputs(file, [outputs[0].node.input_value(0)])[0][..., 5]
        return ("centres" if is_rt_detr else "corners", outputs) if (classes == classes.round()).all() else None
    if file.metadata:
        return None
    if last_sides == [[7]] and len(outputs[0].partial_shape) != 3:
        return "caffe", outputs
    if None not in (three := [named("bboxes"), named("scores"), named("labels")]):
        return "bboxes", three
    if three[2] is not None and last_sides.count([5]) == 1:
        return "boxes", [outputs[last_sides.index([5])], three[2]]
    return ("caffe", outputs) if last_sides == [[7]] and not _is_anchored(file) else None


def _is_anchored(file: ModelFile) -> bool:
    """YOLOv5 has 6 or 7 values for one or two classes."""
    return any(file.graph.output(0).partial_shape[1] == _ANCHORS_OF_V5 * _cells(file.size, each) for each in _STRIDES)


def _ends_in_a_choice(file: ModelFile) -> bool:
    """For a YOLO that has lost its metadata."""
    kinds = {node.get_type_name() for node in file.graph.get_ops()}
    return bool(kinds & {"NonMaxSuppression", "TopK"}) and not ultralytics.is_rt_detr(file.metadata)


def _joins(file: ModelFile) -> list[ov.Node]:
    """Where a YOLO puts the boxes and the scores of all its cells together."""
    cells = [_cells(file.size, each) for each in _STRIDES]
    return [
        node
        for node in file.graph.get_ordered_ops()
        if node.get_type_name() == "Concat" and node.output(0).partial_shape.is_static
        if len(node.shape) == 3 and node.get_axis() % 3 == 1 and node.shape[2] in cells and node.shape[1] > 4
    ]


def _before_choice(file: ModelFile, rows: ov.Output, task: str) -> tuple[ov.Output, Selection]:
    """The values of all places, and the settings with which the file chooses among them."""
    if not (joins := _joins(file)):
        raise file.misfit(_VALID[task])
    nodes = file.graph.get_ordered_ops()
    later = nodes[[node.name for node in nodes].index(joins[-1].name) :]

    def setting(kind: str, port: int, otherwise: float) -> float:
        inputs = (node.input_value(port) for node in later if node.get_type_name() == kind)
        scalars = [each for each in inputs if each.element_type.is_real() and each.partial_shape.is_static]
        return round(float(_example_outputs(file, scalars[:1])[0].ravel()[0]), 4) if scalars else otherwise

    has_nms = (file.metadata.get("args") or {}).get("nms") and not file.metadata.get("end2end")
    overlap, count = setting("NonMaxSuppression", 3, _USUAL_OVERLAP if has_nms else 1), rows.partial_shape[1]
    most = count.get_length() if count.is_static else Head(classes=1).selection.most
    return joins[-1].output(0), Selection(setting("Greater", 1, _USUAL_CONFIDENCE) if overlap < 1 else 0, overlap, most)


def _example_outputs(file: ModelFile, values: list[ov.Output]) -> tuple[np.ndarray, ...]:
    graph = ov.Model([ops.convert(each, "f32") for each in values], file.graph.get_parameters()).clone()
    channels = graph.input(0).shape[1]
    steps = Preprocessing(input_size=file.size, mean=(0,) * channels, std=(1,) * channels)
    return ExportedNetwork.of(graph, steps).outputs(np.full(steps.input_shape, 0.5, np.float32))
