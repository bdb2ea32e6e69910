"""Recovery by least squares: each layer in turn is fitted to give the unpruned model's output from its pruned input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from otx_opt.modifiers.pruning.groups import Kept
from otx_opt.modifiers.pruning.walk import Walk

_ROWS_PER_WEIGHT = 16
_FEWEST_ROWS = 20_000
# Past this many inputs per output, the normal equations take longer than training would.
_MOST_INPUTS = 5000


class LeastSquares:
    """Finds the change to a layer that best removes given errors, with a ridge towards no change."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        inputs, outputs = layer.weight[0].numel(), len(layer.weight)
        self._rows = 0
        self._gram, self._cross = torch.zeros(inputs, inputs), torch.zeros(inputs, outputs)
        self._input_sum, self._error_sum = torch.zeros(inputs), torch.zeros(outputs)
        self._random = torch.Generator().manual_seed(0)

    def add(self, inputs: Tensor, errors: Tensor, most_rows: int) -> None:
        layer = self._layer
        if isinstance(layer, nn.Conv2d):
            errors = errors.permute(0, 2, 3, 1)
            top, left = (int(side) for side in layer.padding)
            inputs = nn.functional.pad(inputs, (left, left, top, top))
            for axis, size, stride, gap in zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True):
                inputs = inputs.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
            inputs = inputs.permute(0, 2, 3, 1, 4, 5)
        places = errors.shape[:-1]
        chosen = torch.unravel_index(torch.randperm(places.numel(), generator=self._random)[:most_rows], places)
        inputs, errors = inputs[chosen].flatten(1), errors[chosen]
        self._rows += len(inputs)
        self._gram.addmm_(inputs.T, inputs)
        self._cross.addmm_(inputs.T, errors)
        self._input_sum += inputs.sum(0)
        self._error_sum += errors.sum(0)

    def apply(self, norm: Any = None) -> None:
        """The constant goes into the layer's bias, or else the batch norm after it."""
        has_constant = self._layer.bias is not None or norm is not None
        input_mean, error_mean = (has_constant * total / self._rows for total in (self._input_sum, self._error_sum))
        gram = self._gram.div_(self._rows).addr_(input_mean, input_mean, alpha=-1)
        cross = self._cross.div_(self._rows).addr_(input_mean, error_mean, alpha=-1)
        # The fewer rows per weight, the more of a fit is noise.
        variances = gram.diagonal()
        scale = (variances.clamp_min(0) + variances.mean()) / 2 + 1e-4 * input_mean.square().mean() + 1e-12
        variances += scale * (1e-3 + 0.3 * len(gram) / self._rows)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            return
        change = torch.cholesky_solve(cross, factor)
        self._layer.weight += change.T.reshape(self._layer.weight.shape)
        if self._layer.bias is not None:
            self._layer.bias += error_mean - input_mean @ change
        elif norm is not None:
            norm.running_mean -= error_mean - input_mean @ change


def can_refit(layer: nn.Module) -> bool:
    """Subclasses may do more than their weights say, such as pad or standardize."""
    plain = type(layer) is nn.Linear or (
        type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    )
    return plain and layer.get_parameter("weight")[0].numel() <= _MOST_INPUTS


@torch.no_grad()
def refit(
    pruned: nn.Module,
    reference: nn.Module,
    kept: Kept,
    batches: Sequence[Tensor],
    step: Callable[[int, int], None],
) -> None:
    ours, theirs = Walk(pruned, batches), Walk(reference, batches)
    changed = False
    for done, (name, node) in enumerate(ours.layers.items()):
        layer: Any = pruned.get_submodule(name)
        # Up to the first cut or missing block, there is no error to remove.
        changed = changed or (name, True) in kept or list(theirs.layers)[done] != name
        if not changed or not can_refit(layer):
            continue
        target, norm = theirs.layers[name], ours.norm_after(node)
        shortcut, true_shortcut = ours.shortcut_of(node), theirs.shortcut_of(target)
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        outputs = kept.get((name, False), torch.arange(len(layer.weight)))
        rows = math.ceil(max(_ROWS_PER_WEIGHT * layer.weight[0].numel(), _FEWEST_ROWS) / len(batches))

        def check(done: int = done) -> None:
            step(done, len(ours.layers))

        fit = LeastSquares(layer)
        for value, true_value in zip(ours.advance(node, check), theirs.advance(target, check), strict=True):
            errors = true_value(target).index_select(axis, outputs) - value(node)
            if shortcut and true_shortcut:
                # A residual branch can also make up for what its shortcut has lost.
                lost = true_value(true_shortcut).index_select(axis, outputs) - value(shortcut)
                errors += lost * _inverse_gain(norm).view(-1, *[1] * (errors.ndim - 2)) if norm else lost
            fit.add(value(node.args[0]), errors, rows)
        fit.apply(norm)


def _inverse_gain(norm: Any) -> Tensor:
    """Damped, since a channel that its norm has all but switched off cannot carry a correction."""
    gain = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
    return gain / (gain.square() + (0.1 * gain.abs().mean()).square() + 1e-12)
