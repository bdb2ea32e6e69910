"""The end of a detector's OpenVINO graph: decoding, NMS, and the outputs that Model API's `ssd` reads."""

from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from otx_opt import InputError, Network
from otx_opt_tasks.detection.models.detector import Detector

_MOST_BEFORE_NMS = 400  # of each class
_MOST_FROM_A_FILE = 300


def boxes_and_labels(network: Network, raw: ov.Output) -> list[ov.Output]:
    """`boxes` has corners in the input's pixels and a score, best first. Rows with a score of 0 are padding."""
    rows = _selected(network.module, raw) if isinstance(network.module, Detector) else raw
    height, width = network.preprocessing.input_size
    boxes = ops.multiply(_columns(rows, 0, 1, 2, 3, 4), np.array([width, height, width, height, 1], np.float32))
    labels = ops.convert(ops.squeeze(_columns(rows, 5), [2]), ov.Type.i64)
    return [boxes.output(0), labels.output(0)]


def exported_detections(graph: ov.Model, path: Path, size: tuple[int, int]) -> ov.Output:
    """Any of the layouts that Model API's `ssd` takes, as rows of corners (0-1), score and label."""

    def named(word: str, width: int) -> ov.Node | None:
        found = next((each for each in graph.outputs if any(word in name for name in each.names)), None)
        return _as_rows(found, width) if found is not None else None

    last_sides = [list(each.partial_shape)[-1:] if each.partial_shape.rank.is_static else [] for each in graph.outputs]
    labels, scores = named("labels", 1), named("scores", 1)
    if last_sides == [[7]]:
        rows = _columns(_as_rows(graph.output(0), 7), 3, 4, 5, 6, 2, 1)
    elif labels is not None and scores is not None and (corners := named("bboxes", 4)) is not None:
        rows = ops.concat([corners, scores, labels], 2)
    elif labels is not None and last_sides.count([5]) == 1:
        boxes = ops.divide(_as_rows(graph.output(last_sides.index([5])), 5), np.array([*size[::-1] * 2, 1], np.float32))
        rows = ops.concat([boxes, labels], 2)
    else:
        found = ", ".join(f"{min(each.names, default='?')} {each.partial_shape}" for each in graph.outputs)
        raise InputError(
            f"{path} has the outputs {found}. Valid: `boxes` [1,N,5] with `labels` [1,N]; `bboxes`, `scores` and "
            "`labels`; or one output [1,1,N,7]. Export it with its box decoding and NMS."
        )
    padded = ops.concat([rows, ops.constant(np.zeros((1, _MOST_FROM_A_FILE, 6), np.float32))], 1)
    return _best_first(padded, _MOST_FROM_A_FILE)


def _selected(detector: Detector, raw: ov.Output) -> ov.Output:
    example = torch.zeros(tuple(raw.shape))
    with torch.no_grad():
        traced = torch.jit.trace(lambda values: detector.candidates(values), example, check_trace=False)
    decoding = ov.convert_model(traced, example_input=example, input=list(example.shape))
    for number, node in enumerate(decoding.get_ordered_ops()):
        node.set_friendly_name(f"decoding/{number}")
        for output in node.outputs():
            output.tensor.set_names(set())
    for reader in decoding.get_parameters()[0].output(0).get_target_inputs():
        reader.replace_source_output(raw)
    corners, scores = (ops.reshape(each.node.input_value(0), [1, -1], False) for each in decoding.outputs)

    # With priors of zero, this operation takes the corners as they are. Unlike plain NMS, it keeps shapes static.
    selection, priors = detector.selection, np.zeros((1, 1, 4 * example.shape[1]), np.float32)
    settings = {
        "background_label_id": -1,
        "code_type": "caffe.PriorBoxParameter.CORNER",
        "variance_encoded_in_target": True,
        "normalized": True,
        "share_location": True,
        "clip_before_nms": True,
        "confidence_threshold": float(selection.least_score),
        "nms_threshold": float(selection.nms_overlap),
        "top_k": _MOST_BEFORE_NMS,
        "keep_top_k": [selection.most],
    }
    found = ops.reshape(ops.detection_output(corners, scores, ops.constant(priors), settings), [1, -1, 7], False)
    return _best_first(_columns(found, 3, 4, 5, 6, 2, 1), selection.most)


def _best_first(rows: ov.Node, count: int) -> ov.Output:
    order = ops.topk(ops.reshape(_columns(rows, 4), [-1], False), count, 0, "max", "value").output(1)
    return ops.reshape(ops.gather(rows, order, 1), [1, count, 6], False).output(0)


def _columns(rows: ov.Node | ov.Output, *columns: int) -> ov.Node:
    return ops.gather(rows, np.array(columns, np.int32), 2)


def _as_rows(output: ov.Output, width: int) -> ov.Node:
    return ops.reshape(ops.convert(output.node.input_value(0), ov.Type.f32), [1, -1, width], False)
