"""Residual blocks that can be taken out whole."""

from collections.abc import Sequence

import torch
from torch import nn

from otx_opt.modifiers.pruning.groups import ChannelGroup
from otx_opt.network.edits import RemovedBlock, is_inside
from otx_opt.network.network import Network


def find_blocks(network: Network, groups: Sequence[ChannelGroup]) -> dict[str, list[str]]:
    """Each block, with the groups inside it.

    A block is an entry in a list of layers that still passes its input on once its weights are zeroed.
    """
    module = network.module
    inner = {}
    for name, container in module.named_modules():
        if isinstance(container, nn.Sequential | nn.ModuleList):
            for key, _ in container.named_children():
                block = f"{name}.{key}".removeprefix(".")
                inside = [
                    group.name for group in groups if all(is_inside(member.layer, block) for member in group.members)
                ]
                if inside:
                    inner[block] = inside

    calls = {call.name: call for call in network.calls(nn.Module) if call.name in inner}
    blocks = [block for block, call in calls.items() if _passes_input_on(call.layer, call.inputs, call.options)]
    # A stage of blocks passes the test too, and is left to go one block at a time.
    return {block: inner[block] for block in blocks if not any(is_inside(other, block) for other in blocks)}


def remove_blocks(network: Network, blocks: Sequence[str]) -> None:
    for block in blocks:
        network.module.set_submodule(block, RemovedBlock())
        network.edits.record_removal(block)
        network.add_method("BLOCK_REMOVAL")


def _passes_input_on(block: nn.Module, inputs: tuple[object, ...], options: dict[str, object]) -> bool:
    if not inputs or not isinstance(inputs[0], torch.Tensor):
        return False
    zeros = {name: torch.zeros_like(parameter) for name, parameter in block.named_parameters()}
    positive = inputs[0].abs() + 1  # so that a ReLU after the sum changes nothing
    with torch.no_grad():
        outputs = torch.func.functional_call(block, zeros, (positive.clone(), *inputs[1:]), options)
    return isinstance(outputs, torch.Tensor) and outputs.shape == positive.shape and torch.allclose(outputs, positive)
