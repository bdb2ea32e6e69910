"""Times models in short alternating turns, so that a change in the machine's load hits them all alike."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from otx_opt.deploy.runtime import CompiledModel, OnnxModel, Runnable

_TURN_SECONDS = 0.02
_FEWEST_ROUNDS = 9
_COMPILATIONS = 4


@dataclass(frozen=True)
class Timing:
    latency_ms: float
    speedup: float
    """Over the first model of the comparison."""
    speedup_interval: tuple[float, float]


def time_interleaved(graphs: Sequence[Runnable], seconds: float, objective: str = "latency") -> list[Timing]:
    """Takes about `seconds`, or longer for slow models. For throughput, latency is the time per image."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    # Where its weights land in memory makes one compilation of a small model several percent faster than
    # the next. So all models are compiled together, and again for as long as that is cheap.
    while not rounds or time.perf_counter() < end:
        started = time.perf_counter()
        turns = [_turn(graph, objective) for graph in graphs]
        compiling = time.perf_counter() - started
        end += compiling
        share = max(seconds / _COMPILATIONS, compiling)
        rounds += _rounds(turns, min(share, end - time.perf_counter()), _FEWEST_ROUNDS - len(rounds))

    times = np.array(rounds)
    ratios = np.sort(times[:, :1] / times, axis=0)
    # The order statistics that bound a median with 95% confidence.
    outside = max(0, math.floor(len(times) / 2 - 0.98 * math.sqrt(len(times))))
    # Each latency follows from its paired ratio, which is steadier than its own median.
    first_ms = 1000 * float(np.median(times[:, 0]))
    return [
        Timing(first_ms / float(np.median(own)), float(np.median(own)), (float(own[outside]), float(own[-1 - outside])))
        for own in ratios.T
    ]


def profile_interleaved(graphs: Sequence[ov.Model], seconds: float) -> list[list[tuple[list[str], float]]]:
    """Each graph's `kernel_times`."""
    models = [CompiledModel(graph, profiling=True) for graph in graphs]
    _rounds([_latency_turn(model) for model in models], seconds, fewest=3)
    return [model.kernel_times() for model in models]


def _rounds(turns: Sequence[Callable[[], float]], seconds: float, fewest: int) -> list[list[float]]:
    for warm_up in turns:
        warm_up()
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < fewest or time.perf_counter() < end:
        rounds.append([turn() for turn in turns])
    return rounds


def _turn(graph: Runnable, objective: str) -> Callable[[], float]:
    if isinstance(graph, bytes):
        model = OnnxModel(graph)
        batch = np.random.default_rng(0).standard_normal(model.session.get_inputs()[0].shape, np.float32)
        return _repeated(lambda: model.outputs(batch))
    return (_throughput_turn if objective == "throughput" else _latency_turn)(CompiledModel(graph, objective))


def _random_input(model: CompiledModel) -> ov.Tensor:
    shape = tuple(model.compiled.input(0).shape)
    return ov.Tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def _latency_turn(model: CompiledModel) -> Callable[[], float]:
    request = model.compiled.create_infer_request()
    request.set_input_tensor(_random_input(model))
    return _repeated(lambda: request.infer(share_outputs=True))


def _repeated(call: Callable[[], object]) -> Callable[[], float]:
    def one_call() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def turn() -> float:
        # The first call finds the caches filled by the other model. That matters only if it is short.
        times = [one_call()]
        while sum(times) < _TURN_SECONDS or (len(times) < 3 and sum(times) < 2 * _TURN_SECONDS):
            times.append(one_call())
        return float(np.median(times[1:] or times))

    return turn


def _throughput_turn(model: CompiledModel) -> Callable[[], float]:
    queue = ov.AsyncInferQueue(model.compiled)
    for index in range(len(queue)):
        queue[index].set_input_tensor(_random_input(model))

    def turn() -> float:
        start, images = time.perf_counter(), 0
        while images < 2 * len(queue) or images % len(queue) or time.perf_counter() - start < 2 * _TURN_SECONDS:
            queue.start_async()
            images += 1
        queue.wait_all()
        return (time.perf_counter() - start) / images

    return turn
