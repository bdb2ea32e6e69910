"""Records a job as a run in MLflow, wherever MLflow's own settings point."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from otx_opt.entities.environment import OptimizationParameters, TaskEnvironment
from otx_opt.entities.report import Report, StandingsSoFar
from otx_opt.errors import BudgetNotMet, InputError, JobCancelled, first_line, require_extra
from otx_opt.job.control import Control
from otx_opt.launch import is_main_process
from otx_opt.quiet import errors_only

_FIGURES = ("score", "drop", "expected_drop", "speedup", "latency_ms", "size_bytes")
_FILES = ("report.json", "report.html", "training.json", "config.yaml", "recipe.yaml")
_LONGEST_VALUE = 500


class Tracking:
    """Does nothing without `mlflow`. Once a job runs, a store that fails costs it only a note."""

    def __init__(self, control: Control, mlflow: Any = None) -> None:
        self._control, self._mlflow, self._candidates = control, mlflow, 0

    def record_candidates(self, standings: StandingsSoFar) -> None:
        for step, each in list(enumerate(standings.candidates))[self._candidates :]:
            self._call("log_metrics", {f"candidate.{key}": getattr(each, key) for key in _FIGURES}, step=step)
            self._call("set_tag", f"candidate.{step}", each.name)
        self._candidates = len(standings.candidates)

    def record(self, report: Report | None, files: Mapping[str, bytes]) -> None:
        if report:
            figures = {f"baseline.{key}": value for key, value in report.baseline}
            figures |= dict(report.optimized or ()) | report.model_dump(include={*_FIGURES, "seconds"})
            self._call("log_metrics", {key: value for key, value in figures.items() if value is not None})
            self._call("set_tags", report.model_dump(include={"verdict", "reason", "candidate", "metric", "preset"}))
        for name in files.keys() & _FILES:
            self._call("log_text", files[name].decode(), name)

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._call("log_metrics", values, step=step)

    def _call(self, name: str, *arguments: Any, **options: Any) -> None:
        try:
            if self._mlflow:
                getattr(self._mlflow, name)(*arguments, **options)
        except Exception as error:  # each store has its own
            self._mlflow = None
            self._control.note(f"MLflow failed, and records no more of this job: {first_line(error)}", key=True)


@contextmanager
def tracking(
    environment: TaskEnvironment, parameters: OptimizationParameters, mode: str, control: Control
) -> Iterator[Tracking]:
    if "mlflow" not in parameters.run_config.loggers or not is_main_process():
        yield Tracking(control)
        return
    require_extra("mlflow", "mlflow")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    template = environment.model_template
    given = {"mode": mode, "weights": template.weights}
    given["model"] = template.model if isinstance(template.model, str | Path | None) else type(template.model).__name__
    with errors_only("mlflow"):
        try:
            mlflow.start_run(nested=mlflow.active_run() is not None)
            mlflow.log_params(given | dict(_flat(environment.hyper_parameters.model_dump(mode="json"))))
        except Exception as error:
            raise InputError(f"MLflow cannot record a run at its tracking URI: {first_line(error)}") from error
        recorder, status = Tracking(control, mlflow), "FAILED"

        def update_standings(standings: StandingsSoFar) -> None:
            parameters.update_standings(standings)
            recorder.record_candidates(standings)

        control.update_standings, control.log_step = update_standings, recorder.log
        try:
            yield recorder
            status = "FINISHED"
        except BudgetNotMet:
            status = "FINISHED"
            raise
        except (JobCancelled, KeyboardInterrupt):
            status = "KILLED"
            raise
        finally:
            with suppress(Exception):
                mlflow.end_run(status)


def _flat(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The recipe is among the run's files."""
    for group in options.keys() - {"recipe"}:
        for key, value in options[group].items():
            if value not in (None, [], {}):
                yield f"{group}.{key}", (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
