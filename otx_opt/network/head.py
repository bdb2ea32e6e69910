"""A model's last layer, and the features that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from otx_opt.network.network import Network


class Head:
    """`inputs` and `outputs` are those of the model's latest call."""

    def __init__(self, network: Network) -> None:
        self.name, self.layer, (self.inputs, *_), _, self.outputs = network.calls()[-1]
        final, *others = network.example_outputs()
        self.gives_outputs = not others and torch.equal(torch.from_numpy(final).flatten(), self.outputs.flatten())

    def record(self, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        self.inputs, self.outputs = inputs[0], outputs


@contextmanager
def watching_head(network: Network) -> Iterator[Head]:
    head = Head(network)
    with head.layer.register_forward_hook(head.record):
        yield head
