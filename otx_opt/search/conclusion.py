"""Ends a job: times the finalists again, chooses, scores the test split and writes the report."""

import math
import zlib
from collections.abc import Collection

from otx_opt.deploy.ir import model_files
from otx_opt.deploy.runtime import describe_machine
from otx_opt.entities.report import Candidate, DataSummary, HeldOutScore, Inspection, Report, figures_of
from otx_opt.search.gate import BASELINE, CHANGED_IMAGES
from otx_opt.search.job import Job
from otx_opt.search.standings import Goal

_FINALISTS = 3
_FINAL_TIMING_SECONDS = 2.5
_CONVERTING_SECONDS = 10


def seconds_to_conclude(job: Job) -> float:
    baseline = job.gate.baseline
    per_image = baseline.latency_ms / 1000
    timing = max(_timing_seconds(job), 25 * per_image)
    compiling_and_writing = timing + 1 + baseline.size_bytes / 25e6
    images = len(job.splits.test) + CHANGED_IMAGES
    exporting = len(job.options.job.exports) * (_CONVERTING_SECONDS + 3 * job.gate.baseline_seconds)
    return timing + compiling_and_writing + 2 * images * (per_image + 0.005) + exporting


def conclude(job: Job, preset: str, *, out_of_time: bool, scored_test_sets: Collection[str]) -> Report:
    standings, goal = job.gate.standings, job.gate.standings.goal
    timing_seconds = _timing_seconds(job)
    job.control.time_limit = math.inf
    chosen = _choose(job, timing_seconds)
    shown = chosen or standings.nearest()
    test = _score_test_split(job, chosen, scored_test_sets) if chosen and job.splits.test else None
    failed_test = test is not None and test.drop_interval[0] > goal.budget
    accepted = chosen if not failed_test else None
    front = {candidate.name for candidate in standings.front()}
    for candidate in standings:
        candidate.on_front = candidate.name in front
        candidate.kept = candidate is not accepted and (candidate.on_front or candidate is shown)

    if out_of_time:
        job.control.note("The time limit ended the search.")
    smaller = [each.name for each in standings if each.is_from_search]
    if accepted and smaller and accepted.name not in smaller:
        job.control.note(f"None of the {len(smaller)} smaller candidates was measurably faster within the budget.")
    if shown and shown.sparsity and "SIMULATION" not in shown.methods:
        job.control.note(_sparsity_note(job, shown))
    if accepted:
        reason = accepted_reason(accepted, goal)
    elif test:
        reason = f"On the test split the model loses {test.drop:.2f} points, clearly past the budget."
    elif standings.is_cut_short:
        reason = "The time limit cut the recipe short of its target. Allow more time, or shorten the recipe."
    else:
        reason = _miss_reason(shown, goal)

    inspection = Inspection()
    if shown:
        stored = job.workspace.candidate_folder(shown.name) / "inspection.json"
        inspection = Inspection.model_validate_json(stored.read_bytes())
    return Report(
        verdict="accepted" if accepted else "not_met",
        reason=reason,
        metric=job.gate.scoring.metric.name,
        higher_is_better=job.gate.scoring.metric.higher_is_better,
        budget=goal.budget,
        further_budgets=dict(goal.further_budgets),
        budget_only=goal.budget_only,
        objective=goal.objective,
        runtime=job.gate.runtime,
        latency_target_ms=goal.latency_target_ms,
        preset=preset,
        **figures_of(shown),
        baseline=job.gate.baseline,
        test=test,
        candidates=list(standings),
        inspection=inspection,
        data=DataSummary(
            train=len(job.splits.train),
            validation=len(job.splits.validation),
            test=len(job.splits.test),
            duplicates_left_out=job.splits.duplicates_left_out,
            validation_set_aside=job.splits.validation_set_aside,
            classes_without_images=classes_without_images(job),
        ),
        notes=job.control.notes,
        seconds=job.control.elapsed,
        environment=describe_machine(),
    )


def classes_without_images(job: Job) -> int:
    targets = [item.target for item in job.splits.validation]
    scored = job.gate.scoring.metric.class_scores(job.gate.baseline_outputs, targets)
    return sum(index not in scored and not label.is_placeholder for index, label in enumerate(job.label_schema.labels))


def accepted_reason(chosen: Candidate, goal: Goal) -> str:
    change = f"loses {chosen.drop:.2f}" if chosen.drop >= 0 else f"gains {-chosen.drop:.2f}"
    if "SIMULATION" in chosen.methods:
        return f"This is a simulation, and makes no claim about speed. It {change} points on validation images."
    speed = (
        f"runs at {chosen.speedup:.2f}x the original's speed"
        if goal.budget_only
        else f"is {chosen.speedup:.2f}x faster"
    )
    reason = f"The model {speed} and {change} points on validation images"
    if goal.latency_target_ms:
        return f"{reason}. It is the most accurate one that meets {goal.latency_target_ms:g} ms."
    reason += f", within the budget of {goal.budget:g}."
    if chosen.drop_interval[1] > goal.budget:
        reason += " There are too few of them to confirm that by labels alone"
        reason += f" (the drop may reach {chosen.drop_interval[1]:.2f})"
        reason += "." if goal.budget_only else f"; its distance from the original suggests {chosen.expected_drop:.2f}."
    return reason


def _sparsity_note(job: Job, shown: Candidate) -> str:
    def zipped(name: str) -> str:
        weights = job.workspace.candidate_folder(name) / model_files(job.gate.runtime)[-1]
        return f"{len(zlib.compress(weights.read_bytes(), 1)) / 1e6:.1f} MB"

    return (
        f"{shown.sparsity:.1%} of the sparsified weights are zero. That saves bytes once the file is compressed "
        f"({zipped(shown.name)} zipped, against the original's {zipped(BASELINE)}), but no time: on a CPU, zeros are "
        "multiplied like any other number. The preset nncf_quantization_pruning removes filters, which does save time."
    )


def _timing_seconds(job: Job) -> float:
    return min(_FINAL_TIMING_SECONDS, 0.03 * job.control.time_limit)


def _choose(job: Job, seconds: float) -> Candidate | None:
    """The best of many short timings is a lucky one, so finalists are timed afresh and together."""
    gate, standings = job.gate, job.gate.standings
    retimed: set[str] = set()
    while (leaders := standings.qualifying()[:_FINALISTS]) and leaders[0].name not in retimed:
        job.control.step("Timing the finalists")
        baseline, *timings = gate.time([gate.runnable(each.name) for each in leaders], seconds)
        gate.baseline.latency_ms = baseline.latency_ms
        for candidate, timing in zip(leaders, timings, strict=True):
            candidate.speedup, candidate.speedup_interval = timing.speedup, timing.speedup_interval
            retimed.add(candidate.name)
        for candidate in standings:
            candidate.latency_ms = baseline.latency_ms / candidate.speedup
    return leaders[0] if leaders else None


def _score_test_split(job: Job, chosen: Candidate, scored_test_sets: Collection[str]) -> HeldOutScore:
    before, after, drop, interval = job.gate.compare_on(chosen.name, job.splits.test)
    repeat = job.splits.test_fingerprint in scored_test_sets
    return HeldOutScore(baseline=before, optimized=after, drop=drop, drop_interval=interval, repeat=repeat)


def _miss_reason(nearest: Candidate | None, goal: Goal) -> str:
    if nearest is None:
        return "No candidate was finished. Allow more time."
    if goal.budget_only and goal.fast_enough(nearest):
        misses = goal.further_misses(nearest)
        return f"The recipe's model loses {nearest.drop:.2f} points, and the budget is {goal.budget:g}.{misses}"
    if goal.fast_enough(nearest):
        return (
            f"No faster model keeps the budget of {goal.budget:g} points. The nearest, {nearest.name}, is "
            f"{nearest.speedup:.2f}x faster with a drop of {nearest.drop:.2f} measured and "
            f"{nearest.expected_drop:.2f} expected on unseen images.{goal.further_misses(nearest)}"
        )
    wanted = f"meets {goal.latency_target_ms:g} ms" if goal.latency_target_ms else "is measurably faster"
    return (
        f"No candidate {wanted} on this CPU. The fastest, {nearest.name}, takes {nearest.latency_ms:.2f} ms "
        f"({nearest.speedup:.2f}x the original's speed)."
    )
