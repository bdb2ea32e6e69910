"""The original model's answers for training views."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import openvino as ov

from otx_opt.data.loader import View
from otx_opt.gate.gate import Gate
from otx_opt.gate.model_store import BASELINE
from otx_opt.runtimes.ir import Description, unfinished
from otx_opt.runtimes.openvino import CompiledModel

_CACHE_BYTES = 200 * 2**20
# A candidate this close to the original, as a share of the budget, teaches as well and answers sooner.
_STAND_IN_DISTANCE = 0.2


class Answers(NamedTuple):
    outputs: np.ndarray
    features: np.ndarray
    """What the last layer reads, flattened. Empty unless that is one vector per image."""


class Teacher:
    """Runs in OpenVINO and remembers its answers, because it costs as much as training a small student."""

    def __init__(self, gate: Gate, given: ov.Model | None, *, shares_features: bool) -> None:
        """`given` is a finished model that teaches in the original's place."""
        self._gate, self._given, self.is_given = gate, given, given is not None
        self._given_preprocessing = Description.read(given).preprocessing if given is not None else None
        self.shares_features = shares_features and given is None
        """False if the job starts from a pruned entity, whose last features no longer line up with these."""
        self._known: dict[tuple[object, ...], Answers] = {}

    def answers(self, views: Sequence[View]) -> Answers:
        return Answers(*(np.concatenate(parts) for parts in zip(*map(self._answer, views), strict=True)))

    @cached_property
    def _model(self) -> CompiledModel:
        if self._given is not None:
            return CompiledModel(unfinished(self._given))
        standings, original = self._gate.standings, self._gate.store.unfinished(BASELINE)
        close = [
            each
            for each in standings
            if each.methods == ["QUANTIZATION"]
            and self._gate.runtime == "openvino"
            and each.weights == "start"
            and each.distance <= _STAND_IN_DISTANCE * min(standings.goal.budget, 3)
        ]
        graph = self._gate.store.unfinished(max(close, key=lambda each: each.speedup).name) if close else original
        weighted = [node for node in original.get_ordered_ops() if node.get_type_name() in ("MatMul", "Convolution")]
        source = weighted[-1].input_value(0)
        features = [
            node.output(source.index)
            for node in graph.get_ops()
            if node.get_friendly_name() == source.node.get_friendly_name() and np.prod(source.shape) == source.shape[1]
        ]
        return CompiledModel(ov.Model([graph.output(0).node.input_value(0), *features], graph.get_parameters()))

    def _answer(self, view: View) -> Answers:
        key = (view.seed, view.smallest_area, view.flip)
        if key in self._known:
            return self._known[key]
        image = view.render(self._given_preprocessing or self._gate.baseline.preprocessing)[None]
        outputs, *features = self._model.request.infer([image], share_inputs=True).to_tuple()
        answer = Answers(outputs, features[0].reshape(1, -1) if features else np.zeros((1, 0), np.float32))
        # A ready tensor may come out of its dataset differently each time.
        repeatable = not isinstance(view.picture, np.ndarray)
        if repeatable and len(self._known) * (outputs.nbytes + answer.features.nbytes + 800) < _CACHE_BYTES:
            self._known[key] = answer
        return answer
