"""What the steps of a program can do. A stored program names these, and can run nothing else."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

REST, HEIGHT, WIDTH = "rest", "height", "width"
"""The sides of a reshape's result that are only known when it runs."""
Shapes = Sequence[Sequence[int]]

LAYERS: dict[str, Callable[..., nn.Module]] = {
    "convolution": nn.Conv2d,
    "transposed_convolution": nn.ConvTranspose2d,
    "linear": nn.Linear,
    "norm": nn.BatchNorm2d,
    "layer_norm": nn.LayerNorm,
    "prelu": nn.PReLU,
}
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "elu": functional.elu,
    "mish": functional.mish,
    "softplus": functional.softplus,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "hardtanh": functional.hardtanh,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _reshape(
    values: Tensor, *, groups: Sequence[tuple[list[int], list[int | str]]], batch: Sequence[int], like: Shapes
) -> Tensor:
    """Each group turns some of the input's axes into some of the result's sides, as they are for one image.

    `batch` has the axis that counts the images, before and after. `like` has the shape of the images, and then that
    of any map whose height and width come back.
    """
    known: dict[int | str, Any] = {HEIGHT: like[-1][2], WIDTH: like[-1][3]}
    images = like[0][0]
    shape: list[Any] = []
    for axes, sides in groups:
        sizes: list[Any] = [known.get(side, side) for side in sides if side != REST]
        if REST in sides:
            whole = math.prod(values.shape[axis] // images if axis == batch[0] else values.shape[axis] for axis in axes)
            sizes.insert(sides.index(REST), whole // math.prod(sizes))
        shape += sizes
    return values.reshape([side * images if axis == batch[1] else side for axis, side in enumerate(shape)])


def _cells(table: Tensor, *, axis: int, grids: Shapes, like: Shapes) -> Tensor:
    """A table with an entry for each cell of some maps, such as a detector's anchors, cut to their present sizes."""
    parts = table.split([rows * columns for rows, columns in grids], axis)
    return torch.cat(
        [
            _grid(part.unflatten(axis, list(grid)), axis=axis, like=[shape]).flatten(axis, axis + 1)
            for part, grid, shape in zip(parts, grids, like, strict=True)
        ],
        axis,
    )


def _grid(table: Tensor, *, axis: int, like: Shapes) -> Tensor:
    return table.narrow(axis, 0, like[0][2]).narrow(axis + 1, 0, like[0][3])


def _resize(maps: Tensor, *, like: Shapes = (), **settings: Any) -> Tensor:
    return functional.interpolate(maps, size=(like[0][2], like[0][3]) if like else None, **settings)


def _expectation(chances: Tensor, *, values: Sequence[float]) -> Tensor:
    return (chances * chances.new_tensor(values).view(1, -1, 1, 1)).sum(1, keepdim=True)


def _standardize(values: Tensor, *, dim: Sequence[int], eps: float) -> Tensor:
    centred = values - values.mean(list(dim), keepdim=True)
    return centred / (centred.pow(2).mean(list(dim), keepdim=True) + eps).sqrt()


def _shuffle(maps: Tensor, *, groups: int) -> Tensor:
    return maps.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


FUNCTIONS: dict[str, Callable[..., Any]] = ACTIVATIONS | {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "squared_difference": lambda first, second: (first - second).square(),
    "negative": torch.neg,
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "ramp": lambda values, *, slope, offset: (values * slope + offset).clamp(0, 1),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "mean": torch.mean,
    "sum": torch.sum,
    "largest": torch.amax,
    "smallest": torch.amin,
    "length": torch.linalg.vector_norm,
    "normalize": functional.normalize,
    "group_norm": lambda maps, scale, bias, *, groups, eps: functional.group_norm(maps, groups, scale, bias, eps),
    "standardize": _standardize,
    "matmul": torch.matmul,
    "attention": functional.scaled_dot_product_attention,
    "expectation": _expectation,
    "max_pool": functional.max_pool2d,
    "average_pool": functional.avg_pool2d,
    "adaptive_pool": functional.adaptive_avg_pool2d,
    "resize": _resize,
    "pad": functional.pad,
    "concat": lambda *parts, dim: torch.cat(parts, dim),
    "split": lambda values, *, sizes, dim: values.split(list(sizes), dim),
    "slice": lambda values, *, bounds: values[tuple(slice(*each) for each in bounds)],
    "select": torch.select,
    "gather": lambda values, places, *, dim: values.index_select(dim, places),
    "reshape": _reshape,
    "permute": torch.permute,
    "transpose": lambda values: values.transpose(-1, -2),
    "roll": torch.roll,
    "shuffle": _shuffle,
    "pixel_shuffle": functional.pixel_shuffle,
    "for_each_image": lambda values, *, like: values.expand(like[0][0], *values.shape[1:]),
    "cells": _cells,
    "grid": _grid,
}
