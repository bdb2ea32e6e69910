"""What a model must achieve: the only rule for the budget, and for being faster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from otx_opt.entities.report import Candidate

# Two compilations of one model can differ by this much, however long they are timed.
LEAST_SPEEDUP = 1.02


@dataclass(frozen=True)
class Goal:
    budget: float
    objective: str = "latency"
    latency_target_ms: float | None = None
    further_budgets: Mapping[str, float] = field(default_factory=dict)
    budget_only: bool = False

    def allows(self, drop: float, further_drops: Mapping[str, float]) -> bool:
        return drop <= self.budget and all(each <= self.further_budgets[name] for name, each in further_drops.items())

    def within_budget(self, candidate: Candidate) -> bool:
        """The measured drop is noisy, so the expected one, which has a margin, must keep the budget too."""
        return self.allows(max(candidate.expected_drop, candidate.worst_drop), candidate.further_drops)

    def further_misses(self, candidate: Candidate) -> str:
        """In words, and empty if it keeps all further budgets."""
        return "".join(
            f" Its {name} drop is {drop:.2f}, past that budget of {self.further_budgets[name]:g}."
            for name, drop in candidate.further_drops.items()
            if drop > self.further_budgets[name]
        )

    def binding_drop(self, candidate: Candidate) -> float:
        """The measured drop that uses most of its own budget, on the scale of the main one."""
        scaled = (
            drop * self.budget / max(self.further_budgets[name], 0.01) for name, drop in candidate.further_drops.items()
        )
        return max([candidate.worst_drop, *scaled])

    def fast_enough(self, candidate: Candidate) -> bool:
        """For a cascade, this goes by its slowest path."""
        factor = candidate.latency_ms / candidate.slowest_ms
        faster = factor * candidate.speedup >= LEAST_SPEEDUP and factor * candidate.speedup_interval[0] > 1
        return (self.budget_only or faster) and candidate.slowest_ms <= (self.latency_target_ms or math.inf)
