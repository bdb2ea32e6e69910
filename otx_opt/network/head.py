"""A model's last layer, and the features that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from otx_opt.network.network import Network


class Head:
    """`inputs` and `outputs` are those of the model's latest call."""

    def __init__(self, network: Network) -> None:
        module = network.torch_module
        names: dict[nn.Module, str] = {
            layer: name for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)
        }
        watchers = [layer.register_forward_hook(self.record) for layer in names]
        final = torch.from_numpy(network.run(network.example_input().numpy()))
        for watcher in watchers:
            watcher.remove()
        self.name = names[self.layer]
        self.gives_outputs = torch.equal(final.flatten(), self.outputs.flatten())

    def record(self, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        self.layer, self.inputs, self.outputs = layer, inputs[0], outputs


@contextmanager
def watching_head(network: Network) -> Iterator[Head]:
    head = Head(network)
    with head.layer.register_forward_hook(head.record):
        yield head
