"""A report in plain words, with what to do next. The terminal, report.html and the web page all show this."""

import math
from typing import Any

from pydantic import BaseModel

from otx_opt.entities.report import Candidate, Report
from otx_opt.gate.standings import UNFINISHED
from otx_opt.report.choices import Choice, choices_in, goal_of, held_drop, least_budget

TIME_RAN_OUT = "The time limit ended the search."
_BUDGET = "nncf_optimization.maximal_accuracy_degradation"
_NOTABLY_SMALLER = 1.1
_PRESETS_WITH_LESS = ("nncf_quantization", "nncf_quantization_pruning", "nncf_pruning")


class NextStep(BaseModel):
    text: str
    pick: Choice | None = None
    changes: dict[str, Any] = {}
    """Or else: the hyperparameters to run the job again with, by dotted key."""

    def command(self, folder: object) -> str:
        if self.pick:
            budget = "" if self.pick.max_drop is None else f" --max-drop {self.pick.max_drop:g}"
            return f"otx-opt pick {folder} {self.pick.candidate}{budget} --out NEW"
        flags = {_BUDGET: "--max-drop ", "job.time_limit": "--time-limit ", "job.preset": "--preset "}
        return " ".join(f"{flags.get(key, f'--set {key}=')}{value}" for key, value in self.changes.items())


class Outcome(BaseModel):
    heading: str
    sentence: str
    statistics: str = ""
    next_steps: list[NextStep] = []
    choices: list[Choice] = []
    """The other candidates that can be picked."""

    @property
    def reason(self) -> str:
        return f"{self.sentence} {self.statistics}".strip()


def outcome_of(report: Report) -> Outcome:
    shown, choices = next(reversed(report.lineage()), None), choices_in(report)
    if shown is None or shown.name == UNFINISHED:
        cause = "The time limit cut the recipe short of its target." if shown else "No candidate was finished in time."
        outcome = out_of_time(cause, report.seconds)
    elif report.verdict == "accepted":
        outcome = _accepted(report, shown)
    elif report.test:
        outcome = _failed_test(report, report.test.drop)
    elif goal_of(report).fast_enough(shown):
        outcome = _over_budget(report, shown, choices.get(shown.name))
    else:
        outcome = _too_slow(report, shown, choices)
    outcome.choices = list(choices.values())
    return outcome


def out_of_time(sentence: str, seconds: float) -> Outcome:
    return Outcome(heading="Out of time", sentence=sentence, next_steps=[_more_time(seconds)])


def _more_time(seconds: float) -> NextStep:
    minutes = max(math.ceil(3 * seconds / 60), 5)
    return NextStep(text=f"Run again with {minutes} minutes", changes={"job.time_limit": f"{minutes}m"})


def _accepted(report: Report, chosen: Candidate) -> Outcome:
    goal, change = goal_of(report), f"loses {chosen.drop:.2f}" if chosen.drop >= 0 else f"gains {-chosen.drop:.2f}"
    if "SIMULATION" in chosen.methods:
        sentence = f"This is a simulation, and makes no claim about speed. It {change} points on validation images."
        return Outcome(heading="Simulation", sentence=sentence)
    speed = (
        f"runs at {chosen.speedup:.2f}x the original's speed"
        if goal.budget_only or not goal.fast_enough(chosen)
        else f"is {chosen.speedup:.2f}x faster{' on average' * bool(chosen.paths or chosen.details.trims)}"
    )
    sentence, more = f"The model {speed} and {change} points on validation images", []
    if goal.latency_target_ms:
        more = [f"It is the most accurate one that meets {goal.latency_target_ms:g} ms."]
        return Outcome(heading="Accepted", sentence=f"{sentence}.", statistics=more[0])
    if chosen.paths:
        first, slowest = chosen.paths[0], chosen.paths[-1]
        more.append(
            f"It is a cascade: {first.share:.0%} of those images take {first.latency_ms:.2f} ms, and the hardest "
            f"{slowest.share:.0%} take {slowest.latency_ms:.2f} ms."
        )
    if chosen.drop_interval[1] > goal.budget:
        evidence = "labels" if report.data.has_labels else "the original's answers"
        more.append(
            f"With this few validation images, {evidence} alone allow a drop of up to {chosen.drop_interval[1]:.2f}."
        )
        if chosen.paths:
            more.append(
                f"Compared with its last stage, which is close to the original, they allow {chosen.expected_drop:.2f}."
            )
        elif not goal.budget_only:
            more.append(f"From how little its outputs changed, the drop to expect is {chosen.expected_drop:.2f}.")
    return Outcome(
        heading="Accepted", sentence=f"{sentence}, within the budget of {goal.budget:g}.", statistics=" ".join(more)
    )


def _failed_test(report: Report, drop: float) -> Outcome:
    budget = least_budget(drop)
    return Outcome(
        heading="Budget not met on the test images",
        sentence=f"On the test split the model loses {drop:.2f} points, clearly past the budget.",
        statistics="It kept the budget on the validation images, so those are probably unlike the test images.",
        next_steps=[NextStep(text=f"Run again with a budget of {budget:g}", changes={_BUDGET: budget})],
    )


def _over_budget(report: Report, nearest: Candidate, choice: Choice | None) -> Outcome:
    goal, budget = goal_of(report), f"{report.budget:g}"
    figures = (
        f"The nearest, {nearest.name}, is {nearest.speedup:.2f}x faster with a drop of {nearest.worst_drop:.2f} "
        f"measured and {nearest.expected_drop:.2f} expected on unseen images."
    )
    if goal.budget_only:
        sentence, figures = f"The recipe's model loses {nearest.worst_drop:.2f} points, and the budget is {budget}.", ""
    elif nearest.worst_drop <= report.budget < nearest.expected_drop:
        rounded_up = math.ceil(100 * nearest.expected_drop) / 100
        sentence = (
            f"The nearest model keeps the budget of {budget} on the {report.data.validation} validation images, but "
            f"its outputs changed so much that it may lose {rounded_up:.2f} points on new ones."
        )
    else:
        sentence = f"No faster model keeps the budget of {budget} points."
    misses = goal.further_misses(nearest)
    outcome = Outcome(heading="Budget not met", sentence=sentence, statistics=f"{figures}{misses}".strip())
    if choice:
        text = f"Take {nearest.name} with a budget of {choice.max_drop or report.budget:g}"
        outcome.next_steps.append(NextStep(text=text, pick=choice))
    elif misses:
        wider = {
            name: least_budget(drop)
            for name, drop in nearest.further_drops.items()
            if drop > report.further_budgets[name]
        }
        changes = {f"job.budgets.{name}": value for name, value in wider.items()}
        changes |= {_BUDGET: least_budget(held_drop(nearest))} if held_drop(nearest) > report.budget else {}
        outcome.next_steps.append(NextStep(text="Run again with budgets that it keeps", changes=changes))
    if TIME_RAN_OUT in report.notes:
        outcome.heading, outcome.statistics = "Out of time", f"{sentence} {outcome.statistics}"
        outcome.sentence = "The time limit ran out before a model was found that keeps the budget."
        outcome.next_steps.insert(0, _more_time(report.seconds))
    return outcome


def _too_slow(report: Report, nearest: Candidate, choices: dict[str, Choice]) -> Outcome:
    speed = f"{nearest.name}, takes {nearest.slowest_ms:.2f} ms ({nearest.speedup:.2f}x the original's speed)."
    steps = [_more_time(report.seconds)] * (TIME_RAN_OUT in report.notes)
    if report.preset in _PRESETS_WITH_LESS:
        steps.append(NextStep(text="Run again with the preset fastest", changes={"job.preset": "fastest"}))
    if report.latency_target_ms:
        if choice := choices.get(nearest.name):
            steps.append(NextStep(text=f"Take {nearest.name}, at {nearest.slowest_ms:.2f} ms", pick=choice))
        return Outcome(
            heading="Latency target not met",
            sentence=f"No candidate meets {report.latency_target_ms:g} ms on this CPU.",
            statistics=f"The nearest, {speed}",
            next_steps=steps,
        )
    within = [each for each in report.candidates if each.name in choices and choices[each.name].max_drop is None]
    smallest = min(within, key=lambda each: each.size_bytes, default=None)
    if smallest and (ratio := report.baseline.size_bytes / smallest.size_bytes) >= _NOTABLY_SMALLER:
        text = f"Take {smallest.name}, whose file is {ratio:.1f}x smaller and keeps the budget"
        steps.append(NextStep(text=text, pick=choices[smallest.name]))
    return Outcome(
        heading="No faster model",
        sentence=f"The original is already as fast on this CPU: it takes {report.baseline.latency_ms:.2f} ms in "
        f"{report.baseline_precision}.",
        statistics=f"The nearest candidate, {speed}",
        next_steps=steps,
    )
