"""From OpenVINO's operations to the steps of a program. OpenVINO reads ONNX too, so this serves both formats."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from otx_opt.network.programs.builder import Builder, Unsupported, data_of, is_constant
from otx_opt.network.programs.program import IMAGE

WEIGHTED = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_UNARY = {
    **{name: name.lower() for name in ("Relu", "Sigmoid", "Tanh", "Mish", "SoftPlus", "Negative", "Abs")},
    **{name: name.lower() for name in ("Sqrt", "Exp", "Log", "Erf", "Sin", "Cos")},
    "HSwish": "hardswish",
    "HSigmoid": "hardsigmoid",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum")},
    "SquaredDifference": "squared_difference",
}
_REDUCING = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "largest", "ReduceMin": "smallest"}
_FILTERS = {"nearest": "nearest", "linear": "bilinear", "linear_onnx": "bilinear", "cubic": "bicubic"}
_PADDINGS = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


def translate(builder: Builder, node: ov.Node, *, is_decoding: bool) -> None:
    """`is_decoding` is true for a node that feeds no layer."""
    kind, inputs = node.get_type_name(), node.input_values()
    if any(each.partial_shape.is_dynamic for each in node.outputs()):
        raise Unsupported
    if kind in _UNARY:
        builder.add(node, _UNARY[kind], inputs)
    elif kind in _BINARY and is_decoding:
        builder.add(node, _BINARY[kind], [builder.table(node, each) if is_constant(each) else each for each in inputs])
    elif kind in _BINARY:
        _arithmetic(builder, node)
    elif kind in _RULES:
        _RULES[kind](builder, node)
    else:
        raise Unsupported


def feeding_layers(graph: ov.Model, kinds: Collection[str] = WEIGHTED) -> set[ov.Node]:
    """The layers of these kinds, and all that they read. The rest is decoding."""
    feeding: set[ov.Node] = set()
    for node in reversed(graph.get_ordered_ops()):
        if node in feeding or (node.get_type_name() in kinds and not _is_expectation(node)):
            feeding |= {node, *(value.node for value in node.input_values())}
    return feeding


def _is_expectation(node: ov.Node) -> bool:
    """YOLO decodes a box's sides with a fixed convolution, which must be neither trained nor quantized."""
    source = node.input_value(0).node
    while source.get_type_name() in ("Transpose", "Reshape"):
        source = source.input_value(0).node
    if node.get_type_name() != "Convolution" or source.get_type_name() != "Softmax":
        return False
    return list(shape := node.input_value(1).shape) == [1, shape[1], 1, 1]


def _numbers(node: ov.Node, place: int) -> list[Any]:
    return data_of(node.input_value(place)).ravel().tolist()


def _axes(node: ov.Node, place: int = 1) -> list[int]:
    return [axis % len(node.input_value(0).shape) for axis in _numbers(node, place)]


def _follower(node: ov.Node, kind: str, axis: int) -> tuple[ov.Node, np.ndarray] | None:
    """The node's only reader, if that applies a constant with a value for each channel."""
    (reader, *others), shape = (each.get_node() for each in node.output(0).get_target_inputs()), node.output(0).shape
    if others or reader.get_type_name() != kind:
        return None
    values = _by_channel(reader, axis % len(shape))
    return None if values is None else (reader, values)


def _by_channel(node: ov.Node, axis: int) -> np.ndarray | None:
    shape, constant = list(node.output(0).shape), next(filter(is_constant, node.input_values()), None)
    if constant is None:
        return None
    wanted = [side if place == axis else 1 for place, side in enumerate(shape)]
    return (
        data_of(constant).ravel() if [1] * (len(shape) - len(constant.shape)) + list(constant.shape) == wanted else None
    )


def _layer(builder: Builder, node: ov.Node, kind: str, source: Any, weight: np.ndarray, **settings: Any) -> None:
    """Each gets a bias, which least squares needs after a cut."""
    axis = -1 if kind == "linear" else 1
    name, added = builder.add(node, kind, [source], **settings), _follower(node, "Add", axis)
    builder.give(name, weight=weight, bias=added[1] if added else np.zeros(list(node.shape)[axis]))
    if added:
        builder.stands_for(added[0], name)


def _padded(builder: Builder, node: ov.Node, value: float = 0) -> tuple[Any, list[int]]:
    """The node's input and its padding. PyTorch's layers pad both sides alike, so any other padding is a step."""
    (top, left), (bottom, right) = (node.get_attributes()[key] for key in ("pads_begin", "pads_end"))
    if (top, left) == (bottom, right):
        return node.input_value(0), [top, left]
    return builder.add(node, "pad", node.input_values()[:1], pad=[left, right, top, bottom], value=value), [0, 0]


def _convolution(builder: Builder, node: ov.Node) -> None:
    weight, given = data_of(node.input_value(1)), node.get_attributes()
    if len(node.shape) != 4:
        raise Unsupported
    if _is_expectation(node):
        builder.add(node, "expectation", node.input_values()[:1], values=weight.ravel().tolist())
        return
    (source, padding), is_transposed = _padded(builder, node), "Backprop" in node.get_type_name()
    _layer(
        builder,
        node,
        "transposed_convolution" if is_transposed else "convolution",
        source,
        weight.reshape(-1, *weight.shape[-3:]),
        in_channels=node.input_value(0).shape[1],
        out_channels=node.shape[1],
        kernel_size=list(weight.shape[-2:]),
        stride=given["strides"],
        padding=padding,
        dilation=given["dilations"],
        groups=len(weight) if weight.ndim == 5 else 1,
        **({"output_padding": given["output_padding"] or 0} if is_transposed else {}),
    )


def _product(builder: Builder, node: ov.Node) -> None:
    (first, second), given = node.input_values(), node.get_attributes()
    if given["transpose_a"]:
        first = builder.add(node, "transpose", [first])
    if is_constant(second) and len(second.shape) == 2:
        weight = data_of(second) if given["transpose_b"] else data_of(second).T
        _layer(builder, node, "linear", first, weight, in_features=weight.shape[1], out_features=len(weight))
    else:
        builder.add(
            node, "matmul", [first, builder.add(node, "transpose", [second]) if given["transpose_b"] else second]
        )


def _arithmetic(builder: Builder, node: ov.Node) -> None:
    """A scale and shift of each channel was a batch norm, and becomes one again so that it can be pruned."""
    is_scale = node.get_type_name() == "Multiply" and len(node.shape) == 4 and node.shape[1] > 3
    if not is_scale or (scale := _by_channel(node, 1)) is None or not (added := _follower(node, "Add", 1)):
        builder.add(node, _BINARY[node.get_type_name()], node.input_values())
        return
    maps = [each for each in node.input_values() if not is_constant(each)]
    name, ones = builder.add(node, "norm", maps, num_features=len(scale), eps=1e-5), np.ones_like(scale)
    builder.give(name, weight=scale, bias=added[1], running_mean=0 * ones, running_var=ones - 1e-5)
    builder.stands_for(added[0], name)


def _pool(builder: Builder, node: ov.Node) -> None:
    given, size = node.get_attributes(), list(node.input_value(0).shape)[2:]
    is_largest = node.get_type_name() == "MaxPool"
    if len(size) != 2 or any(each.get_target_inputs() for each in node.outputs()[1:]):
        raise Unsupported
    if given["kernel"] == size and list(node.output(0).shape)[2:] == [1, 1]:
        builder.add(node, "largest" if is_largest else "mean", node.input_values(), dim=[2, 3], keepdim=True)
        return
    source, padding = _padded(builder, node, -3e38 if is_largest else 0)
    own = {"dilation": given.get("dilations", 1)} if is_largest else {"count_include_pad": not given["exclude-pad"]}
    geometry = {"kernel_size": given["kernel"], "stride": given["strides"], "padding": padding}
    rounds_up = given["rounding_type"].lower() != "floor"
    builder.add(node, "max_pool" if is_largest else "average_pool", [source], ceil_mode=rounds_up, **geometry, **own)


def _interpolate(builder: Builder, node: ov.Node) -> None:
    given, before, after = node.get_attributes(), list(node.input_value(0).shape), list(node.shape)
    if len(before) != 4 or before[:2] != after[:2] or not (mode := _FILTERS.get(given["mode"].lower())):
        raise Unsupported
    settings: dict[str, Any] = {"mode": mode}
    if mode != "nearest":
        settings["align_corners"] = given["coordinate_transformation_mode"].lower() == "align_corners"
    if not (like := builder.map_of(after[2:])):
        # A little more, so that rounding down never loses a row.
        factors = [new / old if new % old == 0 else (new + 0.01) / old for new, old in zip(after, before, strict=True)]
        settings |= {"scale_factor": factors[2:], "recompute_scale_factor": True}
    builder.add(node, "resize", node.input_values()[:1], [like] if like else [], **settings)


def _concat(builder: Builder, node: ov.Node) -> None:
    parts, axis = node.input_values(), node.get_attributes()["axis"] % len(node.shape)
    if len(node.shape) == 3:
        builder.record_cells(parts, axis)
    # Such as a transformer's class token.
    is_shared = [is_constant(each) and axis > 0 and each.shape[0] == 1 for each in parts]
    names = [
        builder.add(node, "for_each_image", [each], [IMAGE]) if shared else each
        for each, shared in zip(parts, is_shared, strict=True)
    ]
    builder.add(node, "concat", names, dim=axis)


def _split(builder: Builder, node: ov.Node) -> None:
    (axis,) = _axes(node)
    builder.add(node, "split", node.input_values()[:1], sizes=[each.shape[axis] for each in node.outputs()], dim=axis)


def _slice(builder: Builder, node: ov.Node) -> None:
    shape, given, count = list(node.input_value(0).shape), node.get_attributes(), len(node.inputs())
    starts, ends = _numbers(node, 1), _numbers(node, 2)
    steps, axes = (
        _numbers(node, 3) if count > 3 else [1] * len(starts),
        _axes(node, 4) if count > 4 else range(len(ends)),
    )
    if min(steps) < 1 or any(given.get("new_axis_mask", ())) or any(given.get("ellipsis_mask", ())):
        raise Unsupported
    first, last, dropped = (
        set(np.flatnonzero(given.get(f"{key}_mask", [])).tolist()) for key in ("begin", "end", "shrink_axis")
    )
    bounds: list[list[int | None]] = [[None] for _ in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis not in dropped:
            bounds[axis] = [0 if axis in first else start, None if axis in last or end >= shape[axis] else end, step]
    name = builder.add(node, "slice", node.input_values()[:1], bounds=bounds)
    for axis in sorted(dropped, reverse=True):
        name = builder.add(node, "select", [name], dim=axis, index=starts[axis])


def _gather(builder: Builder, node: ov.Node) -> None:
    source, places, (axis,) = node.input_value(0), data_of(node.input_value(1)), _axes(node, 2)
    if places.ndim > 1:
        raise Unsupported
    if places.ndim:
        builder.add(node, "gather", [source, builder.constant(places % source.shape[axis], is_index=True)], dim=axis)
    else:
        builder.add(node, "select", [source], dim=axis, index=int(places))


def _pad(builder: Builder, node: ov.Node) -> None:
    if not (mode := _PADDINGS.get(node.get_attributes()["pad_mode"].lower())):
        raise Unsupported
    sides = [each for pair in reversed(list(zip(_numbers(node, 1), _numbers(node, 2), strict=True))) for each in pair]
    if mode == "constant":
        value = _numbers(node, 3)[0] if len(node.inputs()) > 3 else 0
        builder.add(node, "pad", node.input_values()[:1], pad=sides, value=value)
    else:
        builder.add(node, "pad", node.input_values()[:1], pad=sides[:4], mode=mode)


def _standardize(builder: Builder, node: ov.Node) -> None:
    given, axes, shape = node.get_attributes(), _axes(node), list(node.shape)
    if not given["normalize_variance"]:
        raise Unsupported
    if len(shape) > 1 and axes == [len(shape) - 1] and (scaled := _follower(node, "Multiply", -1)):
        shifted = _follower(scaled[0], "Add", -1)
        name = builder.add(node, "layer_norm", node.input_values()[:1], normalized_shape=shape[-1:], eps=given["eps"])
        builder.give(name, weight=scaled[1], bias=shifted[1] if shifted else 0 * scaled[1])
        for follower, _ in filter(None, (scaled, shifted)):
            builder.stands_for(follower, name)
    else:
        builder.add(node, "standardize", node.input_values()[:1], dim=axes, eps=given["eps"])


def _prelu(builder: Builder, node: ov.Node) -> None:
    if len(slopes := _numbers(node, 1)) == 1:
        builder.add(node, "leaky_relu", node.input_values()[:1], negative_slope=slopes[0])
    else:
        builder.give(builder.add(node, "prelu", node.input_values()[:1], num_parameters=len(slopes)), weight=slopes)  # type: ignore[arg-type]


def _swish(builder: Builder, node: ov.Node) -> None:
    source = node.input_value(0)
    if len(node.inputs()) == 1 or _numbers(node, 1) == [1]:
        builder.add(node, "silu", [source])
    else:
        gate = builder.add(node, "sigmoid", [builder.add(node, "multiply", node.input_values())])
        builder.add(node, "multiply", [source, gate])


def _hard_sigmoid(builder: Builder, node: ov.Node) -> None:
    (slope,), (offset,) = _numbers(node, 1), _numbers(node, 2)
    if np.allclose([slope, offset], [1 / 6, 0.5]):
        builder.add(node, "hardsigmoid", node.input_values()[:1])
    else:
        builder.add(node, "ramp", node.input_values()[:1], slope=slope, offset=offset)


def _attention(builder: Builder, node: ov.Node) -> None:
    inputs, is_causal = node.input_values(), node.get_attributes()["causal"]
    masks = [each for each in inputs[3:4] if not is_constant(each) or data_of(each).any()]
    if len(inputs) > 5 or any(not each.element_type.is_real() for each in masks):
        raise Unsupported
    scale = _numbers(node, 4)[0] if len(inputs) > 4 else None
    builder.add(node, "attention", inputs[:3] + masks, scale=scale, is_causal=is_causal)


def _convert(builder: Builder, node: ov.Node) -> None:
    """Everything runs in FP32, and an image's whole numbers too."""
    if not node.output(0).element_type.is_real() and node.input_value(0).node.get_type_name() != "Parameter":
        raise Unsupported
    builder.stands_for(node, builder.value(node.input_value(0)))


def _plain(operation: str, inputs: int, settings: Callable[[ov.Node, dict[str, Any]], dict[str, Any]]) -> Any:
    """The rule for a node that is one function of its first inputs."""
    return lambda builder, node: builder.add(
        node, operation, node.input_values()[:inputs], **settings(node, node.get_attributes())
    )


_reducing = partial(_plain, inputs=1, settings=lambda node, given: {"dim": _axes(node), "keepdim": given["keep_dims"]})
_RULES: dict[str, Callable[[Builder, ov.Node], object]] = {
    **dict.fromkeys(("Convolution", "GroupConvolution", "ConvolutionBackpropData"), _convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), Builder.reshape),
    **dict.fromkeys(("Split", "VariadicSplit"), _split),
    **dict.fromkeys(("Slice", "StridedSlice"), _slice),
    **{kind: _reducing(operation) for kind, operation in (_REDUCING | {"ReduceL2": "length"}).items()},
    "MatMul": _product,
    "Interpolate": _interpolate,
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "MVN": _standardize,
    "PRelu": _prelu,
    "Swish": _swish,
    "HardSigmoid": _hard_sigmoid,
    "ScaledDotProductAttention": _attention,
    "Convert": _convert,
    "Transpose": _plain("permute", 1, lambda node, _: {"dims": _axes(node)}),
    "Softmax": _plain("softmax", 1, lambda _, given: {"dim": given["axis"]}),
    "LogSoftmax": _plain("log_softmax", 1, lambda _, given: {"dim": given["axis"]}),
    "Clamp": _plain("hardtanh", 1, lambda _, given: {"min_val": given["min"], "max_val": given["max"]}),
    "Elu": _plain("elu", 1, lambda _, given: {"alpha": given["alpha"]}),
    "Gelu": _plain(
        "gelu", 1, lambda _, given: {"approximate": "tanh" if given.get("approximation_mode") == "TANH" else "none"}
    ),
    "AdaptiveAvgPool": _plain("adaptive_pool", 1, lambda node, _: {"output_size": _numbers(node, 1)}),
    "NormalizeL2": _plain("normalize", 1, lambda node, given: {"dim": _axes(node), "eps": given["eps"] ** 0.5}),
    "GroupNormalization": _plain(
        "group_norm", 3, lambda _, given: {"groups": given["num_groups"], "eps": given["epsilon"]}
    ),
    "Roll": _plain("roll", 1, lambda node, _: {"shifts": _numbers(node, 1), "dims": _axes(node, 2)}),
    "ShuffleChannels": _plain("shuffle", 1, lambda _, given: {"groups": given["group"]}),
    "DepthToSpace": _plain("pixel_shuffle", 1, lambda _, given: {"upscale_factor": given["block_size"]}),
}
