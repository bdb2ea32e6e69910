"""A timer for tests. On tiny models, real timings would make a test's outcome depend on the machine and its load."""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov

from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.ir import stages_of
from otx_opt.runtimes.timing import KernelTimes, Timer, Timing, Workload

_MULTIPLY_ADDS_PER_MS = {"f32": 3e7, "default": 4.5e7, "int8": 1e8}
_MS_PER_LAYER = 0.002


class CountingTimer(Timer):
    """Gives each model the time that its multiply-adds would take at a fixed rate, without running it."""

    def compare(
        self, models: Sequence[Deployment], seconds: float, objective: str = "latency", work: Sequence[Workload] = ()
    ) -> list[Timing]:
        timings: list[Timing] = []
        for place, model in enumerate(models):
            stages = stages_of(model.runtime.as_ir(model.model))
            paths = np.cumsum([_whole_time([each], model.precision) for each in stages])
            paths += [_whole_time(_early_exits(each), model.precision) for each in stages]
            shares = work[place].shares if work else [1]
            mean = float(paths[: len(shares)] @ shares)
            ratio = timings[0].latency_ms / mean if timings else 1
            timings.append(Timing(mean, ratio, (0.99 * ratio, 1.01 * ratio), tuple((paths / mean).tolist())))
        return timings

    def profile(self, models: Sequence[Deployment], seconds: float) -> list[KernelTimes]:
        return [_layer_times(each.runtime.as_ir(each.model), each.precision) for each in models]


def _early_exits(graph: ov.Model) -> list[ov.Model]:
    return [node.get_then_body() for node in graph.get_ops() if node.get_type_name() == "If"]


def _whole_time(graphs: Sequence[ov.Model], precision: str) -> float:
    return sum(time for graph in graphs for _, time in _layer_times(graph, precision))


def _layer_times(graph: ov.Model, precision: str) -> KernelTimes:
    times = []
    for node in graph.get_ordered_ops():
        is_weighted = "Convolution" in node.get_type_name() or node.get_type_name() == "MatMul"
        if is_weighted and node.output(0).partial_shape.is_static:
            data, weights = node.input_values()[:2]
            each = data.shape[-1] if node.get_type_name() == "MatMul" else math.prod(weights.shape) / node.shape[1]
            rate = _MULTIPLY_ADDS_PER_MS["int8" if _is_quantized(weights.node) else precision]
            times.append(([node.get_friendly_name()], _MS_PER_LAYER + math.prod(node.shape) * each / rate))
    return times


def _is_quantized(node: ov.Node) -> bool:
    while node.get_type_name() in ("Multiply", "Subtract", "Convert", "Reshape", "Transpose"):
        node = node.input_value(0).node
    return node.get_type_name() == "FakeQuantize" or node.get_output_element_type(0).is_integral()
