"""Works out, from a graph for one image of one size, how its reshapes treat other inputs."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import openvino as ov


class BatchPlace(NamedTuple):
    axis: int
    outer: int = 1
    """The part of that axis which runs slower than the images, as tokens do in (tokens * images, channels)."""


def batch_places(graph: ov.Model) -> dict[ov.Output, BatchPlace]:
    """Where each value would count the images."""
    places = {graph.get_parameters()[0].output(0): BatchPlace(0)}
    for node in graph.get_ordered_ops():
        source = next((each for each in node.input_values() if each in places), None)
        if source is not None and all(each.partial_shape.is_static for each in (source, *node.outputs())):
            places |= dict.fromkeys(node.outputs(), _moved(node, list(source.shape), places[source]))
    return places


def _moved(node: ov.Node, before: list[int], place: BatchPlace) -> BatchPlace:
    kind, after = node.get_type_name(), list(node.output(0).shape)
    if kind in ("Reshape", "Squeeze", "Unsqueeze"):
        return _reshaped(node, before, after, math.prod(before[: place.axis]) * place.outer)
    last = node.input_values()[-1].node
    has_axes = last.get_type_name() == "Constant" and last.get_element_type().is_integral()
    axes = [each % len(before) for each in last.data.ravel().tolist()] if has_axes else []
    if kind == "Transpose" and axes:
        return place._replace(axis=axes.index(place.axis))
    if len(after) < len(before):
        return place._replace(axis=place.axis - sum(each < place.axis for each in axes))
    return place._replace(axis=place.axis + len(after) - len(before))


def _reshaped(node: ov.Node, before: list[int], after: list[int], slower: int) -> BatchPlace:
    """`slower` is the product of the sides that come before the images. A reshape keeps it."""
    starts = [1, *itertools.accumulate(after, lambda a, b: a * b)][:-1]
    readers = [each.get_node() for each in node.output(0).get_target_inputs()]
    stacked = {each.get_axis() % len(after) for each in readers if each.get_type_name() == "Concat"}
    fitting = [axis for axis, start in enumerate(starts) if start == slower and axis not in stacked]
    if ones := [axis for axis in fitting if after[axis] == 1]:
        return BatchPlace(ones[0])
    keeps_channels = slower > 1 and fitting == [len(after) - 1] and after[-1:] == before[-1:]
    if fitting and not keeps_channels:
        return BatchPlace(fitting[0])
    axis = max((axis for axis, start in enumerate(starts) if start < slower), default=0)
    return BatchPlace(axis, slower // starts[axis] if starts else 1)


def matching_axes(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same values in both shapes. A side of 1 belongs to none."""
    waiting, groups = [axis for axis, side in enumerate(before) if side > 1], list[tuple[list[int], list[int]]]()
    ours = theirs = 1
    for place, side in enumerate(after):
        if ours == theirs:
            groups.append(([], []))
        groups[-1][1].append(place)
        theirs *= side
        while ours < theirs:
            groups[-1][0].append(waiting[0])
            ours *= before[waiting.pop(0)]
    return groups
