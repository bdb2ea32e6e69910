"""Finds the layers that quantization harms most, and puts them back in float.

Both steps rewire the quantized graph to its float original, which takes milliseconds where
calibrating again would take many seconds.
"""

from collections.abc import Collection, Sequence

import numpy as np
import openvino as ov

from otx_opt.deploy.runtime import CompiledModel, layer_name
from otx_opt.modifiers.quantization.post_training import best_settings
from otx_opt.search.gate import Proposal
from otx_opt.search.job import Job

_WEIGHTED = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
# NNCF puts a layer's quantizer before any of these, which only move values about.
_MOVING = (
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "MaxPool",
    "Concat",
    "Split",
    "VariadicSplit",
    "Pad",
)


class Rewiring:
    def __init__(self, quantized: ov.Model, original: ov.Model) -> None:
        self._quantized = quantized
        self._original = {node.get_friendly_name(): node for node in original.clone().get_ordered_ops()}
        self._constant: set[str] = set()
        for name, node in self._original.items():
            sources = {value.node.get_friendly_name() for value in node.input_values()}
            if node.get_type_name() != "Parameter" and sources <= self._constant:
                self._constant.add(name)
        self.layers = self._find_layers()
        """For each quantized layer, the names of the nodes that belong to it."""

    def in_float(self, nodes: Collection[str]) -> ov.Model:
        """The quantized model, with these nodes reading what they read in the original."""
        model = self._quantized.clone()
        present = {node.get_friendly_name(): node for node in model.get_ops()}
        for name in present.keys() & nodes:
            for port, value in zip(present[name].inputs(), self._original[name].input_values(), strict=True):
                source = value.node.get_friendly_name()
                if source in self._constant:
                    port.replace_source_output(value)
                elif source in present:
                    port.replace_source_output(present[source].output(value.index))
        model.validate_nodes_and_infer_types()
        # The clone lets go of the constants that it shared with the original.
        return model.clone()

    def only_quantized(self, layer: str) -> ov.Model:
        return self.in_float(self._original.keys() - self._constant - self.layers[layer])

    def _find_layers(self) -> dict[str, set[str]]:
        layers = {}
        for node in self._quantized.get_ordered_ops():
            name = node.get_friendly_name()
            if name not in self._original or name in self._constant or node.get_type_name() in _MOVING:
                continue
            members = self._with_moving_sources(node)
            if not any(self._reads_quantizer(member) for member in members):
                continue
            if node.get_type_name() in _WEIGHTED:
                readers = [reader.get_node() for reader in node.output(0).get_target_inputs()]
                members += [reader for reader in readers if self._is_bias(reader)]
            layers[name] = {member.get_friendly_name() for member in members} & self._original.keys()
        return layers

    def _with_moving_sources(self, node: ov.Node) -> list[ov.Node]:
        sources = [value.node for value in node.input_values() if value.node.get_type_name() in _MOVING]
        live = [source for source in sources if source.get_friendly_name() not in self._constant]
        return [node, *(member for source in live for member in self._with_moving_sources(source))]

    def _is_bias(self, node: ov.Node) -> bool:
        original = self._original.get(node.get_friendly_name())
        return (
            original is not None
            and original.get_type_name() == "Add"
            and original.input_value(1).node.get_friendly_name() in self._constant
        )

    @staticmethod
    def _reads_quantizer(node: ov.Node) -> bool:
        return any(value.node.get_type_name() == "FakeQuantize" for value in node.input_values())


def rank_layers(job: Job, rewiring: Rewiring, images: int) -> list[str]:
    """Most harmful first, by the error in the model's outputs when that layer alone is quantized."""
    inputs = list(job.training_inputs(images, job.network.preprocessing, "Ranking layers"))
    expected = CompiledModel(job.network.export()).run(inputs)
    harm = {}
    for layer in job.control.track("Ranking layers", rewiring.layers, len(rewiring.layers)):
        outputs = CompiledModel(rewiring.only_quantized(layer)).run(inputs)
        harm[layer] = float(np.mean((outputs - expected) ** 2))
    return sorted(harm, key=lambda layer: -harm[layer])


def keep_float_layers(job: Job, counts: Sequence[int], ranking_images: int) -> None:
    start, _ = best_settings(job)
    if start is None:
        job.control.note("No layers were kept in float, because nothing had been quantized.")
        return
    rewiring = Rewiring(job.gate.graph_of(start.name), job.network.export())
    ranking = job.workspace.remember(f"ranking-{start.name}", lambda: rank_layers(job, rewiring, ranking_images))

    for position, count in enumerate(counts):
        if count >= len(ranking):
            return

        def propose(layers: list[str] = ranking[:count]) -> Proposal:
            graph = rewiring.in_float({node for layer in layers for node in rewiring.layers[layer]})
            names = [layer_name([layer]) for layer in layers]
            technique = f"{len(layers)} of {len(ranking)} layers kept in float"
            return Proposal(graph, job.network, technique, start.name, {"float_layers": names})

        candidate = job.gate.judge(f"int8-float{count}", propose)
        job.control.stage_progress((position + 1) / len(counts))
        if job.gate.standings.qualifying() or not job.gate.standings.goal.fast_enough(candidate):
            return
