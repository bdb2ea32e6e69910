"""Which channels must go together, and taking them out for real."""

import copy
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_pruning
from torch import Tensor, nn
from torch_pruning.ops import OPTYPE

from otx_opt.network.network import Network

_OBSTACLES = {
    OPTYPE.OUTPUT: "the model's outputs",
    OPTYPE.PARAMETER: "a parameter outside any layer",
    OPTYPE.SPLIT: "a split",
    OPTYPE.UNBIND: "a split",
    OPTYPE.MHA: "attention",
    OPTYPE.LN: "a norm across channels",
    OPTYPE.GN: "a norm across channels",
}


@dataclass(eq=False)
class Member:
    """One side of one layer in a group."""

    layer: str
    reads: bool
    """True if the layer sums over these channels, false if it produces or passes them."""
    channels: Tensor
    """A row for each of the group's channels: its places in this layer. Several after a flatten."""
    cut: Callable[[nn.Module, list[int]], object]


@dataclass(eq=False)
class ChannelGroup:
    name: str
    size: int
    members: list[Member]
    unit: int = 1
    """Channels go only in whole blocks of this many. More than 1 for the heads of an attention layer."""

    @property
    def readers(self) -> list[Member]:
        return [member for member in self.members if member.reads]


Kept = dict[tuple[str, bool], Tensor]
"""By layer and side (`Member.reads`), the positions that its remaining channels had before."""


def find_groups(network: Network) -> tuple[list[ChannelGroup], dict[str, str]]:
    """The groups that a dry run shows to be safe, and for each of the others, the reason."""
    groups, skipped = _coupled_groups(network)
    gc.collect()  # the dependency graph holds a copy of the model in cycles, and the dry run makes two more
    heads = list(_head_groups(network.module))
    sound = _sound_groups(network, groups) + _sound_groups(network, heads)
    projections = {member.layer for group in heads if group in sound for member in group.members if not member.reads}
    skipped |= {group.name: "an operation that depends on their number" for group in groups if group not in sound}
    skipped = {name: reason for name, reason in skipped.items() if name not in projections}
    order = [name for name, _ in network.module.named_modules()]
    return sorted(sound, key=lambda group: order.index(group.name)), skipped


def _coupled_groups(network: Network) -> tuple[list[ChannelGroup], dict[str, str]]:
    module = copy.deepcopy(network.module).eval().requires_grad_(True)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.PReLU) and layer.num_parameters == 1:  # torch-pruning finds no width in it
            module.set_submodule(name, nn.LeakyReLU())
    names = {layer: name for name, layer in module.named_modules()}
    calls: dict[nn.Module, int] = defaultdict(int)
    for layer in names:
        layer.register_forward_pre_hook(lambda layer, _: calls.__setitem__(layer, calls[layer] + 1))
    with torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(
            module, network.example_input(), forward_fn=lambda model, images: model(images), verbose=False
        )

    _bound_the_walks(graph, module, calls)
    groups, skipped, grouped = [], {}, _output_layers(graph)
    for layer in graph.module2node:
        if not isinstance(layer, nn.modules.conv._ConvNd | nn.Linear) or layer in grouped:
            continue
        pruner = graph.get_pruner_of_module(layer)
        try:
            coupled = graph.get_pruning_group(layer, pruner.prune_out_channels, range(pruner.get_out_channels(layer)))
        except _Runaway:
            skipped[names[layer]] = "a reshaping that cannot be followed"
            continue
        grouped |= {dep.target.module for dep, _ in coupled if graph.is_out_channel_pruning_fn(dep.handler)}
        group, obstacle = _as_data(coupled, graph, names, calls)
        if obstacle == _OBSTACLES[OPTYPE.OUTPUT]:
            continue
        if obstacle:
            skipped[group.name] = obstacle
        elif group.readers:
            groups.append(group)
    return groups, skipped


def _head_groups(module: nn.Module) -> Iterator[ChannelGroup]:
    """The dependency graph cannot follow attention. This knows its layers by the names in timm and transformers."""
    for name, attention in module.named_modules():
        layers = {key: each for key, each in attention.named_children() if type(each) is nn.Linear}
        writers = ["qkv"] if "qkv" in layers else ["q_proj", "k_proj", "v_proj"]
        reader = next((key for key in ("proj", "o_proj", "out_proj") if key in layers), None)
        if (
            not reader
            or not layers.keys() >= {*writers}
            or not isinstance(unit := getattr(attention, "head_dim", None), int)
        ):
            continue
        size = layers[reader].in_features
        if size <= unit or sum(layers[key].out_features for key in writers) != 3 * size:
            continue
        members = [
            Member(f"{name}.{reader}", True, torch.arange(size)[:, None], torch_pruning.prune_linear_in_channels)
        ]
        for key in writers:
            places = torch.arange(layers[key].out_features).view(-1, size).T
            members.append(Member(f"{name}.{key}", False, places, torch_pruning.prune_linear_out_channels))
        yield ChannelGroup(name, size, members, unit)


def _recount_heads(network: Network, group: ChannelGroup, width: int) -> None:
    attention, heads = network.module.get_submodule(group.name), width // group.unit
    for attribute, value in {"num_heads": heads, "num_attention_heads": heads, "attn_dim": width}.items():
        if hasattr(attention, attribute):
            setattr(attention, attribute, value)
    network.edits.record_sizes(network.module, group.name)


class _Runaway(Exception):
    pass


def _bound_the_walks(graph: Any, module: nn.Module, calls: Mapping[nn.Module, int]) -> None:
    """torch-pruning follows channels round a loop of reshapes without end, multiplying them at each turn."""
    widest = 2 * max(max(parameter.shape, default=0) for parameter in module.parameters())

    def checked(channels: list[Any]) -> list[Any]:
        if len(channels) > widest or any(abs(channel.idx) > widest for channel in channels):
            raise _Runaway
        return channels

    for layer, node in graph.module2node.items():
        if calls.get(layer, 0) > 1 and node.type != OPTYPE.ELEMENTWISE:
            node.dependencies = []  # a group that comes here is skipped anyway
        for dependency in node.dependencies:
            dependency.index_mapping.append(checked)


def _output_layers(graph: Any) -> set[Any]:
    """The layers that give the model's outputs, with all that follows them."""
    found, waiting = set(), [node for node in graph.module2node.values() if node.type == OPTYPE.OUTPUT]
    while waiting:
        if (node := waiting.pop()).module not in found:
            found.add(node.module)
            waiting += [] if node.type in (OPTYPE.CONV, OPTYPE.LINEAR) else node.inputs
    return found


def remove_channels(network: Network, groups: Sequence[ChannelGroup], removed: Mapping[str, Tensor]) -> Kept:
    """Shrinks `network` in place. All cuts to one side of a layer are made at once, since each shifts the rest."""
    module = network.module
    cuts: dict[tuple[str, bool], tuple[Member, set[int]]] = {}
    for group in groups:
        for member in group.members if len(removed.get(group.name, ())) else ():
            _, places = cuts.setdefault((member.layer, member.reads), (member, set()))
            places.update(member.channels[removed[group.name]].flatten().tolist())
        if group.unit > 1 and group.name in removed:
            _recount_heads(network, group, group.size - len(removed[group.name]))
    kept = {}
    for (name, reads), (member, places) in cuts.items():
        layer: Any = module.get_submodule(name)
        width = layer.weight.shape[int(reads)] if layer.weight is not None else layer.num_features
        kept[name, reads] = torch.tensor(sorted(set(range(width)) - places))
        member.cut(layer, sorted(places))
        network.edits.record_sizes(module, name)
        network.add_method("FILTER_PRUNING")
    return kept


def _as_data(
    coupled: Any, graph: Any, names: Mapping[nn.Module, str], calls: Mapping[nn.Module, int]
) -> tuple[ChannelGroup, str | None]:
    root = coupled[0]
    group = ChannelGroup(names[root.dep.target.module], len(root.idxs), [])
    for item in coupled:
        layer = item.dep.target.module
        if obstacle := _OBSTACLES.get(item.dep.target.type):
            return group, obstacle
        if not isinstance(layer, nn.Module) or layer not in names:
            continue
        depthwise = isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels == layer.out_channels
        if calls[layer] > 1:
            return group, "a layer that is used more than once"
        if getattr(layer, "groups", 1) > 1 and not depthwise:
            return group, "a grouped convolution"
        if not isinstance(layer, nn.Conv2d | nn.Linear | nn.modules.batchnorm._BatchNorm | nn.PReLU):
            return group, f"a {type(layer).__name__}"
        roots = torch.tensor(item.root_idxs)
        if len(roots.bincount(minlength=group.size).unique()) > 1:
            return group, "a layer that takes only some of them"
        channels = torch.tensor(item.idxs)[roots.argsort(stable=True)].view(group.size, -1)
        reads = not graph.is_out_channel_pruning_fn(item.dep.handler)
        group.members.append(Member(names[layer], reads, channels, item.dep.handler))
    return group, None


def _sound_groups(network: Network, groups: list[ChannelGroup]) -> list[ChannelGroup]:
    """Halves the list until the groups at fault are found."""
    if not groups or _cut_equals_mask(network, groups):
        return groups
    half = len(groups) // 2
    return _sound_groups(network, groups[:half]) + _sound_groups(network, groups[half:]) if half else []


def _cut_equals_mask(network: Network, groups: Sequence[ChannelGroup]) -> bool:
    """Cutting channels must give exactly what ignoring them gives. Otherwise the graph was misread."""
    removed = {group.name: torch.arange(group.size).view(-1, group.unit)[1::4].flatten() for group in groups}
    cut, masked = network.cloned("cut"), network.cloned("masked")
    images = network.example_input(2).numpy()
    try:
        remove_channels(cut, groups, removed)
        for group in groups:
            for reader in group.readers:
                weight = masked.module.get_parameter(f"{reader.layer}.weight")
                weight.data[:, reader.channels[removed[group.name]].flatten()] = 0
        outputs, expected = (np.concatenate([each.ravel() for each in one.outputs(images)]) for one in (cut, masked))
    except Exception:  # whatever the user's forward() raises
        return False
    return outputs.shape == expected.shape and abs(outputs - expected).max() <= 1e-3 * abs(expected).max()
