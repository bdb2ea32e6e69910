"""The original model's figures, which every candidate is measured against."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.model import BASELINE_FOLDER, ModelEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Figures, InferencePrecision
from otx_opt.errors import InputError
from otx_opt.files import atomic_path
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.gate.model_store import ModelStore
from otx_opt.gate.scoring import Reference, Scoring
from otx_opt.gate.stopwatch import Timed, time_together
from otx_opt.job.job import Job
from otx_opt.job.own_score import task_rows
from otx_opt.job.workspace import BASELINE
from otx_opt.network.finishing import finished_for, to_openvino
from otx_opt.runtimes.ir import Description, entity_model

_TIMING_SECONDS = 0.3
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


def measure_baseline(job: Job, parent: ModelEntity | None = None, *, check: bool = True) -> Baseline:
    """Of the parent's own baseline, or else of the job's network as it stands. An earlier run's measurements stay."""
    store, folder, splits = ModelStore(job), job.workspace.candidate_folder(BASELINE), job.data.splits
    if not folder.exists():
        _save_and_score(job, parent)
    job.control.baseline_seconds = job.workspace.read("baseline-seconds") or 0
    outputs, unlabelled = np.split(np.load(folder / "outputs.npy"), [len(splits.validation)])
    preprocessing = store.description(BASELINE).preprocessing
    if check and job.data.has_labels and not job.terms.validation_fn:
        _check(job, outputs)

    def latencies() -> dict[InferencePrecision, float]:
        ways = [store.deployment(BASELINE)._replace(precision=each) for each in job.runtime.precisions()]
        timings = time_together(job, [Timed(way, preprocessing) for way in ways], _TIMING_SECONDS)
        return {way.precision: timing.latency_ms for way, timing in zip(ways, timings, strict=True)}

    scoring = Scoring(job.problem, job.data.label_schema, job.options.job, job.metric)
    validation = Reference(scoring, outputs, targets_of(splits.validation), splits.independent, unlabelled)
    if job.scores_agreement and not validation.score:
        raise InputError(
            "The original model finds nothing that it is sure of in the validation images, so there is nothing to "
            "agree with. Check its preprocessing, or give images of what it was trained on."
        )
    return Baseline(preprocessing, validation, store.size_in(folder), job.workspace.remember("latencies", latencies))


def outputs_of(job: Job, name: str, items: Sequence[DatasetItemEntity], step: str) -> np.ndarray:
    """Of a saved model."""
    store = ModelStore(job)
    return Evaluator.of(job).outputs(store.deployment(name).load().outputs, store.description(name), items, step)


def _save_and_score(job: Job, parent: ModelEntity | None) -> None:
    started, store, items = time.monotonic(), ModelStore(job), job.data.splits.validation
    if parent:
        ir, model = entity_model(parent, BASELINE_FOLDER), job.runtime.stored_in(parent, BASELINE_FOLDER)
    else:
        graph = job.network.original_graph()
        ir = to_openvino(job.problem, job.network, graph)
        model = ir if job.runtime.runs_ir else finished_for(job.runtime, job.problem, job.network)
    own = job.network.preprocessing  # the bit depth belongs to the data, and not to a model
    preprocessing = Description.read(ir).preprocessing.changed(bit_depth=own.bit_depth) if parent else own
    description = Description(job.problem.name, job.data.label_schema, preprocessing)
    with atomic_path(job.workspace.candidate_folder(BASELINE)) as staging:
        store.save(model, description, staging, ir)
        run, evidence = job.runtime.load(job.runtime.read(staging)).outputs, job.data.splits.evidence
        # The rows that came with the original's answers are OpenVINO's, and lack the user's own score.
        rows = dict(job.data.answered_rows if job.runtime.runs_ir and not job.terms.validation_fn else {})
        if rest := [item for item in items + evidence if item not in rows]:
            rows |= zip(rest, Evaluator.of(job).outputs(run, description, rest, "Scoring the original"), strict=True)
        outputs = np.stack([rows[item] for item in items + evidence])
        if settings := job.problem.tune(task_rows(outputs[: len(items)]), targets_of(items)):
            store.save(model, replace(description, settings=settings), staging, ir)
        np.save(staging / "outputs.npy", outputs)
    job.workspace.write("baseline-seconds", time.monotonic() - started + job.data.answering_seconds)


def _check(job: Job, outputs: np.ndarray) -> None:
    """Refuses wrong labels or preprocessing.

    If a class scores badly and has too few validation images to show a swap, its training images are scored too.
    """
    metric, splits, names = job.metric, job.data.splits, job.data.label_schema.names
    targets = targets_of(splits.validation)
    scored = dict.fromkeys(range(len(names)), (0, 0.0)) | metric.class_scores(outputs, targets)
    further: dict[int, list[DatasetItemEntity]] = {
        index: []
        for index, (count, score) in scored.items()
        if count < _FEWEST_TO_TELL_A_SWAP and score < _DOUBTFUL_SCORE
    }
    for item in (item for item in splits.train if item.target is not None):
        for index in further.keys() & job.problem.classes_in(item.target):
            further[index].append(item)
    enough = [own for index, own in further.items() if len(own) + scored[index][0] >= _FEWEST_TO_TELL_A_SWAP]
    items = list(dict.fromkeys(item for own in enough for item in own[: 2 * _FEWEST_TO_TELL_A_SWAP]))
    if items := items[:_MOST_FURTHER_IMAGES]:
        more = outputs_of(job, BASELINE, items, "Checking rare classes")
        metric.check_labels(np.concatenate([outputs, more]), targets + targets_of(items), names)
    metric.check_baseline(outputs, targets, names)
