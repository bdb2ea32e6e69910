"""The original model's figures, which every candidate is measured against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from otx_opt.data.splits import Splits
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Figures, InferencePrecision
from otx_opt.gate.evaluator import targets_of
from otx_opt.gate.scoring import Reference
from otx_opt.task.metric import Metric
from otx_opt.task.problem import Problem

_FEWEST_TO_TELL_A_SWAP = 5
_MOST_FURTHER_IMAGES = 200
_DOUBTFUL_SCORE = 50


@dataclass(frozen=True)
class Baseline:
    preprocessing: Preprocessing
    validation: Reference
    """Its outputs in FP32."""
    size_bytes: int
    latencies: Mapping[InferencePrecision, float]
    """In milliseconds, for each way to run it on this CPU."""

    @property
    def precision(self) -> InferencePrecision:
        """The fastest way. Every speed-up counts from it."""
        return min(self.latencies, key=self.latencies.__getitem__)

    @property
    def latency_ms(self) -> float:
        return self.latencies[self.precision]

    @property
    def fp32_latency_ms(self) -> float:
        return self.latencies["f32"]

    @property
    def figures(self) -> Figures:
        return Figures(score=self.validation.score, latency_ms=self.latency_ms, size_bytes=self.size_bytes)


def check_baseline(
    problem: Problem,
    metric: Metric,
    names: Sequence[str],
    splits: Splits,
    outputs: np.ndarray,
    outputs_on: Callable[[Sequence[DatasetItemEntity]], np.ndarray],
) -> None:
    """Refuses wrong labels or preprocessing.

    If a class scores badly and has too few validation images to show a swap, its training images are scored too.
    """
    targets = targets_of(splits.validation)
    scored = dict.fromkeys(range(len(names)), (0, 0.0)) | metric.class_scores(outputs, targets)
    further: dict[int, list[DatasetItemEntity]] = {
        index: []
        for index, (count, score) in scored.items()
        if count < _FEWEST_TO_TELL_A_SWAP and score < _DOUBTFUL_SCORE
    }
    for item in splits.train:
        for index in further.keys() & problem.classes_in(item.target):
            further[index].append(item)
    enough = [own for index, own in further.items() if len(own) + scored[index][0] >= _FEWEST_TO_TELL_A_SWAP]
    items = list(dict.fromkeys(item for own in enough for item in own[: 2 * _FEWEST_TO_TELL_A_SWAP]))
    if items := items[:_MOST_FURTHER_IMAGES]:
        metric.check_labels(np.concatenate([outputs, outputs_on(items)]), targets + targets_of(items), names)
    metric.check_baseline(outputs, targets, names)
