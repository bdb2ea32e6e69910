"""Takes channels where they cost the most measured time per unit of harm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from otx_opt.deploy.runtime import layer_name
from otx_opt.modifiers.pruning.blocks import is_inside
from otx_opt.modifiers.pruning.groups import ChannelGroup
from otx_opt.modifiers.pruning.importance import Ranking

# The share of a kernel's time that goes with the width of one side alone: loading, storing, requantizing.
_EDGE_SHARE = 0.06
# Unlike pruned channels, a removed block does not leave its mean behind.
_BLOCK_PENALTY = 1.5
_LEVEL_STEP = 1.025


@dataclass
class Plan:
    widths: dict[str, int]
    removed_blocks: list[str] = field(default_factory=list)
    speedup: float = 1
    harm: float = 0


class LatencyModel:
    """Each layer's measured time, scaled by the share of its inputs and outputs that is left."""

    def __init__(
        self, module: nn.Module, groups: Sequence[ChannelGroup], kernel_times: Sequence[tuple[list[str], float]]
    ) -> None:
        layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
        self.layers = list(layers)
        self._times = np.zeros(len(layers))
        self._total = sum(time for _, time in kernel_times)
        for nodes, time in kernel_times:
            if owner := next((name for node in nodes if (name := layer_name([node])) in layers), None):
                self._times[self.layers.index(owner)] += time
        # By side (outputs, inputs), layer and group: the share of that side which one channel is.
        self._shares = np.zeros((2, len(layers), len(groups)))
        for column, group in enumerate(groups):
            for member in group.members:
                if member.layer in layers:
                    side = int(member.reads)
                    share = member.channels.shape[1] / layers[member.layer].weight.shape[side]
                    self._shares[side, self.layers.index(member.layer), column] = share
        self._depthwise = np.array([getattr(layer, "groups", 1) > 1 for layer in layers.values()])

    def share_left(self, removed: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Of the model's time, given channels removed by group (a row per plan) and which layers are present."""
        outputs, inputs = 1 - np.atleast_2d(removed) @ self._shares.transpose(0, 2, 1)
        dense = (1 - 2 * _EDGE_SHARE) * outputs * inputs + _EDGE_SHARE * (outputs + inputs)
        saved = (1 - present * np.where(self._depthwise, outputs, dense)) @ self._times
        return 1 - saved / self._total


def make_plans(
    groups: Sequence[ChannelGroup],
    rankings: Mapping[str, Ranking],
    blocks: Mapping[str, list[str]],
    latency: LatencyModel,
    alignment: int,
) -> list[Plan]:
    """From taking nothing to taking all that can go, each a little faster than the one before."""
    names = [group.name for group in groups]
    sizes = np.array([group.size for group in groups])
    widths, present = sizes.copy(), np.ones(len(latency.layers))
    removed_blocks: list[str] = []
    gone: set[str] = set()

    def harm(name: str) -> float:
        return float(rankings[name].harm[widths[names.index(name)]])

    plans, total_harm, left = [Plan({})], 0.0, 1.0
    while True:
        # Every narrower width is a move, since a stretch of cheap channels may lie behind a dear one.
        moves = [
            (column, width)
            for column, name in enumerate(names)
            for width in _aligned_widths(widths[column], alignment)
            if name not in gone
        ]
        after = np.tile(widths, (len(moves), 1))
        for row, (column, width) in enumerate(moves):
            after[row, column] = width
        saved = list(left - latency.share_left(sizes - after, present)) if moves else []
        harms = [rankings[names[column]].harm[width] - harm(names[column]) for column, width in moves]

        standing = [block for block in blocks if block not in removed_blocks]
        without = [present * [not is_inside(layer, block) for layer in latency.layers] for block in standing]
        for block, layers in zip(standing, without, strict=True):
            saved.append(left - latency.share_left(sizes - widths, layers)[0])
            whole = _BLOCK_PENALTY * max(rankings[name].harm[0] for name in blocks[block])
            harms.append(whole - sum(harm(name) for name in blocks[block]))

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
            gone.update(blocks[removed_blocks[-1]])
        total_harm, left = total_harm + harms[best], left - saved[best]
        if 1 / left >= _LEVEL_STEP * plans[-1].speedup:
            narrowed = (column for column in np.flatnonzero(widths < sizes) if names[column] not in gone)
            changed = {names[column]: int(widths[column]) for column in narrowed}
            plans.append(Plan(changed, list(removed_blocks), float(1 / left), float(total_harm)))


def _aligned_widths(width: int, alignment: int) -> range:
    """Kernels work on whole vectors of channels, and an odd count can be slower than the full one."""
    step = alignment * max(1, width // (32 * alignment))
    return range((width - 1) // step * step, 0, -step)
