"""What a job measured: the content of report.json. Scores and drops are points on a 0-100 scale."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from otx_opt.entities.quantization import QuantizationSettings

Interval = tuple[float, float]
InferencePrecision = Literal["f32", "default"]
"""How OpenVINO runs float layers: pinned to FP32 by a hint, or as it chooses, which is in 16 bits on some CPUs."""


class Figures(BaseModel):
    score: float
    latency_ms: float
    size_bytes: int


class Layer(BaseModel):
    """A weighted layer as the runtime executes it."""

    name: str
    kind: str
    precision: str


class SearchStep(BaseModel, frozen=True):
    """How the pruning search made a candidate."""

    level: int = 0
    """Of pruning. 0 takes nothing."""
    zoomed: bool = False
    """It has a closer crop."""
    rounds: int = 0
    """Of distillation."""


class Borrowed(BaseModel, frozen=True):
    """A pretrained backbone from a hub, fitted to the job's classes. It serves only as a stage of a cascade."""

    model: str
    rounds: int = 0
    """Of training."""


class CascadeStage(BaseModel, frozen=True):
    candidate: str
    gain: float = 1
    """The factor that brings its outputs to the scale of the original's."""
    threshold: float | None = None
    """It answers an image if its confidence reaches this. The last stage has none, and answers all that is left."""


class CascadePath(BaseModel):
    """The images that one stage of a cascade answers."""

    stage: str
    share: float
    """Of the validation images."""
    latency_ms: float
    """With that of the stages before it."""


class Details(BaseModel):
    """The settings that a candidate was made with, where its parent's do not say it all."""

    quantization: QuantizationSettings | None = Field(None, exclude_if=lambda value: value is None)
    float_layers: list[str] = Field(default=[], exclude_if=lambda value: not value)
    search: SearchStep | None = Field(None, exclude_if=lambda value: value is None)
    borrowed: Borrowed | None = Field(None, exclude_if=lambda value: value is None)
    trims: list[tuple[int, int]] = Field(default=[], exclude_if=lambda value: not value)
    """The rows and columns of padding that each of its branches leaves out."""
    stages: list[CascadeStage] = Field(default=[], exclude_if=lambda value: not value)


class Candidate(Figures):
    name: str
    parent: str | None = None
    """The candidate that this one improves on; None if it comes straight from the job's model."""
    same_structure: bool = False
    """As its parent, and so as fast."""
    technique: str
    """What was done to the parent, in words."""
    methods: list[str] = []
    """Names of `OptimizationMethod`s that were really applied."""
    precision: str = "FP32"
    inference_precision: InferencePrecision = "f32"
    """The faster of the two, which its score and speed are for."""
    input_size: tuple[int, int]
    inner_size: tuple[int, int] | None = None
    """What the file resizes its input to, before the first layer."""
    weights: str
    """The revision of float weights behind it. Candidates that differ only in quantization share one."""
    details: Details = Details()
    sparsity: float = 0
    """The share of zeros in the tensors that were sparsified."""
    drop: float = 0
    drop_interval: Interval = (0, 0)
    other_precision_drop: float | None = None
    """With the other `inference_precision`, if that changes the outputs. It is held to the budget too."""
    added_drop_interval: Interval | None = Field(None, exclude_if=lambda value: value is None)
    """For a cascade: of its drop from its last stage alone."""
    further_drops: dict[str, float] = {}
    """By the metrics in `Report.further_budgets`."""
    settings: dict[str, float] = {}
    """What the task tuned for it on validation images, such as a confidence threshold."""
    distance: float = 0
    distance_error: float = 0
    implied_drop: float = 0
    doubt: float = 0.35
    expected_drop: float = 0
    """The drop to expect on unseen images; see gate/estimate.py."""
    speedup: float = 1
    speedup_interval: Interval = (1, 1)
    paths: list[CascadePath] = []
    """Of a cascade, whose `latency_ms` is their mean."""
    within_budget: bool = False
    on_front: bool = False
    kept: bool = False
    """Its files are under candidates/, and `otx-opt pick` can make an entity of it."""
    making_seconds: float = 0
    timing_seconds: float = 0
    seconds: float = 0
    """When it was judged, counted from the start of the job."""

    @property
    def worst_drop(self) -> float:
        return self.drop if self.other_precision_drop is None else max(self.drop, self.other_precision_drop)

    @property
    def working_size(self) -> tuple[int, int]:
        """What its first layer reads."""
        return self.inner_size or self.input_size

    @property
    def is_from_search(self) -> bool:
        return self.details.search is not None

    @property
    def is_plain(self) -> bool:
        """It is the job's own model, compressed: neither a cascade nor a backbone that was borrowed for one."""
        return not (self.details.stages or self.details.borrowed)

    @property
    def slowest_ms(self) -> float:
        return max((each.latency_ms for each in self.paths), default=self.latency_ms)

    def set_latency(self, latency_ms: float, path_factors: Sequence[float] = ()) -> None:
        self.latency_ms = latency_ms
        for path, factor in zip(self.paths, path_factors, strict=False):
            path.latency_ms = factor * latency_ms


class ClassScore(BaseModel):
    name: str
    images: int
    baseline: float
    optimized: float


class ChangedImage(BaseModel):
    index: int
    """Among the validation images."""
    name: str
    distance: float


class Inspection(BaseModel):
    """The parts of a report that are too long to list for every candidate."""

    classes: list[ClassScore] = []
    layers: list[Layer] = []
    changed: list[ChangedImage] = []
    """The validation images whose outputs changed most."""


class HeldOutScore(BaseModel):
    baseline: float
    optimized: float
    drop: float
    drop_interval: Interval
    repeat: bool
    """An ancestor of this model was already scored on these images."""


class ExportRecord(BaseModel):
    """An export as it scored, reloaded, in its own runtime."""

    name: str
    runtime: str
    interface: Literal["otx_opt", "original"] = "otx_opt"
    plain_candidate: str | None = None
    """What it holds in place of a cascade, if it cannot branch."""
    within_budget: bool
    score: float
    drop: float
    drop_interval: Interval
    size_bytes: int


class DataSummary(BaseModel):
    train: int
    validation: int
    test: int
    duplicates_left_out: int
    independent_validation: int | None = None
    """The validation images, with near-duplicates counted once."""
    validation_set_aside: bool
    classes_without_images: int
    has_labels: bool = True
    """If not, the original's answers stood in for them."""
    unlabelled_evidence: int = 0
    """Further images on which distances were measured."""


class Subject(BaseModel):
    """What a job was about."""

    name: str | None = None
    """The user's for the job."""
    model: str | None = None
    data: str | None = None
    date: datetime | None = None


class StandingsSoFar(BaseModel):
    """A running job's figures, under the names that its report will give them."""

    metric: str
    higher_is_better: bool
    budget: float
    baseline: Figures
    candidates: list[Candidate]


class Report(BaseModel):
    format_version: Literal[1, 2] = 2
    """In version 1, speed was over the original pinned to FP32."""
    subject: Subject = Subject()
    verdict: Literal["accepted", "not_met"]
    reason: str
    metric: str
    higher_is_better: bool = True
    budget: float
    further_budgets: dict[str, float] = {}
    budget_only: bool = False
    """The recipe aims at something other than speed, so the model need not be faster."""
    objective: str
    runtime: str = "openvino"
    latency_target_ms: float | None
    preset: str
    candidate: str | None
    """The chosen candidate or, under `not_met`, the nearest. The next six fields describe it."""
    drop: float | None
    drop_interval: Interval | None
    expected_drop: float | None
    speedup: float | None
    """Over the original at its best. None for a simulation, which says nothing about the simulated hardware."""
    speedup_over_fp32: float | None = None
    optimized: Figures | None
    paths: list[CascadePath] = []
    """If it is a cascade. The last is the slowest."""
    plain_candidate: str | None = None
    """If an accepted model is a cascade: the best that is not. weights.pth holds this one."""
    baseline: Figures
    """Its score is that in FP32, and its latency that at `baseline_precision`."""
    baseline_precision: str = "FP32"
    """The float type in which the original ran fastest: FP32, BF16 or FP16."""
    fp32_latency_ms: float | None = None
    """The original's, pinned to FP32."""
    test: HeldOutScore | None = None
    exports: list[ExportRecord] = []
    candidates: list[Candidate]
    inspection: Inspection = Inspection()
    data: DataSummary
    notes: list[str]
    key_notes: list[str] = []
    """Those of the notes that bear on how far the verdict holds. The closing summary repeats them."""
    seconds: float
    environment: dict[str, str]

    @model_validator(mode="after")
    def _count_from_fp32_too(self) -> Self:
        self.fp32_latency_ms = self.fp32_latency_ms or self.baseline.latency_ms
        self.speedup_over_fp32 = self.speedup and self.speedup * self.fp32_latency_ms / self.baseline.latency_ms
        return self

    def lineage(self, name: str | None = None) -> list[Candidate]:
        """The steps from the original to `candidate`, or to another one, in order."""
        by_name = {candidate.name: candidate for candidate in self.candidates}
        steps: list[Candidate] = []
        name = name or self.candidate
        while name in by_name:
            steps.insert(0, by_name[name])
            name = steps[0].parent
        return steps


def figures_of(candidate: Candidate | None) -> dict[str, Any]:
    """The fields of a `Report` that describe one candidate."""
    if candidate is None:
        return dict.fromkeys(("candidate", "drop", "drop_interval", "expected_drop", "speedup", "optimized"))
    return {
        "candidate": candidate.name,
        "drop": candidate.drop,
        "drop_interval": candidate.drop_interval,
        "expected_drop": candidate.expected_drop,
        "speedup": None if "SIMULATION" in candidate.methods else candidate.speedup,
        "optimized": Figures(**candidate.model_dump()),
        "paths": candidate.paths,
    }
