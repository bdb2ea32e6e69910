"""Splits a square convolution into a vertical and a horizontal one, with few channels between them.

That keeps all of the layer's outputs, so a mild cut does less harm here than taking its filters.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from otx_opt.modifiers.pruning.groups import Kept
from otx_opt.modifiers.pruning.least_squares import can_refit
from otx_opt.modifiers.pruning.sensitivity import Seen, harm_by_width, never_rising
from otx_opt.network.edits import FactoredConvolution
from otx_opt.network.network import Network

_ROWS_PER_IMAGE = 128
_LARGEST_MOMENTS = 4096
# Gradients come mostly from the few images that the model is unsure of, so their correlations are trusted less.
_INPUT_DAMPING, _GRADIENT_DAMPING = 0.03, 0.3

Moments = tuple[Tensor, Tensor]
"""Products of a layer's inputs within a kernel's column, and of its outputs' gradients within a row."""


def find_factorable(network: Network) -> list[str]:
    calls = Counter((call.name, call.layer) for call in network.calls(nn.Conv2d))
    names = [
        name for (name, layer), count in calls.items() if count == 1 and can_refit(layer) and _has_room_to_factor(layer)
    ]
    trial = network.cloned("trial")
    for name in names:
        trial.module.set_submodule(name, FactoredConvolution(trial.module.get_submodule(name), 1))
    try:
        trial.output_shape()
    except Exception:  # a forward() that reads its layers' weights or sizes
        return []
    return names


def _has_room_to_factor(layer: Any) -> bool:
    """Kernels that do not overlap, as in a patch embedding, are a plain matrix product."""
    overlaps = all(size > stride for size, stride in zip(layer.kernel_size, layer.stride, strict=True))
    return overlaps and layer.out_channels * layer.kernel_size[1] <= _LARGEST_MOMENTS


class RankStudy:
    """Finds the harm of each rank: `learn` from some batches, `decide`, then `measure` on others."""

    def __init__(self, module: nn.Module, layers: list[str]) -> None:
        self._layers: dict[str, Any] = {name: module.get_submodule(name) for name in layers}
        self.moments: dict[str, Moments] = {}
        self._harms: dict[str, Tensor] = {}
        self._random = torch.Generator().manual_seed(0)

    def learn(self, seen: Mapping[str, Seen]) -> None:
        for name, layer in self._layers.items():
            columns = self._products(seen[name].inputs, 2, layer.kernel_size[0], mirrored=False)
            rows = self._products(seen[name].output_gradients, 3, layer.kernel_size[1], mirrored=True)
            before = self.moments.get(name, (0, 0))
            self.moments[name] = before[0] + columns, before[1] + rows

    def decide(self) -> None:
        self._factored = {}
        for name, layer in self._layers.items():
            outputs, inputs, height, width = layer.weight.shape
            break_even = max(outputs * inputs * height * width // (inputs * height + outputs * width), 1)
            self._factored[name] = _factored(layer, *_factors(layer.weight, self.moments[name], break_even))

    @torch.no_grad()
    def measure(self, seen: Mapping[str, Seen]) -> None:
        for name, factored in self._factored.items():
            inputs, _, outputs, gradients, _ = seen[name]
            second: Any = factored.horizontal
            between = factored.vertical(inputs)
            geometry = (second.stride, second.padding, second.dilation)
            effects = (between * conv2d_input(between.shape, second.weight, gradients, *geometry)).sum((2, 3))
            whole = (outputs if second.bias is None else outputs - second.bias[:, None, None]) * gradients
            rest = whole.sum((1, 2, 3)) - effects.sum(1)
            self._harms[name] = self._harms.get(name, 0) + harm_by_width(torch.column_stack([effects, rest]))

    def harms(self) -> dict[str, Tensor]:
        """By rank. The last entry stands for leaving the layer whole."""
        return {name: never_rising(harm) for name, harm in self._harms.items()}

    def _products(self, maps: Tensor, axis: int, taps: int, *, mirrored: bool) -> Tensor:
        padding = (taps // 2, (taps - 1) // 2)
        windows = (
            nn.functional.pad(maps, padding if axis == 3 else (0, 0, *padding)).unfold(axis, taps, 1).movedim(1, 3)
        )
        places = windows.shape[:3]
        shuffled = torch.randperm(places.numel(), generator=self._random)
        chosen = torch.unravel_index(shuffled[: _ROWS_PER_IMAGE * len(maps)], places)
        rows = (windows[chosen].flip(-1) if mirrored else windows[chosen]).flatten(1)
        return rows.T @ rows


def factor_layers(
    network: Network, original: nn.Module, ranks: Mapping[str, int], moments: Mapping[str, Moments], kept: Kept
) -> dict[str, Tensor]:
    """Factors layers of a network whose channels are already cut.

    Returns each vertical convolution's weights for all of the original's input channels, to refit it by.
    """
    module, verticals = network.module, {}
    for name, rank in ranks.items():
        weight, (columns, rows) = original.get_parameter(f"{name}.weight"), moments[name]
        outputs = kept.get((name, False), torch.arange(len(weight)))
        taps = torch.arange(len(rows)).view(len(weight), -1)[outputs].flatten()
        vertical, horizontal = _factors(weight[outputs], (columns, rows[taps][:, taps]), rank)
        # Without VNNI, products of neighbouring channels are summed in 16 bits. Two strong ones would saturate that.
        order = torch.arange(len(vertical))
        order = torch.stack([order, order.flip(0)], 1).flatten()[: len(order)]
        verticals[name], horizontal = vertical[order], horizontal[:, order]
        vertical = verticals[name][:, kept.get((name, True), slice(None))]
        module.set_submodule(name, _factored(module.get_submodule(name), vertical, horizontal))
        network.edits.record_factoring(module, name)
        network.add_method("LOW_RANK_FACTORIZATION")
    return verticals


def _factored(layer: nn.Module, vertical: Tensor, horizontal: Tensor) -> FactoredConvolution:
    factored = FactoredConvolution(layer, len(vertical))
    factored.vertical.weight.data.copy_(vertical)
    factored.horizontal.weight.data.copy_(horizontal)
    return factored


def _factors(weight: Tensor, moments: Moments, rank: int) -> tuple[Tensor, Tensor]:
    """The truncated SVD, in the basis where an error costs the same in every direction."""
    outputs, inputs, height, width = weight.shape
    left, right = _root(moments[0], _INPUT_DAMPING), _root(moments[1], _GRADIENT_DAMPING)
    matrix = weight.detach().permute(1, 2, 0, 3).reshape(inputs * height, outputs * width)
    weighted = (left.T @ matrix @ right).double()  # in 32 bits, the tiny weights of dead channels break eigh
    directions = torch.linalg.eigh(weighted @ weighted.T).eigenvectors.flip(1)[:, :rank].float()
    first = torch.linalg.solve_triangular(left.T, directions, upper=True).T
    second = directions.T @ left.T @ matrix
    # A component's strength is shared evenly by the values between the halves and the weights that read them,
    # since each of those has one INT8 scale for all components.
    balance = (second.norm(dim=1, keepdim=True) + 1e-12).sqrt()
    horizontal = (second / balance).view(-1, outputs, 1, width).transpose(0, 1)
    return (first * balance).reshape(-1, inputs, height, 1), horizontal


def _root(products: Tensor, damping: float) -> Tensor:
    products = products / products.diagonal().mean().clamp_min(1e-30)
    return torch.linalg.cholesky(products + torch.diag(damping * products.diagonal() + 1e-3))
