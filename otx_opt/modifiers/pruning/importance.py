"""The order in which a group's channels are worth keeping, and what it costs to keep only the first few."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from otx_opt.modifiers.pruning import Importance
from otx_opt.modifiers.pruning.groups import ChannelGroup, Member
from otx_opt.modifiers.pruning.sensitivity import Seen, harm_by_width, never_rising

_ROWS_PER_IMAGE = 256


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


class ChannelStudy:
    """Orders channels and finds each width's harm: `learn` from some batches, `decide`, then `measure` on others."""

    def __init__(self, module: nn.Module, groups: Sequence[ChannelGroup], importance: Importance) -> None:
        self._module, self._groups, self._importance = module, groups, importance
        self._moments = {reader: _Moments() for group in groups for reader in group.readers}
        self._harms = {group.name: torch.zeros(group.size + 1) for group in groups}
        self.orders: dict[str, Tensor] = {}
        """Each group's channels, most important first."""

    def learn(self, seen: Mapping[str, Seen]) -> None:
        for reader, moments in self._moments.items():
            moments.add(*self._rows(seen, reader))

    def decide(self) -> None:
        # In this basis, component k is what channel k of the order adds to those before it.
        self._bases = {}
        for group in self._groups:
            moments = [self._moments.pop(reader) for reader in group.readers]
            order = (
                _by_activations(moments)
                if self._importance == "activations"
                else _by_weights(self._module, group, self._importance)
            )
            if group.unit > 1:  # whole heads, by the mean place of their channels
                heads = order.argsort().view(-1, group.unit).float().mean(1).argsort()
                order = torch.arange(group.size).view(-1, group.unit)[heads].flatten()
            self.orders[group.name], back = order, order.argsort()
            for reader, each in zip(group.readers, moments, strict=True):
                factor = torch.linalg.cholesky(each.covariance()[order][:, order])
                inverse = torch.linalg.solve_triangular(factor, torch.eye(group.size, dtype=factor.dtype), upper=False)
                self._bases[reader] = (each.mean(), inverse.T[back].float(), factor[back].float())

    def measure(self, seen: Mapping[str, Seen]) -> None:
        for group in self._groups:
            effects = torch.zeros(())
            for reader in group.readers:
                (values, gradients), (mean, to_components, from_components) = (
                    self._rows(seen, reader),
                    self._bases[reader],
                )
                effects = effects + (((values - mean) @ to_components) * (gradients @ from_components)).sum(1)
            self._harms[group.name] += harm_by_width(effects)

    def harms(self) -> dict[str, Tensor]:
        """At n, the squared change in the model's outputs if the first n channels stay and stand in for the rest."""
        return {name: never_rising(harm) for name, harm in self._harms.items()}

    def _rows(self, seen: Mapping[str, Seen], reader: Member) -> list[Tensor]:
        """What a reader is given, and its gradients, as (images, positions, channels)."""
        axis = 1 if isinstance(self._module.get_submodule(reader.layer), nn.Conv2d) else -1
        rows, images = [], seen[reader.layer].images
        for tensor in seen[reader.layer][:2]:
            tensor = tensor.movedim(axis, -1)
            if not torch.equal(reader.channels, torch.arange(tensor.shape[-1])[:, None]):
                tensor = tensor[..., reader.channels.T]
            # A layer may also read a table that is the same for all images.
            rows.append(tensor.reshape(1 if len(tensor) % images else images, -1, len(reader.channels)))
        return rows


def _by_activations(moments: Sequence[_Moments]) -> Tensor:
    """Greedy: next comes the channel that explains most of what is still unexplained and matters to the outputs."""
    unexplained = torch.stack([each.covariance() for each in moments]).float()
    weighted = torch.stack([torch.as_tensor(each.gradient_products) for each in moments]) @ unexplained
    size = unexplained.shape[-1]
    least = 1e-5 * unexplained.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    taken = torch.zeros(size, dtype=torch.bool)
    # Filled in place: a small tensor kept from each round would pin that round's large ones in the heap.
    order = torch.empty(size, dtype=torch.long)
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
        order[size - left :][: len(chosen)] = chosen
    return order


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
