"""Finds the layers that quantization harms most, and puts them back in float.

Both steps rewire the quantized graph to its float original, which takes milliseconds where
calibrating again would take many seconds.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np
import openvino as ov

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Details
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.partial_runs import PartialRuns
from otx_opt.modifiers.quantization.post_training import float_graph, quantize, quantize_graph
from otx_opt.modifiers.quantization.trials import best_trial
from otx_opt.network.network import as_tensors
from otx_opt.network.programs.translation import WEIGHTED
from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO, CompiledModel, layer_name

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
_PROFILING_SECONDS = 2
_LEAST_COST = 0.005
_MARGIN = 0.9
_BOLDEST_STEP = 0.25
_RANKING_MS_PER_LAYER = 200
_FEWEST_RANKING_IMAGES = 4
_SCREENED_TOGETHER = 5


class Rewiring:
    def __init__(self, quantized: ov.Model, original: ov.Model) -> None:
        self._quantized, self.original = quantized, original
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

    def nodes_of(self, layers: Iterable[str]) -> set[str]:
        return {node for layer in layers for node in self.layers[layer]}

    def only_quantized(self, *layers: str) -> ov.Model:
        return self.in_float(self._original.keys() - self._constant - self.nodes_of(layers))

    def _find_layers(self) -> dict[str, set[str]]:
        layers = {}
        for node in self._quantized.get_ordered_ops():
            name = node.get_friendly_name()
            if name not in self._original or name in self._constant or node.get_type_name() in _MOVING:
                continue
            members = self._with_moving_sources(node)
            if not any(self._reads_quantizer(member) for member in members):
                continue
            if node.get_type_name() in WEIGHTED:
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


def layer_harms(job: Job, rewiring: Rewiring, images: int, *, screen: bool = False) -> dict[str, float]:
    """How far the outputs move when each layer alone is quantized."""
    inputs = list(job.data.training_inputs(images, job.network.preprocessing, "Ranking layers"))
    runs, original = PartialRuns(rewiring.original, inputs), CompiledModel(rewiring.original)
    expected = as_tensors([np.concatenate(each) for each in zip(*map(original.outputs, inputs), strict=True)])

    def harms(groups: Sequence[Sequence[str]]) -> list[float]:
        found = []
        for layers in job.control.track("Ranking layers", groups, len(groups)):
            outputs = as_tensors(runs.outputs(rewiring.only_quantized(*layers), rewiring.nodes_of(layers)))
            found.append(max(float(job.problem.distillation_loss(job.network, outputs, expected, 1)), 0))
        return found

    return screened_harms(list(rewiring.layers), harms, _SCREENED_TOGETHER if screen else 1)


def screened_harms(
    layers: Sequence[str], harms: Callable[[Sequence[Sequence[str]]], list[float]], together: int
) -> dict[str, float]:
    """A few layers do most of the harm. So neighbours are measured together, and only the worst groups one by one."""
    groups = [layers[start : start + together] for start in range(0, len(layers), together)]
    of_groups = harms(groups)
    shared = {layer: harm / len(group) for group, harm in zip(groups, of_groups, strict=True) for layer in group}
    worst = sorted(np.argsort(of_groups)[::-1][: math.ceil(len(groups) / together)])
    suspects = [layer for place in worst if len(groups[place]) > 1 for layer in groups[place]]
    return shared | dict(zip(suspects, harms([[layer] for layer in suspects]), strict=True))


def rank_layers(job: Job, rewiring: Rewiring, quantized: ov.Model, images: int) -> dict[str, float]:
    """`layer_harms`, in the order of harm per time that INT8 saves there."""
    affordable = int(_RANKING_MS_PER_LAYER / job.gate.baseline.fp32_latency_ms)
    screen = affordable < _FEWEST_RANKING_IMAGES
    harm = layer_harms(job, rewiring, min(images, max(affordable, _FEWEST_RANKING_IMAGES)), screen=screen)
    both = [
        Deployment(OPENVINO, graph, job.gate.baseline.precision) for graph in (float_graph(job, job.network), quantized)
    ]
    in_float, in_int8 = timing.timer.profile(both, _PROFILING_SECONDS)
    # Leaving INT8 is never quite free: the tensors around the layer grow, and may need converting.
    least = _LEAST_COST * sum(time for _, time in in_int8)

    def cost(layer: str) -> float:
        float_ms, int8_ms = (sum(time for nodes, time in each if layer in nodes) for each in (in_float, in_int8))
        return max(float_ms - int8_ms, 0) + least

    return {layer: harm[layer] for layer in sorted(harm, key=lambda layer: -harm[layer] / cost(layer))}


def keep_float_layers(job: Job, tries: int, ranking_images: int) -> None:
    start = best_trial(job)
    if start is None:
        job.control.note("No layers were kept in float, because nothing had been quantized.")
        return
    standings, settings = job.gate.standings, start.details.quantization or QuantizationSettings()
    if job.runtime.runs_ir:
        quantized = job.gate.store.unfinished(start.name)
    else:  # the same layers are sensitive in any runtime, so OpenVINO ranks them
        quantized = quantize_graph(job, job.network, float_graph(job, job.network), settings)
    rewiring = Rewiring(quantized, float_graph(job, job.network))
    harm = job.workspace.remember(f"harm-{start.name}", lambda: rank_layers(job, rewiring, quantized, ranking_images))
    harm_left = sum(harm.values()) - np.cumsum([0, *harm.values()])

    def propose(layers: list[str]) -> Proposal:
        if job.runtime.runs_ir:
            graph = rewiring.in_float(rewiring.nodes_of(layers))
        else:
            in_float = {"float_layers": [layer_name([layer]) for layer in layers]}
            graph = quantize(job, job.network, settings.model_copy(update=in_float))
        return Proposal(graph, job.network, f"{len(layers)} of {len(harm)} layers kept in float")

    last, count = start, 0
    for attempt in range(tries):
        # Take as many layers as should bring the drop a little under the budget, if harms add up.
        wanted = _MARGIN * standings.goal.budget / max(last.expected_drop, standings.goal.binding_drop(last), 1e-9)
        enough = harm_left <= harm_left[count] * np.clip(wanted, _BOLDEST_STEP, _MARGIN)
        count = max(count + 1, int(enough.argmax()))
        if count >= len(harm):
            return

        details = Details(float_layers=[layer_name([layer]) for layer in list(harm)[:count]])
        origin = Origin(f"{start.name}-float{count}", start.name, details)
        last = job.gate.judge(origin, partial(propose, list(harm)[:count]))
        job.control.stage_progress((attempt + 1) / tries)
        # One that is no faster is still worth its smaller file, if no other keeps the budget.
        if last.within_budget or (not standings.goal.fast_enough(last) and standings.within_budget()):
            return
