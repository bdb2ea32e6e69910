"""Compares two models' outputs on the same images, by every metric that has a budget."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from otx_opt.entities.hyperparameters import JobParameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.report import ClassScore, Interval
from otx_opt.errors import InputError, unknown_name
from otx_opt.problem import Problem
from otx_opt.search.estimate import Z_95

WORST_CLASS = "worst_class"


class Scoring:
    def __init__(self, problem: Problem, label_schema: LabelSchemaEntity, options: JobParameters) -> None:
        self.metric = problem.metric_named(options.metric, label_schema)
        self._names, self._budgets = label_schema.names, list(options.budgets)
        metrics = problem.metrics(label_schema)
        self._metrics = {metric.name.lower(): metric for metric in metrics}
        valid = [metric.name for metric in metrics] + ([WORST_CLASS] if self._names else [])
        for name in self._budgets:
            if name.lower() not in map(str.lower, valid):
                raise InputError(f"job.budgets: {unknown_name('metric', name, valid)}")

    def compare(
        self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]
    ) -> tuple[float, float, float, Interval]:
        """Both scores, the drop and its interval."""
        before, after = self.metric.score(original, targets), self.metric.score(outputs, targets)
        drop, margin = self.metric.drop(before, after), Z_95 * self.metric.drop_error(original, outputs, targets)
        return before, after, drop, (drop - margin, drop + margin)

    def classes(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> list[ClassScore]:
        before, after = (self.metric.class_scores(each, targets) for each in (original, outputs))
        return [
            ClassScore(name=self._names[index], images=images, baseline=score, optimized=after[index][1])
            for index, (images, score) in before.items()
        ]

    def further_drops(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]) -> dict[str, float]:
        def drop(name: str) -> float:
            if metric := self._metrics.get(name.lower()):
                return metric.drop(metric.score(original, targets), metric.score(outputs, targets))
            classes = self.classes(original, outputs, targets)
            return max((self.metric.drop(each.baseline, each.optimized) for each in classes), default=0)

        return {name: drop(name) for name in self._budgets}
