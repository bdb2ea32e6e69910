"""What requests and answers hold. The server and the client share these."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from otx_opt.entities.hyperparameters import Duration, Hyperparameters
from otx_opt.entities.report import Report
from otx_opt.entities.schema import Options

T = TypeVar("T")
PROBLEM_MEDIA_TYPE = "application/problem+json"
ID_PATTERN = r"^[0-9a-f]{32}$"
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
    task: str = "classification"
    """If left out, that of an uploaded model whose metadata names one."""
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


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Upload(Answer):
    id: str
    name: str
    size_bytes: int
    created_at: datetime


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


class JobSummary(Answer):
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


class Job(JobSummary):
    request: dict[str, Any]
    report: Report | None = None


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


class Problem(Answer):
    """RFC 9457's problem details."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []
