"""The work behind `conv_bn_fusion`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from otx_opt.errors import some_of
from otx_opt.job.job import Job
from otx_opt.modifiers.passes.nodes import changing
from otx_opt.network.edits import FusedNorm
from otx_opt.network.network import Network

Pair = tuple[str, str]
_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_TOLERANCE = 1e-4


def fuse(job: Job) -> None:
    rounded = {entry.get("layer") for step in job.network.simulation for entry in step["data"].get("nodes", ())}
    with changing(job) as network:
        calls = network.calls(_CONVOLUTIONS | nn.modules.batchnorm._BatchNorm)
        once = {name for name, count in Counter(call.name for call in calls).items() if count == 1}
        sources = {id(call.outputs): call.name for call in calls if isinstance(call.layer, _CONVOLUTIONS)}
        pairs = [
            (sources[id(call.inputs[0])], call.name)
            for call in calls
            if getattr(call.layer, "running_mean", None) is not None
            and {sources.get(id(call.inputs[0])), call.name} <= once
        ]
        # Folding would move a weight to another value of its simulated format.
        plain = [pair for pair in pairs if not rounded.intersection(pair)]
        sound = _sound_pairs(network, plain, network.run(network.example_input().numpy()))
        _fold(network, sound)
    if skipped := [norm for convolution, norm in pairs if (convolution, norm) not in sound]:
        job.control.note(f"These batch norms were not fused, since that would change the outputs: {some_of(skipped)}.")


def _sound_pairs(network: Network, pairs: Sequence[Pair], expected: np.ndarray) -> list[Pair]:
    """A trial shows a convolution's other readers, and layers that rescale their weights, without any graph."""
    _fold(trial := network.cloned("trial"), pairs)
    if np.abs(trial.run(network.example_input().numpy()) - expected).max() <= _TOLERANCE * np.abs(expected).max():
        return list(pairs)
    half = len(pairs) // 2
    return _sound_pairs(network, pairs[:half], expected) + _sound_pairs(network, pairs[half:], expected) if half else []


def _fold(network: Network, pairs: Sequence[Pair]) -> None:
    module: Any = network.module
    for convolution, name in pairs:
        layer, norm = module.get_submodule(convolution), module.get_submodule(name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        layer.weight, layer.bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
        module.set_submodule(name, FusedNorm(norm))
        network.edits.record_fusion(module, convolution, name)
        network.add_method("LAYER_FUSION")
