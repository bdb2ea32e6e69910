"""Ends a job: times the candidates again, chooses, scores the test split and writes the report."""

import gc
import zlib
from collections.abc import Collection

from otx_opt.entities.report import Candidate, DataSummary, HeldOutScore, Inspection, Report, figures_of
from otx_opt.errors import some_of
from otx_opt.exports.making import wanted_exports
from otx_opt.gate.baseline import outputs_of
from otx_opt.gate.evaluator import targets_of
from otx_opt.gate.final_timing import time_again
from otx_opt.gate.gate import CHANGED_IMAGES
from otx_opt.gate.scoring import Reference
from otx_opt.job.job import Job
from otx_opt.job.machine import describe_machine
from otx_opt.job.memory import return_free_memory
from otx_opt.job.workspace import BASELINE
from otx_opt.report.outcome import TIME_RAN_OUT, outcome_of
from otx_opt.runtimes.openvino import float_type

_TIMING_SECONDS_PER_MODEL = 0.6
_CONVERTING_SECONDS = 10
# Exports that nobody asked for must not take a short job's result. They rather end it a little late.
_UNASKED_SHARE = 0.2
# With fewer, one changed answer moves a class's score by more than 5 points.
_FEWEST_TO_PROTECT = 20


def seconds_to_conclude(job: Job) -> float:
    baseline = job.gate.baseline
    per_image = baseline.fp32_latency_ms / 1000
    timing = max(_timing_seconds(job), 30 * per_image)
    compiling_and_writing = timing + 1 + baseline.size_bytes / 25e6
    images = len(job.data.splits.test) + CHANGED_IMAGES
    scoring, asked = job.control.baseline_seconds, len(job.options.job.exports)
    # An IR for one image has the judged model's own graph, and needs only scoring.
    unasked = sum(1.5 * scoring + _CONVERTING_SECONDS * (each.format == "onnx") for each in wanted_exports(job)[asked:])
    exporting = asked * (_CONVERTING_SECONDS + 3 * scoring) + min(unasked, _UNASKED_SHARE * job.control.time_limit)
    return timing + compiling_and_writing + 2 * images * (per_image + 0.005) + exporting


def conclude(job: Job, preset: str, *, out_of_time: bool, scored_test_sets: Collection[str]) -> Report:
    standings, goal = job.gate.standings, job.gate.standings.goal
    job.control.enforces_limit = False
    gc.collect()
    return_free_memory()
    time_again(job, _timing_seconds(job))
    chosen = standings.best()
    shown = chosen or standings.nearest()
    test = _score_test_split(job, chosen, scored_test_sets) if chosen and job.data.splits.test else None
    failed_test = test is not None and test.drop_interval[0] > goal.budget
    accepted = chosen if not failed_test else None
    front = {candidate.name for candidate in standings.front()}
    plain = standings.plain_beside(accepted) if accepted and accepted.paths else None
    # Each cascade holds its last stage again, so of those past the budget, one is enough.
    costly = [each.name for each in standings.front() if each.paths and not each.within_budget]
    kept = front - {*costly[:-1]} | {each.name for each in (shown, plain, *standings.within_budget()) if each}
    for candidate in standings:
        candidate.on_front = candidate.name in front
        candidate.kept = candidate is not accepted and candidate.name in kept

    note_unprotected_classes(job)  # a new head has had no original to tell by until now
    if out_of_time:
        job.control.note(TIME_RAN_OUT)
    smaller = [each.name for each in standings if each.is_from_search]
    if accepted and smaller and accepted.is_plain and accepted.name not in smaller:
        job.control.note(f"None of the {len(smaller)} smaller candidates was measurably faster within the budget.")
    if shown and shown.sparsity and "SIMULATION" not in shown.methods:
        job.control.note(_sparsity_note(job, shown))

    report = Report(
        verdict="accepted" if accepted else "not_met",
        reason="",
        metric=job.metric_title,
        higher_is_better=job.metric.higher_is_better,
        budget=goal.budget,
        further_budgets=dict(goal.further_budgets),
        budget_only=goal.budget_only,
        objective=goal.objective,
        runtime=job.runtime.name,
        latency_target_ms=goal.latency_target_ms,
        preset=preset,
        **figures_of(shown),
        plain_candidate=plain.name if plain else None,
        baseline=job.gate.baseline.figures,
        baseline_precision=float_type(job.gate.baseline.precision),
        fp32_latency_ms=job.gate.baseline.fp32_latency_ms,
        test=test,
        candidates=list(standings),
        inspection=job.gate.store.inspection(shown.name) if shown else Inspection(),
        data=DataSummary(
            train=len(job.data.splits.train),
            validation=len(job.data.splits.validation),
            independent_validation=len(job.data.splits.independent),
            test=len(job.data.splits.test),
            duplicates_left_out=job.data.splits.duplicates_left_out,
            validation_set_aside=job.data.splits.validation_set_aside,
            classes_without_images=list(_images_by_class(job).values()).count(0),
            has_labels=job.data.has_labels,
            unlabelled_evidence=len(job.data.splits.evidence),
        ),
        notes=job.control.notes,
        key_notes=job.control.key_notes,
        seconds=job.control.elapsed,
        environment=describe_machine(),
    )
    report.reason = outcome_of(report).reason
    return report


def note_unprotected_classes(job: Job) -> None:
    counts, names = _images_by_class(job), job.data.label_schema.names
    # A model with far more classes than the data has would bury the rare ones among those without any image.
    if absent := [names[index] for index, count in counts.items() if not count]:
        job.control.note(
            f"{len(absent)} of the model's {len(names)} classes have no validation images, so the budget does not "
            f"protect them: {some_of(absent)}.",
            key=True,
        )
    rare = sorted((count, names[index]) for index, count in counts.items() if 0 < count < _FEWEST_TO_PROTECT)
    if rare:
        job.control.note(
            f"{len(rare)} of the model's {len(names)} classes have fewer than {_FEWEST_TO_PROTECT} validation images, "
            f"and may each lose far more than the budget: {some_of(f'{name} ({count})' for count, name in rare)}.",
            key=True,
        )


def _images_by_class(job: Job) -> dict[int, int]:
    """Independent validation images. Empty if the metric has no scores by class."""
    scored = job.gate.baseline.validation.independent_images_by_class()
    real = [index for index, label in enumerate(job.data.label_schema.labels) if scored and not label.is_placeholder]
    return dict.fromkeys(real, 0) | scored


def _sparsity_note(job: Job, shown: Candidate) -> str:
    def zipped(name: str) -> str:
        weights = job.workspace.candidate_folder(name) / job.runtime.files[-1]
        return f"{len(zlib.compress(weights.read_bytes(), 1)) / 1e6:.1f} MB"

    return (
        f"{shown.sparsity:.1%} of the sparsified weights are zero. That saves bytes once the file is compressed "
        f"({zipped(shown.name)} zipped, against the original's {zipped(BASELINE)}), but no time: on a CPU, zeros are "
        "multiplied like any other number. The preset nncf_quantization_pruning removes filters, which does save time."
    )


def _timing_seconds(job: Job) -> float:
    models = len(job.gate.standings.structures()) + 1
    return min(_TIMING_SECONDS_PER_MODEL * models, 0.03 * job.control.time_limit)


def _score_test_split(job: Job, chosen: Candidate, scored_test_sets: Collection[str]) -> HeldOutScore:
    splits, scoring = job.data.splits, job.gate.baseline.validation.scoring
    original, outputs = (
        outputs_of(job, name, splits.test, "Scoring the test split") for name in (BASELINE, chosen.name)
    )
    test = Reference(scoring, original, targets_of(splits.test), splits.independent_test)
    before, (after, drop, interval) = test.score, test.drop(outputs)
    repeat = job.data.splits.test_fingerprint in scored_test_sets
    return HeldOutScore(baseline=before, optimized=after, drop=drop, drop_interval=interval, repeat=repeat)
