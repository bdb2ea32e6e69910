"""Tests the preprocessing that was assumed or given against the usual alternatives, on a sample of images."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from otx_opt.data.images import largest_deep_value, open_picture, size_of
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.network.finishing import run_without_export, to_openvino
from otx_opt.network.network import Network
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.problem import Problem

Changes = dict[str, Any]
# Images in each round, and how many alternatives go on to the next.
_ROUNDS = ((32, 3), (96, 2), (288, 0))
_LEAST_GAIN = 2
_LEAST_GAIN_OVER_USER = 5
# In standard errors. An early round needs more, since it picks the best of many.
_CLEAR, _CLEAR_AT_ONCE = 2.5, 4
_USUAL_SIDES = (32, 64, 128, 224, 299)
_LARGEST_SIDE = 512
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_IMAGENET = Preprocessing()
_GREY_IMAGENET = (0.449,), (0.226,)


@dataclass
class Win:
    changes: Changes
    before: float
    after: float
    images: int


def usual_bit_depth(items: Sequence[DatasetItemEntity]) -> int | None:
    """The fewest bits that hold a sample's values. None if it has no 16-bit file."""
    values = [value for item in items[: _ROUNDS[0][0]] if (value := largest_deep_value(item.media)) is not None]
    return next((depth for depth in _BIT_DEPTHS if max(values) < 2**depth), 16) if values else None


class PreprocessingCheck:
    def __init__(
        self,
        problem: Problem,
        network: Network,
        metric: str | None,
        evaluator: Evaluator,
        items: Sequence[DatasetItemEntity],
        given: Changes,
    ) -> None:
        """`items` are in random order. `given` holds the values that the user set."""
        assert network.label_schema is not None
        self._problem, self._network, self._evaluator, self._labels = problem, network, evaluator, network.label_schema
        self._metric, self._given = problem.metric_named(metric, self._labels), given
        self._items, self._own_size = items, network.preprocessing.input_size
        self._runs: dict[tuple[int, int], Run | None] = {}
        self._outputs: dict[tuple[str, int], np.ndarray] = {}

    def run(self, *, is_assumed: bool) -> tuple[Changes, str | None]:
        """What to change, and a note that says so. Raises if a value that the user gave is clearly beaten."""
        given, start = self._given, self._network.preprocessing
        families: list[Callable[[Preprocessing], Iterator[Changes]]] = [self._bit_depths]
        if is_assumed or given.keys() - {"input_size"}:
            families += [self._sizes] if is_assumed and "input_size" not in given else []
            families += [self._values, self._framings]
        current, wins = start, list[Win]()
        # One wrong step can hide another, so the families take turns until none has anything better.
        settled, open_families = 0, families if is_assumed else families[:1]
        while settled < len(open_families):
            family = open_families[0]
            open_families = [*open_families[1:], family]
            settled += 1
            options = [each for each in family(current) if not self._contradicts(each, current, given)]
            if len(wins) <= len(families) and (win := self._race(current, options, _LEAST_GAIN)):
                current, wins, settled = current.changed(**win.changes), [*wins, win], 1
        options = [each for family in families for each in family(current) if self._contradicts(each, current, given)]
        if win := self._race(current, options, _LEAST_GAIN_OVER_USER):
            own = _as_options({key: given[key] for key in win.changes if key in given})
            raise InputError(
                f"With {own}, the original model scores {win.before:.1f} on {win.images} images, and with "
                f"{_as_options(win.changes)} it scores {win.after:.1f}. Correct the preprocessing or, if yours is "
                "what the model will get in use, set job.check_preprocessing=false."
            )
        changes = {key: value for key, value in current if value != getattr(start, key)}
        if not wins:
            return {}, None
        count = max(win.images for win in wins)
        before, after = (self._score(each, count) for each in (start, current))
        return changes, (
            f"The assumed preprocessing scores {before:.1f} on {count} images, and with {_as_options(changes)} the "
            f"original model scores {after:.1f}. So that is used, and the result expects it."
        )

    @staticmethod
    def _contradicts(changes: Changes, current: Preprocessing, given: Collection[str]) -> bool:
        changed = current.changed(**changes)
        return any(getattr(changed, key) != getattr(current, key) for key in given)

    def _bit_depths(self, _: Preprocessing) -> Iterator[Changes]:
        if least := usual_bit_depth(self._items):
            yield from ({"bit_depth": depth} for depth in _BIT_DEPTHS if depth >= least)

    def _sizes(self, _: Preprocessing) -> Iterator[Changes]:
        if self._network.takes_unknown_size:
            width, height = np.median([size_of(open_picture(item.media)) for item in self._items[:8]], 0).astype(int)
            if max(width, height) <= _LARGEST_SIDE:
                yield {"input_size": (int(height), int(width)), "crop_pct": 1.0}
            yield from ({"input_size": (side, side)} for side in _USUAL_SIDES)

    def _values(self, current: Preprocessing) -> Iterator[Changes]:
        channels = len(current.mean)
        imagenet = (_IMAGENET.mean, _IMAGENET.std) if channels == 3 else _GREY_IMAGENET
        plain = current.changed(mean=(0,) * channels, std=(1,) * channels)
        pixels = np.concatenate(list(self._evaluator.loader.inputs(self._items[: _ROUNDS[0][0]], plain)))
        of_data = (
            tuple(each.clip(1e-3).astype(float).round(3).tolist())
            for each in (pixels.mean((0, 2, 3)), pixels.std((0, 2, 3)))
        )
        ranges = [((mean,) * channels, (std,) * channels) for mean, std in ((0.0, 1.0), (0.5, 0.5), (0.0, 1 / 255))]
        for mean, std in (imagenet, *ranges, tuple(of_data)):
            yield {"mean": mean, "std": std}
            # Someone who gives only one of the two may have the other's usual value in mind.
            yield from (
                {key: value}
                for key, value in (("mean", mean), ("std", std))
                if {"mean", "std"} - {key} == self._given.keys() & {"mean", "std"}
            )
        if channels == 3:
            yield {"channel_order": "rgb" if current.channel_order == "bgr" else "bgr"}
            yield {"mean": _IMAGENET.mean[::-1], "std": (1 / 255,) * 3, "channel_order": "bgr"}  # Caffe's

    def _framings(self, _: Preprocessing) -> Iterator[Changes]:
        for resize in self._problem.resizes():
            yield {"resize": resize, "crop_pct": 1.0}
            if resize == "crop":
                yield {"resize": resize, "crop_pct": _IMAGENET.crop_pct}

    def _race(self, current: Preprocessing, options: Sequence[Changes], least_gain: float) -> Win | None:
        """Alternatives that do not lead on a few images are dropped, and the others get more."""
        distinct = {current.changed(**each).model_dump_json(): each for each in options}
        distinct.pop(current.model_dump_json(), None)
        options = [each for each in distinct.values() if self._run_at(current.changed(**each).input_size)]
        for count, going_on in _ROUNDS:
            if not options:
                break
            count, before = min(count, len(self._items)), self._score(current, count)
            scores = [self._score(current.changed(**each), count) for each in options]
            gains = [self._metric.drop(score, before) for score in scores]
            order = np.argsort(np.negative(gains), kind="stable").tolist()
            best, is_last = order[0], not going_on or count == len(self._items)
            compared = (self._outputs_of(each, count) for each in (current.changed(**options[best]), current))
            if gains[best] >= least_gain:
                error = self._metric.drop_error(next(compared), next(compared), targets_of(self._items[:count]))
                is_alone = len(order) == 1 or gains[order[1]] < gains[best] / 2
                if gains[best] > _CLEAR * error if is_last else is_alone and gains[best] > _CLEAR_AT_ONCE * error:
                    return Win(options[best], before, scores[best], count)
            if is_last:
                break
            options = [options[place] for place in order[:going_on] if gains[place] > 0]
        return None

    def _score(self, preprocessing: Preprocessing, count: int) -> float:
        return self._metric.score(self._outputs_of(preprocessing, count), targets_of(self._items[:count]))

    def _outputs_of(self, preprocessing: Preprocessing, count: int) -> np.ndarray:
        if (key := (preprocessing.model_dump_json(), count)) not in self._outputs:
            run = self._run_at(preprocessing.input_size)
            assert run is not None
            description = Description(self._problem.name, self._labels, preprocessing)
            self._outputs[key] = self._evaluator.outputs(
                run, description, self._items[:count], "Checking the preprocessing"
            )
        return self._outputs[key]

    def _run_at(self, size: tuple[int, int]) -> Run | None:
        """None if the model does not take that size."""
        if size not in self._runs:
            network = self._network
            if size == self._own_size:
                self._runs[size] = CompiledModel(to_openvino(self._problem, network)).outputs
            else:
                resized = network.with_preprocessing(network.preprocessing.changed(input_size=size))
                try:
                    self._runs[size] = run_without_export(self._problem, resized)
                except (InputError, RuntimeError):
                    self._runs[size] = None
        return self._runs[size]


def _as_options(changes: Changes) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, tuple):
            return f"{value:.4g}" if isinstance(value, float) else str(value)
        return text(value[0]) if len(set(value)) == 1 else ",".join(map(text, value))

    return ", ".join(f"preprocessing.{key}={text(value)}" for key, value in changes.items())
