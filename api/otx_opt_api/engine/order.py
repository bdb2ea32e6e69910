"""What passes between a worker and a job's process."""

from typing import Any

from pydantic import BaseModel

from otx_opt.report.choices import Choice
from otx_opt_api.schemas import State


class Order(BaseModel):
    """A checked request. Paths are relative to the data folder, which machines may mount at different places."""

    task: str
    model_spec: str | None = None
    model_path: str | None = None
    weights: str | None = None
    data: str
    data_bounds: str
    """The folder that all of the dataset's images must lie in."""
    unlabelled: str | None = None
    unlabelled_bounds: str | None = None
    labels: list[str] | None = None
    options: dict[str, Any]
    post_training_only: bool = False
    names: dict[str, str] = {}
    """What the user calls each of those paths."""
    subject: dict[str, str | None] = {}
    pick: Choice | None = None
    export: dict[str, Any] | None = None
    """With either, `model_path` is an earlier job's result, and nothing is searched."""


class Ending(BaseModel):
    state: State
    exit_status: int
    error: str | None = None
    speedup: float | None = None
    drop: float | None = None


class Update(BaseModel):
    """A line from the job's process."""

    progress: float = 0
    step: str | None = None
    done: int = 0
    total: int = 0
    message: str | None = None
    ending: Ending | None = None
