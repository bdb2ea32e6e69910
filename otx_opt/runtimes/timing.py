"""Times models in short alternating turns, so that a change in the machine's load hits them all alike."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from otx_opt.runtimes.base import Deployment, Session
from otx_opt.runtimes.openvino import CompiledModel

_TURN_SECONDS = 0.02
_FEWEST_ROUNDS = 9
_COMPILATIONS = 4

Images = Sequence[np.ndarray]
KernelTimes = list[tuple[list[str], float]]
Turn = Callable[[], Sequence[float]]
"""Runs one model for a moment, and returns its seconds for one image of each path."""


@dataclass(frozen=True)
class Workload:
    """The images to time a model on. A cascade's time depends on the image, so it has images of each path."""

    images: Images
    paths: Sequence[int] = ()
    """The path that each image takes, if there are several."""
    shares: Sequence[float] = (1,)
    """Of each path, among all images."""

    def on_path(self, path: int) -> Images:
        return [image for image, own in zip(self.images, self.paths, strict=True) if own == path]


@dataclass(frozen=True)
class Timing:
    latency_ms: float
    speedup: float
    """Over the first model of the comparison."""
    speedup_interval: tuple[float, float]
    path_factors: tuple[float, ...] = (1,)
    """Each path's time, over the mean."""


class Timer:
    """Every measurement of speed goes through `timer`, so that tests can put a predictable one in its place."""

    def compare(
        self, models: Sequence[Deployment], seconds: float, objective: str = "latency", work: Sequence[Workload] = ()
    ) -> list[Timing]:
        """Takes about `seconds`, or longer for slow models. For throughput, latency is the time per image.

        `work` has each model's inputs. Without them it gets noise, on which a detector's NMS has other work to do.
        """
        rounds: list[list[Sequence[float]]] = []
        end = time.perf_counter() + seconds
        # Where its weights land in memory makes one compilation of a small model several percent faster than
        # the next. So all models are compiled together, and again for as long as that is cheap.
        while not rounds or time.perf_counter() < end:
            started = time.perf_counter()
            turns = [_turn(model, objective, own) for model, own in itertools.zip_longest(models, work)]
            compiling = time.perf_counter() - started
            end += compiling
            share = max(seconds / _COMPILATIONS, compiling)
            rounds += _rounds(turns, min(share, end - time.perf_counter()), _FEWEST_ROUNDS - len(rounds))
            del turns

        by_path = [np.array(own) for own in zip(*rounds, strict=True)]
        times = np.stack([own @ (work[place].shares if work else [1]) for place, own in enumerate(by_path)], axis=1)
        factors = [np.median(own / mean[:, None], axis=0).tolist() for own, mean in zip(by_path, times.T, strict=True)]
        ratios = np.sort(times[:, :1] / times, axis=0)
        # The order statistics that bound a median with 95% confidence.
        outside = max(0, math.floor(len(times) / 2 - 0.98 * math.sqrt(len(times))))
        # Each latency follows from its paired ratio, which is steadier than its own median.
        first_ms, medians = 1000 * float(np.median(times[:, 0])), np.median(ratios, axis=0).tolist()
        return [
            Timing(first_ms / median, median, (float(own[outside]), float(own[-1 - outside])), tuple(paths))
            for median, own, paths in zip(medians, ratios.T, factors, strict=True)
        ]

    def profile(self, models: Sequence[Deployment], seconds: float) -> list[KernelTimes]:
        """Each OpenVINO model's `kernel_times`."""
        compiled = [CompiledModel(each.model, each.precision, profiling=True) for each in models]
        _rounds([_latency_turn(model, _noise(model)) for model in compiled], seconds, fewest=3)
        return [model.kernel_times() for model in compiled]


timer = Timer()


def _rounds(turns: Sequence[Turn], seconds: float, fewest: int) -> list[list[Sequence[float]]]:
    for warm_up in turns:
        warm_up()
    rounds: list[list[Sequence[float]]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < fewest or time.perf_counter() < end:
        rounds.append([turn() for turn in turns])
    return rounds


def _turn(deployment: Deployment, objective: str, work: Workload | None) -> Turn:
    session = deployment.load(objective)
    work = work or Workload(_noise(session))
    if objective == "throughput" and isinstance(session, CompiledModel):
        groups = map(work.on_path, range(len(work.shares))) if work.paths else [work.images]
        turns = [_throughput_turn(session, images) for images in groups]
        return lambda: [turn() for turn in turns]
    return _mixed_turn(session, work) if work.paths else _latency_turn(session, work.images)


def _noise(session: Session) -> Images:
    return [np.random.default_rng(0).standard_normal(session.input_shape, np.float32)]


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _latency_turn(session: Session, images: Images) -> Turn:
    calls = itertools.cycle([session.timed_call(image) for image in images])

    def turn() -> list[float]:
        # The first call finds the caches filled by the other model. That matters only if it is short.
        times = [_seconds_of(next(calls))]
        while sum(times) < _TURN_SECONDS or (len(times) < 3 and sum(times) < 2 * _TURN_SECONDS):
            times.append(_seconds_of(next(calls)))
        return [float(np.median(times[1:] or times))]

    return turn


def _mixed_turn(session: Session, work: Workload) -> Turn:
    """The paths come in their natural mix, in which a rare one finds its weights gone from the nearer caches."""
    calls = [session.timed_call(image) for image in work.images]
    through_all_stages = calls[int(np.argmax(work.paths))]

    def turn() -> list[float]:
        through_all_stages()
        return (np.bincount(work.paths, list(map(_seconds_of, calls))) / np.bincount(work.paths)).tolist()

    return turn


def _throughput_turn(model: CompiledModel, images: Images) -> Callable[[], float]:
    queue = ov.AsyncInferQueue(model.compiled)
    for index in range(len(queue)):
        queue[index].set_input_tensor(ov.Tensor(images[index % len(images)]))

    def turn() -> float:
        start, count = time.perf_counter(), 0
        while count < 2 * len(queue) or count % len(queue) or time.perf_counter() - start < 2 * _TURN_SECONDS:
            queue.start_async()
            count += 1
        queue.wait_all()
        return (time.perf_counter() - start) / count

    return turn
