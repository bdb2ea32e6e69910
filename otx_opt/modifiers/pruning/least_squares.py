"""Fits one layer's weights to given outputs."""

from typing import Any

import torch
from torch import Tensor, nn

# Past this many inputs per output, the normal equations take longer than training would.
_MOST_INPUTS = 5000
_HELD_OUT_EVERY = 6
_HELD_OUT_ROWS = 3000
_RIDGE_STEP = 3
_GRAM_BLOCK = 512


def can_refit(layer: nn.Module) -> bool:
    """Subclasses may do more than their weights say, such as pad or standardize."""
    plain = type(layer) is nn.Linear or (
        type(layer) is nn.Conv2d
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )
    return plain and layer.get_parameter("weight")[0].numel() <= _MOST_INPUTS


class Regression:
    """Ridge regression over batches of rows. Some batches are held out to choose the ridge."""

    def __init__(self, inputs: int, outputs: int, *, constant: bool) -> None:
        self._constant = constant
        self._rows = self._batches = 0
        self._gram, self._cross = torch.zeros(inputs, inputs), torch.zeros(inputs, outputs)
        self._input_sum, self._target_sum = torch.zeros(inputs), torch.zeros(outputs)
        self._held_out: list[tuple[Tensor, Tensor]] = []

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        self._batches += 1
        if self._batches % _HELD_OUT_EVERY == 2 and sum(len(rows) for rows, _ in self._held_out) < _HELD_OUT_ROWS:
            step = 1 + 8 * len(inputs) // _HELD_OUT_ROWS  # rows of one image say much the same
            self._held_out.append((inputs[::step].clone(), targets[::step].clone()))
        else:
            self._accumulate(inputs, targets)

    def solve(self, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (inputs, outputs) and a constant. Where the rows say little, the weights stay at `prior`."""
        ridge = 1e-3 + len(self._gram) / self._rows
        if self._held_out:
            inputs, targets = (torch.cat(parts) for parts in zip(*self._held_out, strict=True))

            def error(ridge: float) -> float:
                weights, constant = self._solve(prior, ridge)
                return float((torch.addmm(constant, inputs, weights) - targets).square().mean())

            least = error(ridge)
            for factor in (_RIDGE_STEP, 1 / _RIDGE_STEP):
                start = ridge
                while ridge * factor > 1e-4 and (other := error(ridge * factor)) < 0.998 * least:
                    ridge, least = ridge * factor, other
                if ridge != start:
                    break
            self._accumulate(inputs, targets)
        return self._solve(prior, ridge)

    def _accumulate(self, inputs: Tensor, targets: Tensor) -> None:
        self._rows += len(inputs)
        # The matrix is symmetric, so only its upper blocks are computed.
        for first in range(0, inputs.shape[1], _GRAM_BLOCK):
            block = slice(first, first + _GRAM_BLOCK)
            self._gram[block, first:].addmm_(inputs[:, block].T, inputs[:, first:])
        self._cross.addmm_(inputs.T, targets)
        self._input_sum += inputs.sum(0)
        self._target_sum += targets.sum(0)

    def _solve(self, prior: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        mean, target_mean = (self._constant * total / self._rows for total in (self._input_sum, self._target_sum))
        gram = (self._gram / self._rows).addr_(mean, mean, alpha=-1)
        cross = (self._cross / self._rows).addr_(mean, target_mean, alpha=-1)
        variances = gram.diagonal()
        penalty = ridge * ((variances.clamp_min(0) + variances.mean()) / 2 + 1e-3 * mean.square().mean() + 1e-12)
        variances += penalty
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        weights = prior if failed else torch.cholesky_solve(cross + penalty[:, None] * prior, factor, upper=True)
        return weights, target_mean - mean @ weights


class LayerFit:
    """A deep layer has about as many weights as a few hundred images give rows, so a plain fit learns noise.

    The fit therefore leans towards a prior: the present weights or, given the `original` weights, those applied
    to the original's input channels as the remaining ones predict them at the same pixel.
    """

    def __init__(self, layer: Any, norm: Any = None, original: Any = None) -> None:
        """A constant goes into the layer's bias, or else into the batch norm after it."""
        self._layer, self._norm, self._original = layer, norm, original
        constant = layer.bias is not None or norm is not None
        self._fit = Regression(layer.weight[0].numel(), len(layer.weight), constant=constant)
        if original is not None:
            self._channels = Regression(layer.weight.shape[1], original.shape[1], constant=False)
        self._random = torch.Generator().manual_seed(0)

    def add(self, inputs: Tensor, wanted: Tensor, most_rows: int) -> None:
        layer = self._layer
        if isinstance(layer, nn.Conv2d):
            top, left = (int(side) for side in layer.padding)
            inputs = nn.functional.pad(inputs, (left, left, top, top))
            for axis, size, stride, gap in zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True):
                inputs = inputs.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
            inputs, wanted = inputs.movedim(1, -1), wanted.movedim(1, -1)
        self._fit.add(*self._some_rows(inputs, wanted, most_rows))

    def add_channels(self, inputs: Tensor, original_inputs: Tensor, most_rows: int) -> None:
        axis = 1 if isinstance(self._layer, nn.Conv2d) else -1
        self._channels.add(*self._some_rows(inputs.movedim(axis, -1), original_inputs.movedim(axis, -1), most_rows))

    def apply(self, kept_inputs: Tensor | None = None) -> None:
        prior = weight = self._layer.weight.movedim(1, -1)
        if self._original is not None:
            same = torch.eye(self._original.shape[1])
            mixing, _ = self._channels.solve(same if kept_inputs is None else same[kept_inputs])
            prior = self._original.movedim(1, -1) @ mixing.T
        fitted, constant = self._fit.solve(prior.flatten(1).T)
        weight.copy_(fitted.T.reshape(weight.shape))
        if self._layer.bias is not None:
            self._layer.bias.copy_(constant)
        elif self._norm is not None:
            self._norm.running_mean -= constant

    def _some_rows(self, inputs: Tensor, targets: Tensor, most: int) -> tuple[Tensor, Tensor]:
        places = targets.shape[:-1]
        chosen = torch.unravel_index(torch.randperm(places.numel(), generator=self._random)[:most], places)
        return inputs[chosen].flatten(1), targets[chosen]
