"""Finds the fastest cascade that the validation labels can pass, from the stored outputs of its stages."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from otx_opt.entities.report import Candidate, CascadeStage, InferencePrecision
from otx_opt.gate.estimate import bound_of_cascade
from otx_opt.gate.scoring import Reference
from otx_opt.gate.standings import Standings
from otx_opt.modifiers.cascade.joining import Decision
from otx_opt.task.cascading import Cascading

Outputs = Mapping[InferencePrecision, np.ndarray]
# The shares of the images that a first stage may pass on, and of those that a second may.
_SHARES, _SECOND_SHARES = np.geomspace(0.01, 0.7, 22), (0.08, 0.17, 0.35)
# A later stage runs slower than by itself, because its input is copied and its weights have left the caches.
_SWITCHING = 1.15
# A stage is of no use unless the next one takes this many times as long.
_LEAST_STEP = 1.4
# The slowest path must beat the original, also in the last timing. It is rare, and so runs on cold caches.
_SLOWEST_PATH_ROOM = 1.2
LEAST_GAIN = 1.04
_MIDDLES = 2


@dataclass(frozen=True)
class CascadePlan:
    stages: tuple[CascadeStage, ...]
    paths: np.ndarray
    """The stage that answers each validation image."""
    latency_ms: float


class CascadePlanner:
    """It builds nothing, so recorded outputs can stand in for real candidates."""

    def __init__(
        self, standings: Standings, reference: Reference, cascading: Cascading, outputs: Callable[[str], Outputs]
    ) -> None:
        self._standings, self._reference, self._cascading = standings, reference, cascading
        self._outputs = cache(outputs)
        self._gain, self._plans, self._holds = cache(self._find_gain), cache(self._all_plans), cache(self._test)

    def next_plan(self, least_gain: float = LEAST_GAIN) -> CascadePlan | None:
        """One that should be clearly faster than the best candidate so far."""
        standings, best = self._standings, None
        bar = min(map(self._planned_ms, standings.qualifying()), default=math.inf) / least_gain
        for first in sorted(self._stages(), key=lambda each: each.latency_ms):
            if plan := self.fastest_from(first, bar):
                best, bar = plan, plan.latency_ms
        return best

    def fastest_from(self, first: Candidate, bar_ms: float = math.inf) -> CascadePlan | None:
        if first.latency_ms >= bar_ms:
            return None
        failed = {tuple(each.details.stages) for each in self._standings if not each.within_budget}
        plans = [plan for chain in self._chains(first) for plan in self._plans(*(each.name for each in chain))]
        hopeful = sorted((each for each in plans if each.latency_ms < bar_ms), key=lambda each: each.latency_ms)
        return next((each for each in hopeful if each.stages not in failed and self._holds(each.stages)), None)

    def passed_on_ms(self, first: Candidate) -> float:
        """The least mean time that a last stage would take behind it, however slow `first` itself is."""
        plans = (plan for last in self.last_stages()[:1] for plan in self._plans(first.name, last.name))
        return next((each.latency_ms - first.latency_ms for each in plans if self._holds(each.stages)), math.inf)

    def last_stages(self) -> list[Candidate]:
        """The plain candidate nearest the original, which need not keep the budget by itself, and the best."""
        standings = self._standings
        nearest = sorted(filter(standings.goal.fast_enough, standings.plain()), key=lambda each: each.distance)[:1]
        best = [each for each in standings.qualifying() if each.is_plain][:1]
        return nearest + [each for each in best if each is not nearest[0]]

    def _stages(self) -> list[Candidate]:
        return [each for each in self._standings if not each.details.stages]

    def _chains(self, first: Candidate) -> Iterator[list[Candidate]]:
        def leads(stage: Candidate, later: Candidate) -> bool:
            return _LEAST_STEP * stage.latency_ms < later.latency_ms

        for last in self.last_stages():
            between = [each for each in self._stages() if leads(each, last) and each.latency_ms > 2 * first.latency_ms]
            middles = sorted(between, key=lambda each: each.drop)[:_MIDDLES]
            chains = [[first, last]] * leads(first, last) + [[first, middle, last] for middle in middles]
            yield from (
                each for each in chains if _SLOWEST_PATH_ROOM * _path_ms(each)[-1] < last.latency_ms * last.speedup
            )

    def _all_plans(self, *names: str) -> list[CascadePlan]:
        """One for each setting of the thresholds."""
        *early, last = chain = [self._standings[name] for name in names]
        path_ms = _path_ms(chain)
        confidences = list(map(self._confidence, early))

        def settings(place: int, paths: np.ndarray) -> Iterator[tuple[tuple[CascadeStage, ...], np.ndarray]]:
            if place == len(early):
                yield (CascadeStage(candidate=last.name),), paths
                return
            name, confidence = early[place].name, confidences[place]
            for threshold in _thresholds(confidence[paths == place], _SECOND_SHARES if place else _SHARES):
                stage = CascadeStage(candidate=name, gain=self._gain(name), threshold=threshold)
                for later, final in settings(place + 1, paths + ((paths == place) & (confidence < threshold))):
                    yield (stage, *later), final

        found = settings(0, np.zeros(len(confidences[0]), np.int8))
        return [CascadePlan(stages, paths, float(path_ms[paths].mean())) for stages, paths in found]

    def _planned_ms(self, candidate: Candidate) -> float:
        """By the same arithmetic as a plan, so that a plan's own error does not pass for a gain."""
        if not candidate.paths:
            return candidate.latency_ms
        chain = [self._standings[each.stage] for each in candidate.paths]
        return float(_path_ms(chain) @ [each.share for each in candidate.paths])

    def _find_gain(self, name: str) -> float:
        return self._cascading.matching_gain(self._outputs(name)["f32"], self._reference.outputs)

    def _confidence(self, stage: Candidate) -> np.ndarray:
        scores = torch.from_numpy(self._outputs_at(stage.name, stage.inference_precision))
        return self._cascading.confidence(scores * self._gain(stage.name)).numpy()

    def _outputs_at(self, name: str, precision: InferencePrecision) -> np.ndarray:
        return self._outputs(name).get(precision, self._outputs(name)["f32"])

    def _test(self, stages: tuple[CascadeStage, ...]) -> bool:
        reference, standings, metric = self._reference, self._standings, self._reference.scoring.metric
        for precision in {precision for each in stages for precision in self._outputs(each.candidate)}:
            parts = {each.candidate: self._outputs_at(each.candidate, precision) for each in stages}
            outputs = cascade_outputs(stages, parts, self._cascading)
            # The intervals take far longer than the drop, which rules most settings out by itself.
            if (drop := metric.drop(reference.score, metric.score(outputs, reference.targets))) > standings.goal.budget:
                return False
            last = standings[stages[-1].candidate]
            added = reference.added_drop(self._outputs(last.name), {precision: outputs})
            bound = bound_of_cascade(reference.drop(outputs).interval, added, last, standings.images)
            if not standings.goal.allows(max(drop, bound), reference.further_drops([outputs])):
                return False
        return True


def cascade_outputs(
    stages: Sequence[CascadeStage], outputs: Mapping[str, np.ndarray], cascading: Cascading
) -> np.ndarray:
    """What the joined file gives, from the outputs of its stages."""
    answers = outputs[stages[-1].candidate]
    for stage in reversed(stages[:-1]):
        scores, is_sure = Decision(cascading, stage).forward(torch.from_numpy(outputs[stage.candidate]))
        answers = np.where(is_sure.numpy()[:, None], scores.numpy(), answers)
    return answers


def _path_ms(chain: Sequence[Candidate]) -> np.ndarray:
    return np.cumsum([each.latency_ms * (_SWITCHING if place else 1) for place, each in enumerate(chain)])


def _thresholds(confidence: np.ndarray, shares: Sequence[float] | np.ndarray) -> list[float]:
    """Each lies midway between two images, and leaves at least one on either side."""
    ordered = np.sort(confidence)
    counts = np.unique(np.ceil(np.multiply(shares, len(ordered))).astype(int))
    pairs = (ordered[count - 1 : count + 1] for count in counts if count < len(ordered))
    return [float(middle) for low, high in pairs if low < (middle := (low + high) / 2)]
