"""Each way for a job to end has its own heading, and a step that would pass."""

import pytest

from otx_opt.entities.report import DataSummary, Figures, HeldOutScore, Report, figures_of
from otx_opt.report.choices import check_choice
from otx_opt.report.html import render_html
from otx_opt.report.outcome import TIME_RAN_OUT, outcome_of
from tests.support.candidates import candidate


def missed(nearest, **changes):
    values = {"verdict": "not_met", "reason": "", "metric": "accuracy", "budget": 1, "objective": "latency"}
    values |= {"latency_target_ms": None, "preset": "nncf_quantization", "notes": [], "seconds": 200, "environment": {}}
    counts = {"train": 99, "validation": 50, "test": 0, "duplicates_left_out": 0, "classes_without_images": 0}
    values |= {"data": DataSummary(**counts, validation_set_aside=False), "candidates": [nearest] * bool(nearest)}
    return Report(**values | changes, **figures_of(nearest), baseline=Figures(score=84, latency_ms=10, size_bytes=4))


def kept(speedup, drop, expected):
    return candidate("int8", speedup, drop=drop).model_copy(update={"expected_drop": expected, "kept": True})


FAILED_TEST = HeldOutScore(baseline=80, optimized=74, drop=6, drop_interval=(3, 9), repeat=False)


@pytest.mark.parametrize(
    ("report", "heading", "words", "commands"),
    [
        (
            missed(kept(2, -2, 1.42)),
            "Budget not met",
            "keeps the budget of 1 on the 50",
            ["pick . int8 --max-drop 1.5"],
        ),
        (missed(kept(2, 3, 2)), "Budget not met", "No faster model keeps", ["pick . int8 --max-drop 3"]),
        (missed(kept(2, 3, 2), notes=[TIME_RAN_OUT]), "Out of time", "ran out", ["--time-limit 10m", "--max-drop 3"]),
        (missed(None), "Out of time", "No candidate", ["--time-limit 10m"]),
        (
            missed(kept(2, 0, 0), latency_target_ms=1),
            "Latency target not met",
            "1 ms",
            ["--preset fastest", "pick . int8 --out"],
        ),
        (missed(kept(1, 0, 0), preset="fastest"), "No faster model", "already as fast", ["pick . int8 --out"]),
        (missed(kept(2, 0, 0), test=FAILED_TEST), "Budget not met on the test images", "loses 6", ["--max-drop 6"]),
    ],
)
def test_a_miss_says_why_and_what_would_pass(report, heading, words, commands):
    outcome, page = outcome_of(report), render_html(report)
    assert (outcome.heading, words in outcome.sentence) == (heading, True)
    assert f">{heading}</h1>" in page
    for step, command in zip(outcome.next_steps, commands, strict=True):
        assert command in step.command(".")
        assert step.text in page
        assert not step.pick or check_choice(report, step.pick.candidate, step.pick.max_drop)
