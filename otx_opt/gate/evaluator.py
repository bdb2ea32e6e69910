"""The one loop that runs a model over images, for scoring."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from otx_opt.data.loader import ImageLoader
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.report import InferencePrecision
from otx_opt.job.control import Control
from otx_opt.job.data import Repeatable
from otx_opt.job.job import Job
from otx_opt.job.own_score import GivenModel, own_score, with_score
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import Description
from otx_opt.task.problem import Problem

_IMAGES_TO_COMPARE = 8


@dataclass
class Evaluator:
    problem: type[Problem]
    loader: ImageLoader
    control: Control
    job: Job | None = None
    """If it is given, its `validation_fn` is called too."""

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(type(job.problem), job.data.loader, job.control, job)

    def outputs(self, run: Run, description: Description, items: Sequence[DatasetItemEntity], step: str) -> np.ndarray:
        """What the metrics read: a row for each image. `step` names the work in the job's progress."""
        rows = self._task_rows(run, description, items, step)
        if not self.job or not (function := self.job.terms.validation_fn):
            return rows
        job, names = self.job, self.job.problem.output_names_of(self.job.network)

        def pairs() -> Iterator[tuple[np.ndarray, Any]]:
            targets = (job.data.given_targets.get(item, item.target) for item in items)
            return zip(self._inputs(description, items, step), targets, strict=True)

        score, values = own_score(function, GivenModel(run, names), Repeatable(pairs, len(items)))
        # The original is the first to be scored. If it gets a fraction, all are.
        scale = job.workspace.remember("score-scale", lambda: 100 if abs(score) <= 1 else 1)
        if scale > 1:
            job.control.note("validation_fn gives fractions, so a point is 0.01 of its score.")
        return with_score(rows, scale * score, scale * values)

    def _inputs(self, description: Description, items: Sequence[DatasetItemEntity], step: str) -> Iterator[np.ndarray]:
        serve = self.loader.photos if description.takes_photos else self.loader.inputs
        return self.control.track(step, serve(items, description.preprocessing), len(items))

    def _task_rows(
        self, run: Run, description: Description, items: Sequence[DatasetItemEntity], step: str
    ) -> np.ndarray:
        inputs = self._inputs(description, items, step)
        outputs = (
            self.problem.of_whole_image(run(batch), description, self.loader.sizes[item])
            for batch, item in zip(inputs, items, strict=True)
        )
        with without_blas_threads():
            return self.problem.summarize(outputs, targets_of(items), description)

    def as_deployed(
        self,
        runs: Mapping[InferencePrecision, Run],
        description: Description,
        items: Sequence[DatasetItemEntity],
        step: str,
        *,
        branches: bool = False,
    ) -> dict[InferencePrecision, np.ndarray]:
        """`outputs` in FP32, and at the default precision if that changes them, as it does with float layers.

        A few images tell that, unless the model `branches`.
        """

        def first_rows(precision: InferencePrecision) -> bytes:
            return self._task_rows(runs[precision], description, items[:_IMAGES_TO_COMPARE], step).tobytes()

        differing = [each for each in runs if each == "f32" or branches or first_rows(each) != first_rows("f32")]
        return {each: self.outputs(runs[each], description, items, step) for each in differing}


def without_blas_threads() -> AbstractContextManager[Any]:
    """NumPy's threads spin after each product, and would take the cores from the model."""
    return _blas().limit(limits=1)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(internal_api="openblas")


def targets_of(items: Sequence[DatasetItemEntity]) -> list[Any]:
    return [item.target for item in items]
