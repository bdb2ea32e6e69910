"""Recovery by least squares: each layer in turn is fitted to give the unpruned model's output from its pruned input."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from otx_opt.modifiers.pruning.groups import Kept
from otx_opt.modifiers.pruning.least_squares import LayerFit, can_refit
from otx_opt.modifiers.pruning.walk import Walk

_ROWS_PER_WEIGHT = 30
_FEWEST_ROWS = 20_000
_ROWS_PER_IMAGE = 100
_ACTIVATION_BYTES = 0.7e9


class Refit:
    def __init__(self, pruned: nn.Module, original: nn.Module, kept: Kept, verticals: Mapping[str, Tensor]) -> None:
        """`verticals` is what `factor_layers` returned."""
        self._pruned, self._original, self._kept, self._verticals = pruned, original, kept, verticals

    @torch.no_grad()
    def run(self, batches: Iterator[Tensor], step: Callable[[int, int], None]) -> None:
        first = next(batches)
        self._ours, self._theirs = Walk(self._pruned, first), Walk(self._original, first)
        self._batches, self._batch_size = itertools.chain([first], batches), len(first)
        changed = False
        for done, name in enumerate(self._ours.layers):
            # Up to the first cut or missing block, there is no error to remove.
            changed = changed or (name, True) in self._kept or list(self._theirs.layers)[done] != name
            if changed and can_refit(self._pruned.get_submodule(name)):
                self._fit(name, partial(step, done, len(self._ours.layers)))

    def _fit(self, name: str, check: Callable[[], None]) -> None:
        ours, theirs = self._ours, self._theirs
        owner, _, half = name.rpartition(".")
        source, half = (owner, half) if owner in self._verticals else (name, "")
        layer: Any = self._pruned.get_submodule(name)
        node, target = ours.layers[name], theirs.layers[source]
        norm, shortcut, true_shortcut = ours.norm_after(node), ours.shortcut_of(node), theirs.shortcut_of(target)
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        weight: Tensor = self._original.get_parameter(f"{source}.weight")
        outputs = self._kept.get((source, False), torch.arange(len(weight)))
        weight = self._verticals[source] if half == "vertical" else weight[outputs]
        has_prior = half != "horizontal" and weight[0, 0].numel() > 1

        fit, rows = LayerFit(layer, norm, weight if has_prior else None), self._draw_images(layer, node, target)
        for value, true_value in zip(ours.advance(node, check), theirs.advance(target, check), strict=True):
            inputs, true_inputs = value(node.args[0]), true_value(target.args[0])
            if half == "vertical":
                wanted = nn.functional.conv2d(true_inputs, weight, None, layer.stride, layer.padding, layer.dilation)
            else:
                wanted = true_value(target).index_select(axis, outputs)
            if shortcut and true_shortcut:
                # A residual branch can also make up for what its shortcut has lost.
                lost = true_value(true_shortcut).index_select(axis, outputs) - value(shortcut)
                wanted += lost * _inverse_gain(norm).view(-1, *[1] * (wanted.ndim - 2)) if norm else lost
            fit.add(inputs, wanted, rows)
            if has_prior:
                fit.add_channels(inputs, true_inputs, rows)
        fit.apply(self._kept.get((source, True)))

    def _draw_images(self, layer: Any, node: fx.Node, target: fx.Node) -> int:
        """Deep layers get few rows from an image, which by then takes little memory. Returns the rows per batch."""
        rows = max(_ROWS_PER_WEIGHT * layer.weight[0].numel(), _FEWEST_ROWS)
        per_batch = min(node.meta["val"].numel() // len(layer.weight), _ROWS_PER_IMAGE * self._batch_size)
        fit_in_memory = _ACTIVATION_BYTES / (self._ours.most_bytes_from(node) + self._theirs.most_bytes_from(target))
        missing = math.ceil(min(rows / per_batch, fit_in_memory)) - len(self._ours)
        for batch in itertools.islice(self._batches, max(missing, 0)):
            self._ours.add(batch)
            self._theirs.add(batch)
        return math.ceil(rows / len(self._ours))


def _inverse_gain(norm: Any) -> Tensor:
    """Damped, since a channel that its norm has all but switched off cannot carry a correction."""
    gain = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
    return gain / (gain.square() + (0.1 * gain.abs().mean()).square() + 1e-12)
