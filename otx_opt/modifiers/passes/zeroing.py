"""The work behind the `prune` pass."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from otx_opt.job.job import Job
from otx_opt.modifiers.passes.files import as_csv, output_file, write_text
from otx_opt.modifiers.passes.nodes import Node, changing, watch_nodes
from otx_opt.modifiers.sparsity.masks import keep_largest
from otx_opt.network.simulation import Simulated

if TYPE_CHECKING:
    from otx_opt.modifiers.passes.editing import Prune

_SAMPLED_VALUES = 2_000_000


def prune(job: Job, options: Prune) -> None:
    nodes = [node for node in options.nodes(job) if node.layer and node.operation in ("conv1d", "conv2d", "linear")]
    layers = list(dict.fromkeys(str(node.layer) for node in nodes))
    if options.weight.sparsity:
        with changing(job) as network, torch.no_grad():
            weights = {f"{layer}.weight": network.module.get_parameter(f"{layer}.weight") for layer in layers}
            random = torch.Generator().manual_seed(job.options.job.seed)
            scores = {
                name: each.abs() if options.weight.method == "l1-norm" else torch.rand(each.shape, generator=random)
                for name, each in weights.items()
            }
            masks = keep_largest(scores, options.weight.sparsity, together=options.weight.scope == "global")
            for name, mask in masks.items():
                weights[name].masked_fill_(~mask, 0)
            network.record_sparse(weights)
    thresholds: dict[str, float] = {}
    if (activation := options.activation).sparsity:
        thresholds = _thresholds(job, options, nodes) if activation.method == "l1-norm" else {}
        data = {
            "layers": layers,
            "thresholds": thresholds,
            "sparsity": activation.sparsity,
            "seed": job.options.job.seed,
        }
        with changing(job) as network:
            network.simulation.append({"type": "prune", "data": data})
    module = job.network.module
    rows = [
        (layer, round(float((module.get_parameter(f"{layer}.weight") == 0).float().mean()), 4), thresholds.get(layer))
        for layer in layers
    ]
    write_text(output_file(job, "prune/summary.csv"), as_csv(("Layer", "Weight sparsity", "Input threshold"), rows))


def _thresholds(job: Job, options: Prune, nodes: list[Node]) -> dict[str, float]:
    """Fixed here, so that an image's answer does not depend on the others in its batch."""
    count, layers = min(options.num_samples, len(job.data.splits.train)), {node.layer for node in nodes}
    share = min(_SAMPLED_VALUES / count / sum(math.prod(node.input_shapes[0]) for node in nodes), 1)
    samples, random = defaultdict(list), np.random.default_rng(job.options.job.seed)

    def watch(node: Node, inputs: list[Tensor], _: Tensor) -> None:
        if node.layer in layers:
            values = inputs[0].flatten().numpy()
            samples[str(node.layer)].append(np.abs(random.choice(values, math.ceil(share * len(values)))))

    images = job.data.training_inputs(count, job.network.preprocessing, "Measuring activations")
    watch_nodes(job.network, options, map(torch.from_numpy, images), watch)
    pooled = {layer: np.concatenate(parts) for layer, parts in samples.items()}
    if options.activation.scope == "global":
        return dict.fromkeys(
            pooled, float(np.quantile(np.concatenate([*pooled.values()]), options.activation.sparsity))
        )
    return {layer: float(np.quantile(values, options.activation.sparsity)) for layer, values in pooled.items()}


class _Threshold(nn.Module):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self._threshold = threshold

    def forward(self, values: Tensor) -> Tensor:
        return values * (values.abs() > self._threshold).float()


@dataclass
class _RandomMask:
    """The same places for every image."""

    sparsity: float
    seed: tuple[int, int]
    by_shape: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def __call__(self, values: Tensor) -> Tensor:
        if (shape := tuple(map(int, values.shape[1:]))) not in self.by_shape:
            kept = np.random.default_rng(self.seed).random(shape) >= self.sparsity
            self.by_shape[shape] = torch.from_numpy(kept.astype(np.float32))
        return values * self.by_shape[shape].to(values.device)


def mask_activations(model: Simulated, data: Mapping[str, Any]) -> None:
    for number, layer in enumerate(data["layers"]):
        threshold = data["thresholds"].get(layer)
        mask = _RandomMask(data["sparsity"], (data["seed"], number)) if threshold is None else _Threshold(threshold)
        model.layer(layer).inputs.insert(0, mask)
