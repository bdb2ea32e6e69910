"""What requests and answers hold. The server and the client share these."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from otx_opt.entities.hyperparameters import Duration, Hyperparameters
from otx_opt.entities.report import Report
from otx_opt.entities.schema import Options
from otx_opt.report.outcome import Outcome

T = TypeVar("T")
PROBLEM_MEDIA_TYPE = "application/problem+json"
ID_PATTERN = r"^[0-9a-f]{32}$"
OPERATOR = "operator"
"""Whoever has the service's own token, or its link."""
WORKER_LABEL_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.=-]{0,62}$"


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    NOT_MET = "not_met"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = (State.QUEUED, State.RUNNING)
WITH_FILES = (State.SUCCEEDED, State.NOT_MET)


class JobRequest(Options):
    name: str | None = Field(None, max_length=100)
    """To tell it from other jobs."""
    task: str = "classification"
    """If left out, that of the model where it names one, or else of the uploaded dataset."""
    model: str | None = Field(None, examples=["timm:resnet18.a1_in1k"])
    """A timm:, torchvision:, smp: or hf: spec, or a succeeded job's id. Not needed for ONNX or IR weights."""
    weights: str | None = None
    """An upload's id, or a file in a folder that the operator lists."""
    dataset: str
    """An upload's id, or a folder within one that the operator lists."""
    unlabelled: str | None = None
    """Likewise, of further images whose labels are not read. If it is the dataset itself, the job has no labels."""
    hyperparameters: Hyperparameters = Field(default_factory=Hyperparameters)
    preset: str | None = None
    recipe: dict[str, Any] | str | None = None
    """To run in place of a preset: an object, or the text of a recipe file of ours, SparseML's, OTX's or MASE's."""
    recipe_args: dict[str, Any] | str | None = None
    """Values for the recipe's variables."""
    labels: list[Annotated[str, Field(pattern=r"^[^\r\n]+$")]] | None = Field(None, min_length=1)
    """The model's classes in order: the lines of a label file."""
    time_limit: Duration | None = None
    """Seconds, or text such as 15m. Time in the queue does not count."""
    post_training_only: bool = False
    worker_label: str | None = Field(None, pattern=WORKER_LABEL_PATTERN)
    """Only a worker with this label may run the job."""


class PickRequest(Options):
    candidate: str = Field(max_length=500)
    max_drop: float | None = Field(None, ge=0, le=100)
    """In place of the job's budget."""


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Upload(Answer):
    id: str
    name: str
    size_bytes: int
    created_at: datetime
    owner: str = OPERATOR


class Dataset(Upload):
    task: str
    classes: list[str]
    """A name is empty where the data gives only an index."""
    splits: dict[str, int]
    """Images by split. `unsplit` counts those of a dataset that has none."""
    images: int
    notes: list[str]


class Weights(Upload):
    format: Literal["safetensors", "checkpoint", "onnx", "openvino"]
    tensors: int
    parameters: int
    task: str | None = None
    """The one that an ONNX or IR file's metadata names."""


class JobFacts(Answer):
    """What is known of a job once it is queued."""

    name: str | None = None
    owner: str = OPERATOR
    """The name of the token that started it."""
    kind: Literal["optimize", "pick", "export"] = "optimize"
    parent: str | None = None
    """The job that it picks from or exports."""
    model_name: str = ""
    dataset_name: str = ""
    preset: str | None = None
    """Or the recipe's name."""
    budget: float | None = None
    time_limit: float | None = None
    """In seconds."""


class JobSummary(JobFacts):
    id: str
    state: State
    progress: float
    """0-100. It never goes back."""
    step: str | None
    error: str | None
    """Why the job failed, or missed its budget."""
    exit_status: int | None
    """What `otx-opt optimize` would have exited with."""
    worker: str | None
    task: str
    model: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    seconds: float = 0
    """That it has run for."""
    speedup: float | None = None
    drop: float | None = None
    """Of the result or, under `not_met`, of the nearest candidate."""


class Job(JobSummary):
    request: dict[str, Any]
    report: Report | None = None
    outcome: Outcome | None = None
    """The report in plain words, with the next steps."""


class Event(Answer):
    """`state` events come when that changes, `progress` about twice a second, and `message` with a line of text."""

    id: int
    kind: Literal["state", "progress", "message"]
    state: State
    progress: float
    step: str | None = None
    done: int = 0
    total: int = 0
    """Of the step, or 0 if unknown."""
    message: str | None = None


class Page(Answer, Generic[T]):
    items: list[T]
    """Newest first."""
    next_cursor: int | None
    """Pass it as `cursor` for the next page. Null on the last."""


class Artifact(Answer):
    name: str
    size_bytes: int


class Export(Answer):
    name: str
    job: str
    """Whose `/model` has it: the job itself, with `?export=NAME`, or one that was started for it."""
    state: State
    error: str | None = None
    runtime: str | None = None
    drop: float | None = None
    size_bytes: int | None = None


class Prediction(Answer):
    caption: str
    picture: str | None
    """A `data:` address of a small copy, with any boxes or mask drawn in."""


class Predictions(Answer):
    original: Prediction
    optimized: Prediction


class Task(Answer):
    name: str
    description: str
    resizes: list[str] = []
    """The ways that its images may be brought to the input size."""
    export_formats: list[str] = []
    options_schema: dict[str, Any]
    """The JSON schema of a job's `hyperparameters`."""


class Preset(Answer):
    name: str
    description: str
    recipe: dict[str, Any]
    options_schema: dict[str, Any]
    """The JSON schema of `hyperparameters.recipe`, which changes this preset's stages."""


class FieldProblem(Answer):
    field: str
    message: str
    suggestions: list[dict[str, str]] = Field([], exclude_if=lambda value: not value)
    """Each has fields of the request, with values that would probably fit."""


class Problem(Answer):
    """RFC 9457's problem details."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []


class Invalid(HTTPException):
    """Is answered with a 422."""

    def __init__(self, errors: Sequence[FieldProblem]) -> None:
        super().__init__(422, "\n".join(error.message for error in errors))
        self.errors = list(errors)

    @classmethod
    def of(cls, field: str, message: str) -> "Invalid":
        return cls([FieldProblem(field=field, message=message)])
