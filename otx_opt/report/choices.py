"""Which of a finished job's candidates can be picked, and under what budget."""

import math

from pydantic import BaseModel

from otx_opt.entities.report import Candidate, Report
from otx_opt.errors import BudgetNotMet, InputError, unknown_name
from otx_opt.gate.goal import Goal
from otx_opt.gate.standings import UNFINISHED


class Choice(BaseModel):
    """The arguments of `pick`."""

    candidate: str
    max_drop: float | None = None
    """None where the job's own budget holds."""


def goal_of(report: Report) -> Goal:
    return Goal(report.budget, report.objective, report.latency_target_ms, report.further_budgets, report.budget_only)


def held_drop(candidate: Candidate) -> float:
    """What the budget is held against."""
    return max(candidate.worst_drop, candidate.expected_drop)


def least_budget(drop: float) -> float:
    return min(math.ceil(10 * drop) / 10, 100)


def check_choice(report: Report, name: str, max_drop: float | None) -> Goal:
    """Returns the goal that the candidate meets. A latency target is what picking gives up."""
    kept = {each.name: each for each in report.candidates if each.kept}
    if name not in kept:
        raise InputError(unknown_name("kept candidate", name, kept) if kept else "This job kept no other candidates.")
    if name == report.candidate and report.test:
        raise BudgetNotMet(report.reason, report)
    budget, chosen = report.budget if max_drop is None else max_drop, kept[name]
    goal = Goal(budget, report.objective, None, report.further_budgets, report.budget_only)
    if misses := goal.further_misses(chosen):
        raise BudgetNotMet(f"{name} cannot be picked.{misses}")
    if not goal.within_budget(chosen):
        raise BudgetNotMet(
            f"{name} has a drop of {chosen.worst_drop:.2f} measured and {chosen.expected_drop:.2f} expected, past the "
            f"budget of {goal.budget:g}. To take it, raise --max-drop to {least_budget(held_drop(chosen)):g}."
        )
    if name == UNFINISHED:
        raise BudgetNotMet("The recipe had not reached its target in this candidate.")
    if not goal.fast_enough(chosen) and chosen.size_bytes >= report.baseline.size_bytes:
        raise BudgetNotMet(f"{name} is neither measurably faster than the original nor smaller.")
    return goal


def choices_in(report: Report) -> dict[str, Choice]:
    found = {}
    for each in (each for each in report.candidates if each.kept):
        max_drop = None if held_drop(each) <= report.budget else least_budget(held_drop(each))
        try:
            check_choice(report, each.name, max_drop)
        except BudgetNotMet:
            continue
        found[each.name] = Choice(candidate=each.name, max_drop=max_drop)
    return found
