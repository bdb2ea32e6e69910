"""The original model's answers for training views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import openvino as ov

from otx_opt.data.loader import View
from otx_opt.entities.report import Candidate
from otx_opt.job.workspace import BASELINE
from otx_opt.runtimes.ir import Description, unfinished
from otx_opt.runtimes.openvino import CompiledModel

if TYPE_CHECKING:
    from otx_opt.job.job import Job

_CACHE_BYTES = 200 * 2**20
# A candidate this close to the original, as a share of the budget, teaches as well and answers sooner.
_STAND_IN_DISTANCE = 0.2


class Answers(NamedTuple):
    outputs: tuple[np.ndarray, ...]
    features: np.ndarray
    """What the last layer reads, flattened. Empty unless that is one vector per image."""


class Teacher:
    """Runs in OpenVINO and remembers its answers, because it costs as much as training a small student."""

    def __init__(self, job: Callable[[], Job], given: ov.Model | None, *, shares_features: bool) -> None:
        """`given` is a finished model that teaches in the original's place. Only without one is the `job` needed."""
        self._job, self._given, self.is_given = job, given, given is not None
        self._given_preprocessing = Description.read(given).preprocessing if given is not None else None
        self.shares_features = shares_features and given is None
        """False if the job starts from a pruned entity, whose last features no longer line up with these."""
        self._known: dict[tuple[object, ...], Sequence[np.ndarray]] = {}

    def answers(self, views: Sequence[View]) -> Answers:
        *outputs, features = (np.concatenate(parts) for parts in zip(*map(self._answer, views), strict=True))
        return Answers(tuple(outputs), features)

    @property
    def seconds_per_image(self) -> float:
        return (self._stand_in or self._job().gate.baseline).latency_ms / 1000

    @cached_property
    def _stand_in(self) -> Candidate | None:
        gate = self._job().gate
        close = [
            each
            for each in gate.standings
            if each.methods == ["QUANTIZATION"]
            and gate.store.runtime.runs_ir
            and each.weights == "start"
            and each.distance <= _STAND_IN_DISTANCE * min(gate.standings.goal.budget, 3)
        ]
        return max(close, key=lambda each: each.speedup, default=None)

    @cached_property
    def _model(self) -> tuple[CompiledModel, bool]:
        """And whether it gives the features, after the raw outputs."""
        if self._given is not None:
            return CompiledModel(unfinished(self._given)), False
        gate = self._job().gate
        stand_in = self._stand_in
        # A stand-in's nodes are named as in the export that it was made from, and not as in the user's file.
        original = self._job().start.export() if stand_in else gate.store.unfinished(BASELINE)
        graph = gate.store.unfinished(stand_in.name) if stand_in else original
        weighted = [node for node in original.get_ordered_ops() if node.get_type_name() in ("MatMul", "Convolution")]
        source = weighted[-1].input_value(0)
        features = [
            node.output(source.index)
            for node in graph.get_ops()
            if len(graph.outputs) == 1  # with several heads, none is the last
            if node.get_friendly_name() == source.node.get_friendly_name() and np.prod(source.shape) == source.shape[1]
        ]
        outputs = [each.node.input_value(0) for each in graph.outputs]
        precision = stand_in.inference_precision if stand_in else gate.baseline.precision
        return CompiledModel(ov.Model([*outputs, *features], graph.get_parameters()), precision), bool(features)

    def _answer(self, view: View) -> Sequence[np.ndarray]:
        key = (view.seed, view.smallest_area, view.flip)
        if key in self._known:
            return self._known[key]
        image = view.render(self._given_preprocessing or self._job().gate.baseline.preprocessing)[None]
        model, gives_features = self._model
        answer = [*model.outputs(image), *[np.zeros(0, np.float32)] * (not gives_features)]
        answer[-1] = answer[-1].reshape(1, -1)
        if view.is_repeatable and len(self._known) * (sum(each.nbytes for each in answer) + 800) < _CACHE_BYTES:
            self._known[key] = answer
        return answer
