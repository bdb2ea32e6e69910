"""The task that plugins extend. It imports torch only when a job starts."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import OptimizationParameters, OptimizationType, TaskEnvironment
from otx_opt.entities.model import ModelEntity
from otx_opt.errors import BudgetNotMet, InputError
from otx_opt.files import naming_a_full_disk
from otx_opt.job.control import Control, OutOfTime
from otx_opt.job.tracking import tracking
from otx_opt.launch import process_count
from otx_opt.quiet import quiet_libraries
from otx_opt.recipe.choosing import resolve_recipe, time_limit_of
from otx_opt.task.interface import IOptimizationTask
from otx_opt.task.problem import Problem

if TYPE_CHECKING:
    from otx_opt.entities.report import ExportRecord
    from otx_opt.job.job import Job
    from otx_opt.pipeline.packaging import Result

UNMET_FOLDER = "not_met"


class BaseTask(IOptimizationTask, Problem):
    def __init__(self, task_environment: TaskEnvironment, output_path: str | Path | None = None) -> None:
        """`output_path` keeps the work of a stopped job, and the candidates of one that missed its budget."""
        self.task_environment = task_environment
        self.output_path = Path(output_path) if output_path else None
        self._cancelled = threading.Event()
        self._result: Result | None = None

    def optimize(
        self,
        optimization_type: OptimizationType,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        optimization_parameters: OptimizationParameters | None = None,
    ) -> None:
        parameters = optimization_parameters or OptimizationParameters()
        may_train = OptimizationType(optimization_type) == OptimizationType.NNCF
        with self._job(dataset, parameters, "optimize", may_train) as job:
            from otx_opt.pipeline.conclusion import conclude
            from otx_opt.pipeline.exporting import add_exports
            from otx_opt.pipeline.packaging import optimized_result, subject_of
            from otx_opt.pipeline.preparation import score_original

            score_original(job, self.task_environment.model)
            job.control.progress(10)
            out_of_time = False
            try:
                self._optimize(job)
            except OutOfTime:
                if not job.opened_gate:
                    raise
                out_of_time = True
            parent = self.task_environment.model
            scored = parent.scored_test_sets if parent else []
            report = conclude(job, self.recipe.options.name, out_of_time=out_of_time, scored_test_sets=scored)
            report.subject = subject_of(self.task_environment, dataset).model_copy(update=parameters.subject)
            add_exports(job, report)
            result = optimized_result(job, report, self.task_environment, dataset, self.recipe)
            job.control.check()
            self._tracking.record(report, result.files)
            if report.verdict == "not_met":
                if self.output_path:
                    shutil.rmtree(self.output_path / UNMET_FOLDER, ignore_errors=True)
                    result.write_unmet(self.output_path / UNMET_FOLDER)
                raise BudgetNotMet(report.reason, report)
            self._optimize_post_hook(dataset, output_model)
            self._deliver(result, output_model, parameters, job)

    def train(
        self,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        parameters: OptimizationParameters | None = None,
    ) -> None:
        """Trains without a budget. Later jobs take the result as their original."""
        parameters = parameters or OptimizationParameters()
        with self._job(dataset, parameters, "train", may_train=True) as job:
            from otx_opt.pipeline.packaging import dense_result
            from otx_opt.pipeline.training import train_dense

            if scores := train_dense(job, self.recipe):
                result = dense_result(job, scores, self.task_environment, dataset, self.recipe)
                self._tracking.record(None, result.files)
                self._deliver(result, output_model, parameters, job)

    def export(
        self, dataset: DatasetEntity, folder: Path, parameters: OptimizationParameters | None = None
    ) -> ExportRecord:
        """Writes the first of `job.exports` to a new folder, after applying any recipe at once."""
        with self._job(dataset, parameters or OptimizationParameters(), "export", may_train=False) as job:
            from otx_opt.pipeline.exporting import export_alone

            return export_alone(job, self.recipe, self.task_environment, folder)

    def rehearse(
        self, optimization_type: OptimizationType, dataset: DatasetEntity, parameters: OptimizationParameters
    ) -> None:
        """Raises the `InputError`s of `optimize` that need no image scored. It sees few images, so only one that says
        what it is `about` is sure."""
        with self._job(dataset, parameters, "rehearse", optimization_type == OptimizationType.NNCF):
            pass

    def save_model(self, output_model: ModelEntity) -> None:
        if self._result is None:
            raise InputError("There is no model to save: this task has not finished a job.")
        modelinfo = dict(self._result.modelinfo)
        self._save_model_post_hook(modelinfo)
        self._result.fill(output_model, modelinfo)

    def cancel_training(self) -> None:
        self._cancelled.set()

    def _optimize(self, job: Job) -> None:
        """Hands `job.gate` candidates. Whatever an override does, the gate still chooses among them."""
        from otx_opt.pipeline.execution import run_recipe

        run_recipe(self.recipe, job)

    def _optimize_post_hook(self, dataset: DatasetEntity, output_model: ModelEntity) -> None:
        """Called once a model is accepted, before it is saved."""

    def _save_model_post_hook(self, modelinfo: dict[str, Any]) -> None:
        """May add tensors and plain data to what becomes weights.pth."""

    def _deliver(self, result: Result, output_model: ModelEntity, parameters: OptimizationParameters, job: Job) -> None:
        self._result = result
        self.save_model(output_model)
        parameters.save_model()
        job.control.progress(100)

    @contextmanager
    def _job(
        self, dataset: DatasetEntity, parameters: OptimizationParameters, mode: str, may_train: bool
    ) -> Iterator[Job]:
        options = self.task_environment.hyper_parameters.model_copy(deep=True)
        if mode != "train" and process_count() > 1:
            raise InputError("Only `otx-opt run` trains under torchrun. Optimize its result in one process.")
        self.recipe = resolve_recipe(options, "train" if mode == "train" else "optimize")
        options.job.metric = options.job.metric or self.recipe.options.metric
        environment = replace(self.task_environment, hyper_parameters=options)
        time_limit = time_limit_of(options, self.recipe) if mode == "optimize" else options.job.time_limit
        control = Control(parameters, time_limit, self._cancelled)
        self._result = None
        with ExitStack() as stack:
            stack.callback(self._cancelled.clear)
            stack.enter_context(quiet_libraries())
            folder = self.output_path or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(naming_a_full_disk(folder))
            self._tracking = stack.enter_context(tracking(environment, parameters, mode, control))
            try:
                control.step("Loading the model")
                from otx_opt.pipeline.preparation import open_job

                parts = (self.recipe, control, folder, parameters, mode, may_train)
                yield stack.enter_context(open_job(self, environment, dataset, *parts))
            except OutOfTime as error:
                raise BudgetNotMet(
                    f"The time limit of {time_limit:g} s ran out before there was any model to return. Allow more time."
                ) from error
