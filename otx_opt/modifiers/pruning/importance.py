"""The order in which a group's channels are worth keeping, and what it costs to keep only the first few."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from otx_opt.modifiers.pruning import Importance
from otx_opt.modifiers.pruning.groups import ChannelGroup, Member

Loss = Callable[[Tensor, Tensor], Tensor]
_ROWS_PER_IMAGE = 256


@dataclass
class Ranking:
    order: Tensor
    """Channels, most important first."""
    harm: np.ndarray
    """At n, the squared change in the model's outputs if the first n stay and stand in for the rest."""


@dataclass
class _Moments:
    rows: int = 0
    total: Tensor | int = 0
    products: Tensor | int = 0
    gradient_products: Tensor | int = 0

    def add(self, values: Tensor, gradients: Tensor) -> None:
        step = max(1, values.shape[1] // _ROWS_PER_IMAGE) | 1  # odd, so as not to follow one image column
        values, gradients = values[:, ::step].flatten(0, 1), gradients[:, ::step].flatten(0, 1)
        self.rows += len(values)
        self.total += values.sum(0)
        self.products += values.T @ values
        self.gradient_products += step * gradients.T @ gradients

    def mean(self) -> Tensor:
        return torch.as_tensor(self.total / self.rows)

    def covariance(self) -> Tensor:
        """Shrunk by how few rows there are, or chance correlations would make channels seem redundant."""
        mean = self.mean().double()
        matrix = torch.as_tensor(self.products).double() / self.rows - mean.outer(mean)
        variances = matrix.diagonal().clamp_min(0)
        floor = 1e-4 * (variances.mean() + mean.square().mean()) + 1e-20
        return matrix + torch.diag(variances * min(1, 0.2 * len(mean) / self.rows) + floor)


def rank_channels(
    module: nn.Module,
    groups: Sequence[ChannelGroup],
    importance: Importance,
    loss: Loss,
    batches: Callable[[int], Iterable[Tensor]],
) -> dict[str, Ranking]:
    """`batches(0)` are images to find the order on, and `batches(1)` others to measure the harm on."""
    readers = [reader for group in groups for reader in group.readers]
    moments = {reader: _Moments() for reader in readers}
    for seen in _values_and_gradients(module, readers, loss, batches(0)):
        for reader, (values, gradients) in seen.items():
            moments[reader].add(values, gradients)

    orders = {
        group.name: _by_activations([moments[reader] for reader in group.readers])
        if importance == "activations"
        else _by_weights(module, group, importance)
        for group in groups
    }
    # In this basis, component k is what channel k of the order adds to those before it.
    bases = {}
    for group in groups:
        order = orders[group.name]
        for reader in group.readers:
            factor = torch.linalg.cholesky(moments[reader].covariance()[order][:, order])
            inverse = torch.linalg.solve_triangular(factor, torch.eye(group.size, dtype=factor.dtype), upper=False)
            back = order.argsort()
            bases[reader] = (moments.pop(reader).mean(), inverse.T[back].float(), factor[back].float())

    harms = {group.name: torch.zeros(group.size) for group in groups}
    for seen in _values_and_gradients(module, readers, loss, batches(1)):
        for group in groups:
            # Summed over an image before squaring: errors that agree across pixels do the most harm.
            effects = torch.zeros(())
            for reader in group.readers:
                (values, gradients), (mean, to_components, from_components) = seen[reader], bases[reader]
                effects = effects + (((values - mean) @ to_components) * (gradients @ from_components)).sum(1)
            harms[group.name] += effects.flip(1).cumsum(1).square().sum(0)
    return {
        name: Ranking(orders[name], np.append(np.maximum.accumulate(harm.numpy())[::-1], 0))
        for name, harm in harms.items()
    }


def _values_and_gradients(
    module: nn.Module, readers: Sequence[Member], loss: Loss, batches: Iterable[Tensor]
) -> Iterator[dict[Member, tuple[Tensor, Tensor]]]:
    """What each reader is given, and how the outputs depend on it, as (images, positions, channels)."""
    layers = {reader.layer: module.get_submodule(reader.layer) for reader in readers}
    inputs: dict[nn.Module, Tensor] = {}

    def remember(layer: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs[layer] = arguments[0].view_as(arguments[0])  # a view, for the gradient through this layer alone
        return inputs[layer]

    def rows(tensor: Tensor, reader: Member, images: int) -> Tensor:
        tensor = tensor.detach().movedim(1 if isinstance(layers[reader.layer], nn.Conv2d) else -1, -1)
        if not torch.equal(reader.channels, torch.arange(tensor.shape[-1])[:, None]):
            tensor = tensor[..., reader.channels.T]
        return tensor.reshape(images, -1, len(reader.channels))

    random = torch.Generator().manual_seed(0)
    watchers = [layer.register_forward_pre_hook(remember) for layer in layers.values()]
    try:
        for images in batches:
            with torch.enable_grad():
                outputs = module.eval()(images.requires_grad_())
                # A random change of the outputs, weighted by how much the task minds it.
                nudged = outputs.detach() + 0.1 * outputs.detach().std() * torch.randn(outputs.shape, generator=random)
                (direction,) = torch.autograd.grad(loss(outputs, nudged), outputs)
                size = direction.flatten(1).norm(dim=1).view(-1, *[1] * (direction.ndim - 1))
                found = torch.autograd.grad(outputs, list(inputs.values()), direction / (size + 1e-20).sqrt())
            gradients = dict(zip(inputs, found, strict=True))
            yield {
                reader: (
                    rows(inputs[layers[reader.layer]], reader, len(images)),
                    rows(gradients[layers[reader.layer]], reader, len(images)),
                )
                for reader in readers
            }
    finally:
        for watcher in watchers:
            watcher.remove()


def _by_activations(moments: Sequence[_Moments]) -> Tensor:
    """Greedy: next comes the channel that explains most of what is still unexplained and matters to the outputs."""
    unexplained = torch.stack([each.covariance() for each in moments]).float()
    weighted = torch.stack([torch.as_tensor(each.gradient_products) for each in moments]) @ unexplained
    size = unexplained.shape[-1]
    least = 1e-5 * unexplained.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    taken = torch.zeros(size, dtype=torch.bool)
    order = []
    while (left := size - int(taken.sum())) > 0:
        variances = unexplained.diagonal(dim1=1, dim2=2).maximum(least)
        gains = ((unexplained * weighted).sum(1) / variances).sum(0).nan_to_num(0)
        # Wide groups go several channels at a time, which loses little and keeps this to seconds.
        chosen = gains.masked_fill(taken, -torch.inf).topk(min(left, max(1, size**2 // 2**17))).indices
        pivots = unexplained[:, chosen][:, :, chosen] + least[:, :, None] * torch.eye(len(chosen))
        shares = torch.linalg.solve(pivots, unexplained[:, chosen])
        weighted.baddbmm_(weighted[:, :, chosen], shares, alpha=-1)
        unexplained.baddbmm_(unexplained[:, :, chosen], shares, alpha=-1)
        taken[chosen] = True
        order.append(chosen)
    return torch.cat(order)


def _by_weights(module: nn.Module, group: ChannelGroup, importance: Importance) -> Tensor:
    scores = torch.zeros(group.size)
    for member in group.members:
        layer = module.get_submodule(member.layer)
        if isinstance(layer, nn.Conv2d | nn.Linear) and not member.reads:
            filters = layer.weight.detach()[member.channels].flatten(1)
            if importance == "geometric_median":
                own = torch.cdist(filters, filters).sum(1)
            else:
                own = filters.norm(p=1 if importance == "l1" else 2, dim=1)
            scores += own / own.mean().clamp_min(1e-20)
    return scores.argsort(descending=True, stable=True)
