"""Collects the steps of a program, and their tensors, while a graph is read."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from otx_opt.network.programs.operations import HEIGHT, REST, WIDTH
from otx_opt.network.programs.program import CONSTANT, IMAGE, Step
from otx_opt.network.programs.shapes import batch_places, matching_axes

_TAKEN = {IMAGE, *dir(nn.Module())}


class Unsupported(Exception):
    """A node has no PyTorch form here."""


class Builder:
    def __init__(self, graph: ov.Model) -> None:
        self.steps: list[Step] = []
        self.tensors: dict[str, Tensor] = {}
        self._names = set(_TAKEN)
        image = graph.get_parameters()[0].output(0)
        self._values, self._batches = {image: IMAGE}, batch_places(graph)
        self._maps: dict[tuple[int, ...], str] = {tuple(image.shape)[2:]: IMAGE}
        """The latest map of each height and width."""
        self._cells: dict[int, list[tuple[int, ...]]] = {}
        """The sizes of maps that were flattened and joined, by their number of cells."""

    def __contains__(self, output: ov.Output) -> bool:
        return output in self._values

    def name_for(self, label: str) -> str:
        """Near the name that the layer had in PyTorch, where the file shows that."""
        path = label.removeprefix("__module.").partition("/")[0] if label.startswith("__module.") else label
        path = re.sub(r"/(Conv|Gemm|MatMul)\b.*", "", path)
        stem = name = re.sub(r"^(?=\d|$)", "n", re.sub(r"[^A-Za-z0-9]+", "_", path).strip("_")[-60:].lstrip("_"))
        number = 1
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name

    def add(
        self,
        node: ov.Node,
        operation: str,
        inputs: Sequence[ov.Output | str],
        like: Sequence[str] = (),
        **settings: Any,
    ) -> str:
        """The node's value is that of the last step that is added for it."""
        names = [each if isinstance(each, str) else self.value(each) for each in inputs]
        name, label = self.name_for(node.get_friendly_name()), node.get_friendly_name()
        self.steps.append(
            Step(name=name, operation=operation, inputs=names, like=list(like), settings=settings, nodes=[label])
        )
        for place, output in enumerate(node.outputs()):
            self._values[output] = f"{name}:{place}" if operation == "split" else name
        if operation.endswith(("convolution", "pool", "resize")):
            self._maps[tuple(node.output(0).shape)[2:]] = name
        return name

    def stands_for(self, node: ov.Node, name: str) -> None:
        """The node's work is already a part of that step."""
        self._values[node.output(0)] = name
        if self.steps and self.steps[-1].name == name:
            self.steps[-1].nodes.append(node.get_friendly_name())

    def give(self, name: str, **tensors: np.ndarray) -> None:
        self.tensors |= {f"{name}.{key}": torch.from_numpy(np.array(each, np.float32)) for key, each in tensors.items()}

    def value(self, output: ov.Output) -> str:
        if output not in self._values:
            self._values[output] = self.constant(data_of(output))
        return self._values[output]

    def constant(self, data: np.ndarray, *, is_index: bool = False) -> str:
        name, settings = self.name_for(CONSTANT), {"shape": list(data.shape), "is_index": is_index}
        self.steps.append(Step(name=name, operation=CONSTANT, settings=settings))
        self.tensors[name] = torch.from_numpy(np.array(data, np.int64 if is_index else np.float32))
        return name

    def map_of(self, size: Sequence[int]) -> str | None:
        return self._maps.get(tuple(size))

    def record_cells(self, parts: Sequence[ov.Output], axis: int) -> None:
        by_count = {math.prod(size): size for size in self._maps}
        grids = [by_count.get(part.shape[axis]) for part in parts]
        if None not in grids:
            self._cells[sum(part.shape[axis] for part in parts)] = grids  # type: ignore[assignment]

    def table(self, node: ov.Node, output: ov.Output) -> str:
        """A constant of a detector's decoding. If it has an entry for each cell of some maps, it follows their size."""
        shape, name = tuple(output.shape), self.value(output)
        for axis, side in enumerate(shape):
            if side > 1 and (like := self.map_of(shape[axis : axis + 2])):
                return self.add(node, "grid", [name], [like], axis=axis)
            if side > 1 and (grids := self._cells.get(side)):
                maps = [self._maps[grid] for grid in grids]
                return self.add(node, "cells", [name], maps, axis=axis, grids=list(map(list, grids)))
        return name

    def reshape(self, node: ov.Node) -> None:
        """A file's shapes are for one image of one size. This finds which sides follow the batch and the maps."""
        source, after = node.input_value(0), list(node.output(0).shape)
        groups, like = [], [IMAGE]
        for axes, places in matching_axes(list(source.shape), after):
            sides: list[Any] = [after[place] for place in places]
            if len(after) > 3 and len(sides) > 1 and len(like) == 1 and (same := self.map_of(sides[-2:])):
                sides[-2:], like = [HEIGHT, WIDTH], [IMAGE, same]
            if axes and (free := [place for place, side in enumerate(sides) if isinstance(side, int)]):
                sides[free[-1]] = REST
            groups.append([axes, sides])
        batch = [self._batches[each].axis if each in self._batches else -1 for each in (source, node.output(0))]
        self.add(node, "reshape", [source], like, groups=groups, batch=batch)


def is_constant(output: ov.Output) -> bool:
    return bool(output.node.get_type_name() == "Constant")


def data_of(output: ov.Output) -> np.ndarray:
    if not is_constant(output):
        raise Unsupported
    return output.node.get_data(dtype=np.float32 if output.element_type.is_real() else np.int64, copy=True)
