"""Tests the preprocessing that was assumed or given against the usual alternatives, on a sample of images."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from otx_opt.data.images import open_picture
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import InferencePrecision
from otx_opt.errors import InputError
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.job.control import Control
from otx_opt.network.finishing import run_without_export, to_openvino
from otx_opt.network.network import Network
from otx_opt.pipeline import preprocessing_alternatives as usual
from otx_opt.pipeline.loading import Inputs, has_labels
from otx_opt.pipeline.preprocessing_alternatives import Changes, Items
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.openvino import CompiledModel, default_float_type
from otx_opt.task.problem import Problem

Family = Callable[[Preprocessing], Iterable[Changes]]
# Images in each round, and how many alternatives go on to the next.
_ROUNDS = ((32, 3), (96, 2), (288, 0))
_LEAST_GAIN, _LEAST_GAIN_OVER_USER = 2, 5
# In standard errors. An early round needs more, since it picks the best of many.
_CLEAR, _CLEAR_AT_ONCE = 2.5, 4
_MOST_PASSES = 3


def settle_preprocessing(
    problem: Problem, environment: TaskEnvironment, inputs: Inputs, evaluator: Evaluator, items: Items
) -> tuple[Changes, str | None]:
    """What should change, and a note that says so. `items` are in random order.

    Raises if a value that the user gave is clearly beaten.
    """
    network, options, few = inputs.network, environment.hyper_parameters, items[: _ROUNDS[0][0]]
    if not options.job.check_preprocessing or isinstance(open_picture(items[0].media), np.ndarray):
        return {}, None
    start, stored, depths = network.preprocessing, inputs.stored_preprocessing, usual.bit_depths(few)
    if inputs.has_new_head or inputs.trains or not has_labels(problem, inputs.dataset):  # it cannot be scored
        if stored or options.preprocessing.bit_depth or len(depths) < 2:
            return {}, None
        return depths[0], f"The 16-bit images do not use all their bits, so {_as_options(depths[0])} is used."

    # A library's config holds for the library's own weights. Whoever trained others may have chosen otherwise.
    is_users = environment.model_template.weights is not None or network.architecture.get("source") == "python"
    is_assumed = not stored and (is_users or not network.has_own_preprocessing)
    given = {} if stored == start else options.preprocessing.model_dump(exclude_none=True)
    families: list[Family] = [lambda _: depths]
    if is_assumed and network.takes_unknown_size and "input_size" not in given:
        families.append(lambda _: usual.sizes(few))
    if is_assumed or given.keys() - {"input_size"}:
        families += [lambda steps: usual.normalizations(few, steps, given), lambda _: usual.framings(problem.resizes())]
    race, current, images = _Race(problem, inputs, options.job.metric, evaluator, items), start, 0

    def alternatives(family: Family, *, against_user: bool) -> list[Changes]:
        changed = ((each, current.changed(**each)) for each in family(current))
        return [
            each for each, new in changed if any(getattr(new, k) != getattr(current, k) for k in given) == against_user
        ]

    # One wrong step can hide another, so the families take turns until none has anything better.
    open_families, settled = families if is_assumed else families[:1], 0
    for family in itertools.chain(*[open_families] * _MOST_PASSES):
        if win := race.run(current, alternatives(family, against_user=False), _LEAST_GAIN):
            current, images, settled = current.changed(**win.changes), max(images, win.images), 0
        if (settled := settled + 1) == len(open_families):
            break
    others = [each for family in families if given for each in alternatives(family, against_user=True)]
    if win := race.run(current, others, _LEAST_GAIN_OVER_USER):
        before, after = (race.score(each, win.images) for each in (current, current.changed(**win.changes)))
        raise InputError(
            f"With {_as_options({key: given[key] for key in win.changes if key in given})}, the original model scores "
            f"{before:.1f} on {win.images} images, and with {_as_options(win.changes)} it scores {after:.1f}. Correct "
            "the preprocessing or, if yours is what the model will get in use, set job.check_preprocessing=false."
        )
    if not (changes := {key: value for key, value in current if value != getattr(start, key)}):
        return {}, None
    return changes, (
        f"The assumed preprocessing scores {race.score(start, images):.1f} on {images} images, and with "
        f"{_as_options(changes)} the original model scores {race.score(current, images):.1f}. So that is used, and "
        "the result expects it."
    )


def with_changes(network: Network, control: Control, changes: Changes, note: str | None) -> Network:
    if note:
        control.note(note, key=True)
    return network.with_preprocessing(network.preprocessing.changed(**changes)) if changes else network


class _Win(NamedTuple):
    changes: Changes
    images: int


class _Race:
    """Scores alternatives on a few images, drops those that do not lead, and gives the others more."""

    def __init__(
        self, problem: Problem, inputs: Inputs, metric: str | None, evaluator: Evaluator, items: Items
    ) -> None:
        self._problem, self._network, self._labels = problem, inputs.network, inputs.dataset.label_schema
        self._metric, self._evaluator, self._items = problem.metric_named(metric, self._labels), evaluator, items
        self._runs: dict[tuple[int, int], Run | None] = {}
        self._outputs: dict[tuple[str, int], np.ndarray] = {}
        self._precision: InferencePrecision = "f32" if default_float_type() == "FP32" else "default"

    def run(self, current: Preprocessing, options: Sequence[Changes], least_gain: float) -> _Win | None:
        """16-bit floats are quicker at finding nothing. They break some models, so a finding must stand in FP32."""
        win = self._rounds(current, options, least_gain)
        if not win or self._precision == "f32":
            return win
        self._precision, self._runs, self._outputs = "f32", {}, {}
        return self._rounds(current, options, least_gain)

    def _rounds(self, current: Preprocessing, options: Sequence[Changes], least_gain: float) -> _Win | None:
        distinct = {current.changed(**each).model_dump_json(): each for each in options}
        distinct.pop(current.model_dump_json(), None)
        left = [each for each in distinct.values() if self._run_at(current.changed(**each).input_size)]
        for most, going_on in _ROUNDS:
            if not left:
                return None
            count = min(most, len(self._items))
            gains = [
                self._metric.drop(self.score(current.changed(**each), count), self.score(current, count))
                for each in left
            ]
            best, *others = order = np.argsort(np.negative(gains), kind="stable").tolist()
            is_last = not going_on or count == len(self._items)
            if gains[best] >= least_gain and (is_last or all(gains[other] < gains[best] / 2 for other in others)):
                better, worse = (self._outputs_of(each, count) for each in (current.changed(**left[best]), current))
                error = self._metric.drop_error(better, worse, targets_of(self._items[:count]))
                if gains[best] > (_CLEAR if is_last else _CLEAR_AT_ONCE) * error:
                    return _Win(left[best], count)
            left = [] if is_last else [left[place] for place in order[:going_on] if gains[place] > 0]
        return None

    def score(self, preprocessing: Preprocessing, count: int) -> float:
        return self._metric.score(self._outputs_of(preprocessing, count), targets_of(self._items[:count]))

    def _outputs_of(self, preprocessing: Preprocessing, count: int) -> np.ndarray:
        if (key := (preprocessing.model_dump_json(), count)) not in self._outputs:
            run, items = self._run_at(preprocessing.input_size), self._items[:count]
            assert run is not None
            description = Description(self._problem.name, self._labels, preprocessing)
            self._outputs[key] = self._evaluator.outputs(run, description, items, "Checking the preprocessing")
        return self._outputs[key]

    def _run_at(self, size: tuple[int, int]) -> Run | None:
        if size not in self._runs:
            self._runs[size] = self._load_at(size)
        return self._runs[size]

    def _load_at(self, size: tuple[int, int]) -> Run | None:
        """None if the model does not take that size."""
        network, steps = self._network, self._network.preprocessing
        if size == steps.input_size:
            return CompiledModel(to_openvino(self._problem, network), self._precision).outputs
        try:
            return run_without_export(self._problem, network.with_preprocessing(steps.changed(input_size=size)))
        except (InputError, RuntimeError):
            return None


def _as_options(changes: Changes) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, tuple):
            return f"{value:.4g}" if isinstance(value, float) else str(value)
        return text(value[0]) if len(set(value)) == 1 else ",".join(map(text, value))

    return ", ".join(f"preprocessing.{key}={text(value)}" for key, value in changes.items())
