"""A timer for tests. On tiny models, real timings would make a test's outcome depend on the machine and its load."""

import math
from collections.abc import Sequence

import openvino as ov

from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.timing import Images, KernelTimes, Timer, Timing

_MULTIPLY_ADDS_PER_MS = {"f32": 3e7, "default": 4.5e7, "int8": 1e8}
_MS_PER_LAYER = 0.002


class CountingTimer(Timer):
    """Gives each model the time that its multiply-adds would take at a fixed rate, without running it."""

    def compare(
        self, models: Sequence[Deployment], seconds: float, objective: str = "latency", images: Sequence[Images] = ()
    ) -> list[Timing]:
        latencies = [sum(time for _, time in each) for each in self.profile(models, seconds)]
        speedups = [latencies[0] / each for each in latencies]
        return [Timing(ms, ratio, (0.99 * ratio, 1.01 * ratio)) for ms, ratio in zip(latencies, speedups, strict=True)]

    def profile(self, models: Sequence[Deployment], seconds: float) -> list[KernelTimes]:
        return [_layer_times(each) for each in models]


def _layer_times(deployment: Deployment) -> KernelTimes:
    times = []
    for node in deployment.runtime.as_ir(deployment.model).get_ordered_ops():
        if ("Convolution" in node.get_type_name() or node.get_type_name() == "MatMul") and node.output(
            0
        ).partial_shape.is_static:
            data, weights = node.input_values()[:2]
            each = data.shape[-1] if node.get_type_name() == "MatMul" else math.prod(weights.shape) / node.shape[1]
            rate = _MULTIPLY_ADDS_PER_MS["int8" if _is_quantized(weights.node) else deployment.precision]
            times.append(([node.get_friendly_name()], _MS_PER_LAYER + math.prod(node.shape) * each / rate))
    return times


def _is_quantized(node: ov.Node) -> bool:
    while node.get_type_name() in ("Multiply", "Subtract", "Convert", "Reshape", "Transpose"):
        node = node.input_value(0).node
    return node.get_type_name() == "FakeQuantize" or node.get_output_element_type(0).is_integral()
