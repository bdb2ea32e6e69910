"""Which candidates qualify, and which of them is best."""

import math
from collections.abc import Iterable, Iterator

from otx_opt.entities.report import Candidate
from otx_opt.gate.estimate import bound_by_labels, bound_of_cascade, expected_drop
from otx_opt.gate.goal import LEAST_SPEEDUP, Goal

RESULT = "result"
"""The one candidate that counts for a recipe with an aim of its own."""
UNFINISHED = "unfinished"


class Standings:
    """A job's candidates in the order that they were judged, each with its expected drop kept up to date."""

    def __init__(self, goal: Goal, candidates: Iterable[Candidate] = (), images: float = math.inf) -> None:
        """`images` counts the independent validation images."""
        self.goal, self.images = goal, images
        self.is_cut_short = False
        """The time limit ended the recipe before it had reached its target."""
        self._candidates: dict[str, Candidate] = {}
        for candidate in sorted(candidates, key=lambda each: each.seconds):
            self.add(candidate)

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._candidates.values())

    def __contains__(self, name: str) -> bool:
        return name in self._candidates

    def __getitem__(self, name: str) -> Candidate:
        return self._candidates[name]

    def add(self, candidate: Candidate) -> None:
        self._candidates[candidate.name] = candidate
        # Each new candidate sharpens the estimate for all, and may put one past the budget that had been within it.
        for each in self:
            # Where nothing is chosen, the measured drop has no bias, and distance would count learning as harm.
            each.expected_drop = each.drop if self.goal.budget_only else self.expected_drop_of(each)
            each.within_budget = self.goal.within_budget(each) and not each.details.borrowed

    def expected_drop(self, size: tuple[int, int], distance: float) -> float:
        """For a candidate that the search might make."""
        return expected_drop(distance, self.alike(size), self.images)

    def expected_drop_of(self, each: Candidate) -> float:
        """Distance overstates the harm of another architecture, so only labels can pass a cascade."""
        shift, (low, high) = each.worst_drop - each.drop, each.drop_interval
        by_labels = bound_by_labels(interval := (low + shift, high + shift), self.images)
        if each.added_drop_interval:
            return bound_of_cascade(
                interval, each.added_drop_interval, self[each.details.stages[-1].candidate], self.images
            )
        if each.details.borrowed:
            return by_labels
        known, error = self.alike(each.working_size), each.distance_error
        if not each.is_from_search:
            known = [other for other in known if not (other.is_from_search and _is_ruined(other))]
        return min(by_labels, expected_drop(each.distance, known, self.images, error, searched=each.is_from_search))

    def plain(self) -> list[Candidate]:
        return [each for each in self if each.is_plain]

    def alike(self, size: tuple[int, int]) -> list[Candidate]:
        """The plain candidates that resize the image if this size does. At one distance, that can cost far more."""
        plain = self.plain()
        full = max((each.working_size for each in plain), default=size)
        return [each for each in plain if (each.working_size < full) == (size < full)] or plain

    def results(self) -> list[Candidate]:
        """All that could be a job's result. A borrowed backbone can only be a part of one."""
        return [each for each in self if not each.details.borrowed]

    def plain_beside(self, cascade: Candidate) -> Candidate:
        """The best model for a format that cannot branch."""
        return next((each for each in self.qualifying() if each.is_plain), self[cascade.details.stages[-1].candidate])

    def within_budget(self) -> list[Candidate]:
        return [each for each in self if each.within_budget]

    def structure_of(self, candidate: Candidate) -> Candidate:
        """The first ancestor that differs from it only in its weights or crop, and so is as fast."""
        parent = self._candidates.get(candidate.parent or "")
        return self.structure_of(parent) if candidate.same_structure and parent else candidate

    def structures(self) -> list[Candidate]:
        """One candidate for each structure, fastest first."""
        return sorted((each for each in self if self.structure_of(each) is each), key=lambda each: -each.speedup)

    def lineage(self, candidate: Candidate) -> list[Candidate]:
        """The steps from the original to it, in order."""
        parent = self._candidates.get(candidate.parent or "")
        return [*(self.lineage(parent) if parent else []), candidate]

    def qualifying(self) -> list[Candidate]:
        """Best first: the fastest or, under a latency target, the most accurate."""
        found = [each for each in self.within_budget() if self.goal.fast_enough(each)]
        if self.is_cut_short or self.goal.budget_only:
            return [each for each in found if each.name == RESULT]
        # Between two that differ only in their weights or crop, a timing could only choose by chance.
        twins = [
            (each, other) for each in found for other in found if each.same_structure and each.parent == other.name
        ]
        farther = {max(pair, key=lambda each: each.distance).name for pair in twins}
        found = [each for each in found if each.name not in farther]
        if self.goal.latency_target_ms:
            return sorted(found, key=lambda each: each.distance)
        # A lead within the error of the timing counts as a tie, which the more accurate one wins.
        tied_from = max((each.speedup for each in found), default=0) / LEAST_SPEEDUP
        return sorted(found, key=lambda each: (-min(each.speedup, tied_from), each.distance))

    def best(self) -> Candidate | None:
        return next(iter(self.qualifying()), None)

    def smallest(self) -> Candidate | None:
        """The smallest file within the budget."""
        return min(self.within_budget(), key=lambda each: each.size_bytes, default=None)

    def needs_accuracy(self) -> bool:
        """Whether winning accuracy back would give the first qualifying candidate, or a smaller file to pick."""
        if self.qualifying() or not self._candidates:
            return False
        return not self.within_budget() or any(map(self.goal.fast_enough, self.results()))

    def has_little_room(self) -> bool:
        return min((each.expected_drop for each in self.plain()), default=0) > self.goal.budget / 3

    def front(self) -> list[Candidate]:
        """The candidates that no other beats in both speed and distance, fastest first."""
        front: list[Candidate] = []
        for each in sorted(self.results(), key=lambda each: (-each.speedup, each.distance)):
            if not front or each.distance < front[-1].distance:
                front.append(each)
        return front

    def nearest(self) -> Candidate | None:
        """The candidate that misses the goal by least."""
        fast = [each for each in self.results() if self.goal.fast_enough(each)]
        if fast:
            return min(fast, key=lambda each: max(self.goal.binding_drop(each), each.expected_drop))
        return max(self.within_budget() or self.results(), key=lambda each: each.speedup, default=None)


def _is_ruined(candidate: Candidate) -> bool:
    """Distance levels off once a model has lost its answers, so such a model says nothing about milder changes."""
    return candidate.drop_interval[0] > 2 * candidate.distance
