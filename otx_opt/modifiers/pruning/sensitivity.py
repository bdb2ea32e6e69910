"""Shows what each layer is given and gives, and how much the model's outputs depend on both."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otx_opt.task.raw_outputs import all_of, one_or_all

Loss = Callable[[Any, Any], Tensor]
"""From raw outputs, and noise in their shapes, to the harm of a small error that follows the noise."""


class Seen(NamedTuple):
    inputs: Tensor
    input_gradients: Tensor
    """Through this layer alone."""
    outputs: Tensor
    output_gradients: Tensor
    images: int
    """A layer's own batch may be larger, as where attention works in windows."""


def observe(
    module: nn.Module, layers: Collection[str], loss: Loss, batches: Iterable[Tensor]
) -> Iterator[dict[str, Seen]]:
    names = {module.get_submodule(name): name for name in layers}
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def before(layer: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs[layer] = arguments[0].view_as(arguments[0])  # a view has a gradient of its own
        return inputs[layer]

    def after(layer: nn.Module, _: object, result: Tensor) -> Tensor:
        outputs[layer] = result
        return result.clone()  # the next operation may work in place

    random = torch.Generator().manual_seed(0)
    watchers = [layer.register_forward_pre_hook(before) for layer in names]
    watchers += [layer.register_forward_hook(after) for layer in names]
    try:
        for images in batches:
            with torch.enable_grad():
                final = all_of(module.eval()(images.requires_grad_()))
                # A random change of the outputs, weighted by how much the task minds it.
                noise = [torch.randn(each.shape, generator=random) for each in final]
                directions = torch.autograd.grad(
                    loss(one_or_all(final), one_or_all(noise)), final, materialize_grads=True
                )
                root = (torch.cat([each.flatten(1) for each in directions], 1).norm(dim=1) + 1e-20).sqrt()
                scaled = [each / root.view(-1, *[1] * (each.ndim - 1)) for each in directions]
                watched = [side[layer] for layer in names for side in (inputs, outputs)]
                found = torch.autograd.grad(final, watched, scaled, materialize_grads=True)
            seen = {
                name: Seen(
                    inputs[layer].detach(), found[2 * place], outputs[layer].detach(), found[2 * place + 1], len(images)
                )
                for place, (layer, name) in enumerate(names.items())
            }
            del final, watched, found
            inputs.clear()
            outputs.clear()
            yield seen
            seen.clear()  # or the caller would hold two batches at once
    finally:
        for watcher in watchers:
            watcher.remove()


def harm_by_width(effects: Tensor) -> Tensor:
    """From each component's effect on each image, the harm of keeping only the first n, for n from 0 to all.

    An effect is summed over its image before it is squared: errors that agree across pixels do the most harm.
    """
    return nn.functional.pad(effects.flip(1).cumsum(1).square().sum(0).flip(0), (0, 1))


def never_rising(harm: Tensor) -> Tensor:
    return harm.flip(0).cummax(0).values.flip(0)
