"""A moving average of the weights."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from otx_opt.network.quantizers import QUANTIZERS

Average = dict[str, Tensor]


def start_average(module: nn.Module) -> Average:
    return {name: tensor.detach().clone() for name, tensor in _tensors(module).items()}


@torch.no_grad()
def update_average(average: Average, module: nn.Module, decay: float, step: int, sparse: Collection[str]) -> None:
    decay = min(decay, (1 + step) / (10 + step))  # so that a short run is not held back by its start
    for name, tensor in _tensors(module).items():
        average[name] = average[name].to(tensor.device).lerp_(tensor, 1 - decay)
        if name in sparse:
            average[name].mul_(tensor != 0)


@torch.no_grad()
def swap_average(average: Average, module: nn.Module) -> None:
    for name, tensor in _tensors(module).items():
        averaged, average[name] = average[name], tensor.detach().clone()
        tensor.copy_(averaged)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor for name, tensor in named if tensor.is_floating_point() and not name.startswith(QUANTIZERS)}
