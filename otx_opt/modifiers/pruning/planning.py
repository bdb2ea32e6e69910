"""Takes channels where they cost the most measured time per unit of harm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from otx_opt.modifiers.pruning.groups import ChannelGroup
from otx_opt.network.edits import is_inside

# The share of a kernel's time that goes with the width of one side alone: loading, storing, requantizing.
_EDGE_SHARE = 0.06
# Unlike pruned channels, a removed block does not leave its mean behind.
_BLOCK_PENALTY = 1.5
# What the second kernel of a factored layer costs beyond its arithmetic, as a share of the whole layer's time.
_FACTORING_OVERHEAD = 0.08
_LEVEL_STEP = 1.025


@dataclass
class Plan:
    widths: dict[str, int] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    removed_blocks: list[str] = field(default_factory=list)
    speedup: float = 1
    harm: float = 0


class LatencyModel:
    """Each layer's measured time, scaled by the share of its inputs and outputs that is left."""

    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[ChannelGroup],
        factorable: Sequence[str],
        layer_times: Mapping[str, float],
    ) -> None:
        layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
        self.layers = list(layers)
        self._times = np.array([layer_times.get(name, 0) for name in layers])
        self._total = sum(layer_times.values())
        # By side (outputs, inputs), layer and group: the share of that side which one channel is.
        self._shares = np.zeros((2, len(layers), len(groups)))
        for column, group in enumerate(groups):
            for member in group.members:
                if member.layer in layers:
                    side = int(member.reads)
                    share = member.channels.shape[1] / layers[member.layer].weight.shape[side]
                    self._shares[side, self.layers.index(member.layer), column] = share
        self._depthwise = np.array([getattr(layer, "groups", 1) > 1 for layer in layers.values()])
        self._sizes = np.array([group.size for group in groups])
        self.units = {group.name: group.unit for group in groups if group.unit > 1}
        self._factorable = [self.layers.index(name) for name in factorable]
        # The share of a layer's arithmetic that one channel between its halves costs, in each half.
        convolutions: list[Any] = [layers[name] for name in factorable]
        self._vertical = np.array([each.stride[1] / (each.out_channels * each.kernel_size[1]) for each in convolutions])
        self._horizontal = np.array([1 / (each.in_channels * each.kernel_size[0]) for each in convolutions])

    def share_left(self, widths: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Of the model's time. A row of `widths` has each group's width, then each factorable layer's rank."""
        shares, factored = self._shares_left(widths)
        shares[:, self._factorable] = np.minimum(shares[:, self._factorable], factored)
        return 1 - (1 - present * shares) @ self._times / self._total

    def factoring_pays(self, widths: np.ndarray) -> np.ndarray:
        shares, factored = self._shares_left(widths)
        return factored[0] < shares[0, self._factorable]

    def _shares_left(self, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        channels, ranks = np.split(np.atleast_2d(widths), [len(self._sizes)], axis=1)
        outputs, inputs = 1 - (self._sizes - channels) @ self._shares.transpose(0, 2, 1)
        edges = _EDGE_SHARE * (outputs + inputs)
        whole = np.where(self._depthwise, outputs, (1 - 2 * _EDGE_SHARE) * outputs * inputs + edges)
        halves = ranks * (
            inputs[:, self._factorable] * self._vertical + outputs[:, self._factorable] * self._horizontal
        )
        return whole, (1 - 2 * _EDGE_SHARE) * halves + edges[:, self._factorable] + _FACTORING_OVERHEAD


def make_plans(
    channel_harms: Mapping[str, np.ndarray],
    rank_harms: Mapping[str, np.ndarray],
    blocks: Mapping[str, list[str]],
    latency: LatencyModel,
    alignment: int,
) -> list[Plan]:
    """From taking nothing to taking all that can go, each a little faster than the one before.

    Harms are by width and by rank, in the order of the latency model's groups and factorable layers.
    """
    names, tables = [*channel_harms, *rank_harms], [*channel_harms.values(), *rank_harms.values()]
    groups = len(channel_harms)
    sizes = np.array([len(table) - 1 for table in tables])
    inside = {
        block: [
            column
            for column, name in enumerate(names)
            if (name in inner_groups if column < groups else is_inside(name, block))
        ]
        for block, inner_groups in blocks.items()
    }
    widths, present = sizes.copy(), np.ones(len(latency.layers))
    removed_blocks: list[str] = []
    gone: set[int] = set()

    def share_left(widths: np.ndarray, present: np.ndarray) -> np.ndarray:
        # A layer that is still whole gets a rank at which factoring cannot pay.
        whole = (widths == sizes) & (np.arange(len(sizes)) >= groups)
        return latency.share_left(np.where(whole, 10**6, widths), present)

    def current_plan() -> Plan:
        taken = np.concatenate([np.ones(groups, bool), latency.factoring_pays(widths)]) & (widths < sizes)
        columns = [column for column in np.flatnonzero(taken) if column not in gone]
        return Plan(
            {names[column]: int(widths[column]) for column in columns if column < groups},
            {names[column]: int(widths[column]) for column in columns if column >= groups},
            list(removed_blocks),
            float(1 / left),
            float(total_harm),
        )

    plans, total_harm, left = [Plan()], 0.0, 1.0
    while True:
        # Every narrower width is a move, since harmless channels may come after a harmful one.
        moves = [
            (column, width)
            for column in range(len(names))
            for width in _aligned_widths(widths[column], latency.units.get(names[column], alignment))
            if column not in gone
        ]
        after = np.tile(widths, (len(moves), 1))
        for row, (column, width) in enumerate(moves):
            after[row, column] = width
        saved = list(left - share_left(after, present)) if moves else []
        harms = [tables[column][width] - tables[column][widths[column]] for column, width in moves]

        standing = [block for block in blocks if block not in removed_blocks]
        without = [present * [not is_inside(layer, block) for layer in latency.layers] for block in standing]
        for block, layers in zip(standing, without, strict=True):
            saved.append(left - share_left(widths, layers)[0])
            whole = _BLOCK_PENALTY * max(channel_harms[name][0] for name in blocks[block])
            harms.append(max(whole - sum(tables[column][widths[column]] for column in inside[block]), 0))

        # Time beyond the next level is worth nothing, which keeps the steps between levels small.
        useful = np.minimum(saved, 2 * (left - 1 / (_LEVEL_STEP * plans[-1].speedup)) + 0.01 * left)
        if not len(useful) or useful.max() <= 1e-6:
            return plans
        best = int(np.argmin(np.where(useful > 1e-6, (np.array(harms) + 1e-20) / np.maximum(useful, 1e-6), np.inf)))
        if best < len(moves):
            widths = after[best]
        else:
            removed_blocks.append(standing[best - len(moves)])
            present = without[best - len(moves)]
            gone.update(inside[removed_blocks[-1]])
        total_harm, left = total_harm + harms[best], left - saved[best]
        if 1 / left >= _LEVEL_STEP * plans[-1].speedup:
            plans.append(current_plan())


def _aligned_widths(width: int, alignment: int) -> range:
    """Kernels work on whole vectors of channels, and an odd count can be slower than the full one."""
    step = alignment * max(1, width // (32 * alignment))
    return range((width - 1) // step * step, 0, -step)
