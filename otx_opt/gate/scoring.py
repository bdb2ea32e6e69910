"""Compares a model's outputs with the original's on the same images, by every metric that has a budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from otx_opt.entities.hyperparameters import JobParameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.report import ClassScore, InferencePrecision, Interval
from otx_opt.errors import InputError, unknown_name
from otx_opt.gate.estimate import Z_95
from otx_opt.job.own_score import task_rows
from otx_opt.task.metric import Deviation, Metric
from otx_opt.task.problem import Problem

WORST_CLASS = "worst_class"


class Scoring:
    """A job's metrics: the main one, and those with a budget of their own."""

    def __init__(
        self,
        problem: Problem | type[Problem],
        label_schema: LabelSchemaEntity,
        options: JobParameters,
        metric: Metric,
    ) -> None:
        self.metric = metric
        self.class_names, self.budgeted = label_schema.names, list(options.budgets)
        metrics = problem.metrics(label_schema)
        self.by_name = {metric.name.lower(): metric for metric in metrics}
        valid = [metric.name for metric in metrics] + ([WORST_CLASS] if self.class_names else [])
        for name in self.budgeted:
            if name.lower() not in map(str.lower, valid):
                raise InputError(f"job.budgets: {unknown_name('metric', name, valid)}")


class Drop(NamedTuple):
    score: float
    drop: float
    interval: Interval


@dataclass(frozen=True)
class Reference:
    """The original's outputs on some images. Each method takes another model's outputs on the same ones."""

    scoring: Scoring
    outputs: np.ndarray
    targets: Sequence[Any]
    independent: Sequence[int]
    """One image of each group of near-duplicates. Only these narrow an interval or an estimate."""
    unlabelled: np.ndarray | None = None
    """Its outputs on further images, which only tell how far a model lies from it."""

    @cached_property
    def score(self) -> float:
        return self.scoring.metric.score(self.outputs, self.targets)

    def drop(self, outputs: np.ndarray) -> Drop:
        metric = self.scoring.metric
        drop = metric.drop(self.score, score := metric.score(outputs, self.targets))
        margin = Z_95 * metric.drop_error(*self._independent(outputs))
        return Drop(score, drop, (drop - margin, drop + margin))

    def plain_drop(self, outputs: np.ndarray) -> float:
        """Without its interval, which takes many times as long."""
        return self.scoring.metric.drop(self.score, self.scoring.metric.score(outputs, self.targets))

    def added_drop(
        self, before: Mapping[InferencePrecision, np.ndarray], after: Mapping[InferencePrecision, np.ndarray]
    ) -> Interval:
        """The interval of the drop from one model to another, at the precision where it reaches highest."""
        pairs = ((replace(self, outputs=before.get(each, before["f32"])), after[each]) for each in after)
        return max((reference.drop(outputs).interval for reference, outputs in pairs), key=lambda each: each[1])

    def classes(self, outputs: np.ndarray) -> list[ClassScore]:
        before, after = (self.scoring.metric.class_scores(each, self.targets) for each in (self.outputs, outputs))
        return [
            ClassScore(name=self.scoring.class_names[index], images=images, baseline=score, optimized=after[index][1])
            for index, (images, score) in before.items()
        ]

    def independent_images_by_class(self) -> dict[int, int]:
        original, _, targets = self._independent(self.outputs)
        return {index: count for index, (count, _) in self.scoring.metric.class_scores(original, targets).items()}

    def further_drops(self, ways: Iterable[np.ndarray]) -> dict[str, float]:
        """For each further budget, the worst drop among several ways to run one model."""

        def drop(name: str, outputs: np.ndarray) -> float:
            if metric := self.scoring.by_name.get(name.lower()):
                return metric.drop(*(metric.score(task_rows(each), self.targets) for each in (self.outputs, outputs)))
            return max(
                (self.scoring.metric.drop(each.baseline, each.optimized) for each in self.classes(outputs)), default=0
            )

        ways = list(ways)
        return {name: max(drop(name, outputs) for outputs in ways) for name in self.scoring.budgeted}

    def figures(
        self, deployed: Mapping[InferencePrecision, np.ndarray], precision: InferencePrecision
    ) -> tuple[dict[str, Any], Deviation]:
        """The fields of a `Candidate` that follow from its outputs, and the deviation behind them.

        Its outputs on any `unlabelled` images come last.
        """
        deviation = max(map(self._deviation, deployed.values()), key=lambda each: each.distance)
        deployed = {each: outputs[: len(self.targets)] for each, outputs in deployed.items()}
        outputs = deployed.get(precision, deployed["f32"])
        score, drop, interval = self.drop(outputs)
        other_drops = [self.plain_drop(each) for each in deployed.values() if each is not outputs]
        return {
            "inference_precision": precision,
            "score": score,
            "drop": drop,
            "drop_interval": interval,
            "other_precision_drop": max(other_drops, default=None),
            "further_drops": self.further_drops(deployed.values()),
            "distance": deviation.distance,
            "doubt": deviation.doubt,
            "distance_error": deviation.distance_error,
            "implied_drop": deviation.distance if deviation.implied_drop is None else deviation.implied_drop,
        }, deviation

    def _deviation(self, outputs: np.ndarray) -> Deviation:
        before, after, targets = self._independent(outputs)
        if self.unlabelled is not None and len(further := outputs[len(self.targets) :]):
            before, after = np.concatenate([before, self.unlabelled]), np.concatenate([after, further])
        return self.scoring.metric.deviation(before, after, targets)

    def _independent(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        places = list(self.independent)
        return self.outputs[places], outputs[places], [self.targets[place] for place in places]
