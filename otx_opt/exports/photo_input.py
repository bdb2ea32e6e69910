"""A model's preprocessing as ONNX operations, for files that take the photo itself.

It follows data/transform.py up to rounding. OpenVINO's own Resize does not smooth as Pillow does, and
its Pillow modes take ten times as long as this.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import openvino as ov
from onnx import TensorProto, helper, numpy_helper

from otx_opt.data.transform import gain_and_offset, size_before_crop
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.runtimes.ir import CORE

PHOTO_SHAPE = (1, -1, -1, 3)
_INPUT, _PREPARED = "image", "prepared_image"
_OPSET, _IR_VERSION = 18, 9
_REACH = {"nearest": 1, "bilinear": 1, "bicubic": 2, "lanczos": 3}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def onnx_taking_photos(model: onnx.ModelProto, steps: Preprocessing) -> onnx.ModelProto:
    front, joined = _front(steps), onnx.ModelProto()
    joined.CopyFrom(model)
    _read_prepared(joined.graph)
    nodes, graph = [*front.node, *joined.graph.node], joined.graph
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, front.input, graph.output, [*front.initializer, *graph.initializer])
    )
    return joined


def _read_prepared(graph: onnx.GraphProto) -> None:
    """The later stages of a cascade read the image too."""
    for node in graph.node:
        node.input[:] = [_PREPARED if name == _INPUT else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _read_prepared(attribute.g)


def ir_taking_photos(graph: ov.Model, steps: Preprocessing) -> ov.Model:
    wrapped = helper.make_model(_front(steps), opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    front, graph = CORE.read_model(wrapped.SerializeToString()), graph.clone()
    for reader in graph.get_parameters()[0].output(0).get_target_inputs():
        reader.replace_source_output(front.output(0).node.input_value(0))
    front.get_parameters()[0].set_layout(ov.Layout("NHWC"))
    return ov.Model(graph.get_results(), front.get_parameters(), graph.friendly_name)


class _Graph:
    """Collects operations. An input is the name of a value, or a constant: int32 or float32 unless it is an array."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        name = f"preprocessing/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, list(map(self._named, inputs)), [name], name, **attributes))
        return name

    def rounded(self, numerator: Any, denominator: Any) -> str:
        """The quotient of two positive integers, with a half going to the even side as in Python."""
        shifted, twice = self("Add", self("Mul", numerator, 2), denominator), self("Mul", denominator, 2)
        up = self("Div", shifted, twice)
        return self("Sub", up, self("Where", self("Equal", self("Mul", up, twice), shifted), self("Mod", up, 2), 0))

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, {int: np.int32, float: np.float32}.get(type(value)))
        self.constants.append(numpy_helper.from_array(array, f"preprocessing/constant{len(self.constants)}"))
        return self.constants[-1].name


class _Side(NamedTuple):
    own: str
    resized: Any
    start: Any
    """Of the input, on the resized image."""
    length: int
    """Of the input."""


def _front(steps: Preprocessing) -> onnx.GraphProto:
    op = _Graph()
    shape = op("Cast", op("Shape", _INPUT), to=TensorProto.INT32)
    rows, columns = _placement(op, op("Gather", shape, 1), op("Gather", shape, 2), steps)
    # As Pillow mostly does, it resizes the width first. Each pass works on the first axis.
    pixels = op("Transpose", op("Squeeze", _INPUT, [0]), perm=[1, 0, 2])
    pixels = op("Transpose", _resampled(op, pixels, columns, steps), perm=[1, 0, 2])
    pixels = op("Cast", _resampled(op, pixels, rows, steps), to=TensorProto.FLOAT)
    if not _smooths(steps):
        pixels = op("Floor", op("Clip", op("Add", pixels, 1e-3), 0.0, 255.0))
    if steps.resize == "letterbox":
        down, across = (
            op("Equal", _places(op, side), op("Add", _indices(side), side.start)) for side in (rows, columns)
        )
        shown = op("And", op("Reshape", down, [-1, 1, 1]), across)
        pixels = op("Where", shown, pixels, np.array((steps.pad_value * 3)[:3], np.float32))
    if len(steps.mean) == 1:
        pixels = op("Round", op("ReduceSum", op("Mul", pixels, _LUMA), [2]))
    elif steps.channel_order == "bgr":
        pixels = op("Gather", pixels, [2, 1, 0], axis=2)
    gain, offset = gain_and_offset(steps)
    op("Add", op("Mul", op("Unsqueeze", op("Transpose", pixels, perm=[2, 0, 1]), [0]), gain), offset)
    op.nodes[-1].output[0] = _PREPARED
    photo = helper.make_tensor_value_info(_INPUT, TensorProto.UINT8, [1, "height", "width", 3])
    prepared = helper.make_tensor_value_info(_PREPARED, TensorProto.FLOAT, steps.input_shape)
    return helper.make_graph(op.nodes, "preprocessing", [photo], [prepared], op.constants)


def _placement(op: _Graph, height: str, width: str, steps: Preprocessing) -> list[_Side]:
    """`transform.placement`, for the rows and the columns."""
    sides, divide = [], op.rounded if steps.crop_offset == "round" else partial(op, "Div")
    for axis, (own, other) in enumerate(((height, width), (width, height))):
        length, before_crop = steps.input_size[axis], size_before_crop(steps)
        if steps.resize == "letterbox":
            resized = op("Min", op("Max", divide(op("Mul", own, steps.input_size[1 - axis]), other), 1), length)
            start = op("Sub", 0, op("Div", op("Sub", length, resized), 2)) if steps.pad_position == "centre" else 0
        else:
            in_proportion = op("Div", op("Mul", own, before_crop[1 - axis]), other) if steps.resize == "crop" else 0
            resized = op("Max", in_proportion, before_crop[axis])
            start = divide(op("Sub", resized, length), 2)
        sides.append(_Side(own, resized, start, length))
    return sides


def _indices(side: _Side) -> np.ndarray:
    return np.arange(side.length, dtype=np.int32)[:, None]


def _places(op: _Graph, side: _Side) -> str:
    """Where each pixel of the input lies on the resized image. Padding takes the nearest place."""
    return op("Min", op("Max", op("Add", _indices(side), side.start), 0), op("Sub", side.resized, 1))


def _smooths(steps: Preprocessing) -> bool:
    return steps.interpolation == "lanczos" or (steps.antialias and steps.interpolation != "nearest")


def _resampled(op: _Graph, pixels: str, side: _Side, steps: Preprocessing) -> str:
    """Each new row is a weighted sum of a few old ones.

    Positions are integers, in units of 1 / (2 * resized) of an old row, so that 16-bit floats cannot blur them.
    """
    unit, reach = op("Mul", side.resized, 2), _REACH[steps.interpolation]
    centres = op("Mul", op("Add", op("Mul", _places(op, side), 2), 1), side.own)
    if steps.interpolation == "nearest":
        return op("Gather", pixels, op("Reshape", op("Div", centres, unit), [-1]))
    width = op("Mul", op("Max", side.own, side.resized), 2) if _smooths(steps) else unit
    support = op("Mul", width, reach)
    # Shifted by whole rows, since runtimes differ on how a negative quotient is rounded.
    shift = op("Add", op("Div", support, unit), 1)
    first = op(
        "Sub",
        op("Div", op("Add", op("Sub", centres, support), op("Add", side.resized, op("Mul", shift, unit))), unit),
        shift,
    )
    taps = op("Add", first, op("Range", 0, op("Add", op("Div", op("Mul", support, 2), unit), 1), 1))
    inside = op("Min", op("Max", taps, 0), op("Sub", side.own, 1))
    gaps = op("Abs", op("Sub", op("Add", op("Mul", taps, unit), side.resized), centres))
    weights = _filter(op, op("Div", *(op("Cast", each, to=TensorProto.FLOAT) for each in (gaps, width))), steps)
    counted = (
        op("And", op("Less", gaps, support), op("Equal", taps, inside))
        if _smooths(steps)
        else op("Less", gaps, support)
    )
    weights = op("Unsqueeze", op("Where", counted, weights, 0.0), [2])
    values = op("Cast", op("Reshape", op("Gather", pixels, inside), [0, 0, -1]), to=TensorProto.FLOAT)
    sums = op("Div", op("ReduceSum", op("Mul", values, weights), [1]), op("ReduceSum", weights, [1]))
    if _smooths(steps):  # Pillow then keeps 8 bits after each pass
        sums = op("Cast", op("Floor", op("Clip", op("Add", sums, 0.5), 0.0, 255.0)), to=TensorProto.UINT8)
    return op("Reshape", sums, [0, -1, 3])


def _filter(op: _Graph, distances: str, steps: Preprocessing) -> str:
    """Up to a common factor."""

    def polynomial(*coefficients: float) -> str:
        value: Any = coefficients[0]
        for each in coefficients[1:]:
            value = op("Add", op("Mul", value, distances), each)
        return value

    if steps.interpolation == "bilinear":
        return polynomial(-1.0, 1.0)
    if steps.interpolation == "bicubic":
        a = -0.5 if steps.antialias else -1.0  # Pillow's `resize` and `transform` differ
        near, far = polynomial(a + 2, -a - 3, 0.0, 1.0), polynomial(a, -5 * a, 8 * a, -4 * a)
        return op("Where", op("Less", distances, 1.0), near, far)
    angles = op("Max", op("Mul", distances, math.pi), 1e-3)
    return op("Div", op("Mul", op("Sin", angles), op("Sin", op("Div", angles, 3.0))), op("Mul", angles, angles))
