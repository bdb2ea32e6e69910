"""Decides what the search tries next, from the candidates judged so far and nothing else."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

from otx_opt.entities.report import Candidate, SearchStep
from otx_opt.gate.estimate import Z_95
from otx_opt.gate.standings import Standings
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.search.cascade_planner import LEAST_GAIN, CascadePlanner
from otx_opt.search.forecast import Point, forecast

_FIRST_SPEEDUP = 1.4
_MOST_GAIN = 2.5
_BOLDER = 1.15
_MARGIN = 0.95
_LEAST_EXPECTED_GAIN = 0.004
# The factor by which distillation shortens a distance, until that is measured. Least squares leaves it little to do,
# except after a change of input size.
_SHRINKAGE, _SHRINKAGE_WHEN_RESIZED = 1.1, 1.3
# That factor varies widely with the model and the CPU's speed. These powers of it count as equally likely.
_SHRINKAGE_POWERS = (0.5, 1, 1.75)
_BEST_SHRINKAGE = 2
_LEAST_DISTILLATION_COST, _MOST_DISTILLATION_COST = 3, 8  # in cuts
_MOST_ROUNDS = 3
# Distillation trains on close crops, so it suits a zoomed input better than the first comparison shows.
_ZOOM_ALLOWANCE = 1.03
# Candidates are scored on the same images, so their sampling errors are correlated. This share is independent.
_INDEPENDENT_NOISE = 0.55
# The share of the images that a first stage must pass on grows with about this power of its distance.
_PASSING_POWER = 0.7


@dataclass(frozen=True)
class Step:
    """A candidate to make."""

    name: str
    parent: str | None
    size: tuple[int, int]
    how: SearchStep

    @property
    def same_structure(self) -> bool:
        """As its parent: it was only distilled, or only cropped closer."""
        return self.how.rounds > 0 or (self.how.zoomed and not self.how.level)


class Strategy:
    """Chooses the search's steps. It builds nothing, so recorded candidates can stand in for real ones.

    Whoever takes a step enters its candidate in `standings` before asking for the next.
    """

    def __init__(
        self,
        standings: Standings,
        start: Point,
        baseline_ms: float,
        start_name: str | None = None,
        cascades: CascadePlanner | None = None,
    ) -> None:
        """`start` is the model before any cut, and `start_name` its candidate if it has one.

        With `cascades`, a model far past the budget is still worth making, as a first stage.
        """
        self._start_name, self._cascades, self._baseline_ms = start_name, cascades, baseline_ms
        self._passing_on: dict[str, float] = {}
        self._standings, self._goal, self._start = standings, standings.goal, start
        self._needed_speedup = baseline_ms / self._goal.latency_target_ms if self._goal.latency_target_ms else None

    def size_steps(self, sizes: Sequence[tuple[int, int]], *, may_zoom: bool) -> Iterator[Step]:
        """Ever smaller inputs, each also with a closer crop if the model crops its images anyway."""
        for size in sizes:
            steps = [Step(name := f"size{size[0]}", self._start_name, size, SearchStep())]
            steps += [Step(f"{name}-zoomed", name, size, SearchStep(zoomed=True))] * may_zoom
            yield from steps
            closest = min((self._standings[step.name] for step in steps), key=lambda each: each.distance)
            if not self._wants_smaller_input(closest):
                return

    def pruning_steps(
        self, plans: Sequence[Plan], cuts_left: Callable[[], float], *, may_distil: bool
    ) -> Iterator[Step]:
        while cuts_left() > 1 and (move := self.next_move(plans, may_distil=may_distil, cuts_left=cuts_left())):
            yield self._cut(move) if isinstance(move, Point) else self._distillation(move)

    def cuts_in(self, seconds: float, judging_seconds: float) -> float:
        """How many more pruned candidates that time would make, going by the last."""
        making = [each.making_seconds for each, how in self.attempts() if not how.rounds]
        return seconds / max(sum(making[-1:]) + judging_seconds, 1e-3)

    def _cut(self, point: Point) -> Step:
        if not (resized := self.unpruned_at(point.size)):
            return Step(f"pruned{point.level}", self._start_name, point.size, SearchStep(level=point.level))
        parent, how = resized
        return Step(
            f"{parent.name}-pruned{point.level}",
            parent.name,
            point.size,
            SearchStep(level=point.level, zoomed=how.zoomed),
        )

    @staticmethod
    def _distillation(student: Candidate) -> Step:
        how = student.details.search or SearchStep()
        name = f"{student.name.partition('-distilled')[0]}-distilled{how.rounds + 1 if how.rounds else ''}"
        return Step(name, student.name, student.working_size, how.model_copy(update={"rounds": how.rounds + 1}))

    def attempts(self) -> list[tuple[Candidate, SearchStep]]:
        return [(each, each.details.search) for each in self._standings if each.details.search]

    def unpruned_at(self, size: tuple[int, int]) -> tuple[Candidate, SearchStep] | None:
        """The better framing of a smaller input."""
        found = [
            (each, how) for each, how in self.attempts() if each.working_size == size and not how.level + how.rounds
        ]
        return min(found, key=lambda pair: pair[0].distance / _ZOOM_ALLOWANCE ** pair[1].zoomed, default=None)

    def _wants_smaller_input(self, last: Candidate) -> bool:
        if self._needed_speedup and self._goal.fast_enough(last):
            return False
        # Each step down about doubles the distance, and takes a third off the time.
        return (
            1.5 * last.expected_drop <= self._goal.budget
            or self._cascade_gain(1.5 * last.speedup, 2 * last.distance) > 0
        )

    def next_move(self, plans: Sequence[Plan], *, may_distil: bool, cuts_left: float) -> Point | Candidate | None:
        """A setting to cut to, or a candidate to distil. `cuts_left` is the time that is left, counted in cuts."""
        measured = self._measured()
        if len(plans) > 1 and not any(point.level for point in measured):
            # The first cut gives the forecast its scale. It goes to the fastest size that has budget to spare.
            roomy = [point for point in measured if self._fits(point.size, 1.5 * point.distance)] or measured[:1]
            level = min(range(1, len(plans)), key=lambda level: abs(plans[level].speedup - _FIRST_SPEEDUP))
            return replace(max(roomy, key=lambda point: point.speedup), level=level)

        farthest = _MOST_GAIN * max(plans[point.level].speedup for point in measured)
        points = [point for point in forecast(plans, measured) if plans[point.level].speedup <= farthest]
        students = self._students(plans) if may_distil and cuts_left > 2 else []
        if self._needed_speedup:
            return self._toward_target(self._needed_speedup, points, students)

        # Distillation takes half of the time that is left, in which several other cuts could be tried.
        cost = min(max(cuts_left / 2, _LEAST_DISTILLATION_COST), _MOST_DISTILLATION_COST)
        moves: list[tuple[float, float, Point | Candidate]] = []
        for point in points:
            moves.append((self._expected_gain(point), 1, point))
            if may_distil and cuts_left > 4:
                shrinkage = self._shrinkage(point.size)
                gain = fmean(
                    self._expected_gain(replace(point, distance=point.distance / shrinkage**power))
                    for power in _SHRINKAGE_POWERS
                )
                moves.append((gain, 1 + cost, point))
        for student, shrinkage in students:
            gain = fmean(self._distilled_gain(student, shrinkage**power) for power in _SHRINKAGE_POWERS)
            moves.append((gain, cost, student))
        # Cost only sets the order. The time that is left has no other use, so a slow move is still taken.
        worthwhile = [(gain / cuts, move) for gain, cuts, move in moves if gain >= _LEAST_EXPECTED_GAIN]
        if worthwhile:
            return max(worthwhile, key=lambda pair: pair[0])[1]
        return self._bolder_than_the_best(points) or self._nearest_miss(students if cuts_left > cost else [])

    def _bolder_than_the_best(self, points: list[Point]) -> Point | None:
        """A forecast from cuts that all passed has not seen where the limit lies, so one must fail before the end."""
        best, cuts = self._standings.best(), [(each, how) for each, how in self.attempts() if how.level]
        if not best or not (passed := best.details.search) or not passed.level:
            return None
        if any(how.level > passed.level and each.working_size == best.working_size for each, how in cuts):
            return None
        same_size = [point for point in points if point.size == best.working_size]
        return next((point for point in same_size if point.speedup >= _BOLDER * best.speedup), None)

    def _nearest_miss(self, students: list[tuple[Candidate, float]]) -> Candidate | None:
        """What distillation gains is only assumed until one round has run, so the search does not end before that."""
        if any(how.rounds for _, how in self.attempts()):
            return None
        faster = [each for each, _ in students if each.speedup >= LEAST_GAIN * self._best_speedup()]
        misses = [each for each in faster if self._fits(each.working_size, each.distance / _BEST_SHRINKAGE)]
        return min(misses, key=lambda each: each.distance, default=None)

    def _distilled_gain(self, student: Candidate, shrinkage: float) -> float:
        """A student's distance is measured, and so is how far its drop lies from the likely one.

        That residual comes from the answers that it gets wrong, so distillation shrinks it along with the distance.
        """
        residual = self._goal.binding_drop(student) - self._likely_drop(student.working_size, student.distance)
        distilled = Point(student.working_size, 0, student.speedup, _MARGIN * student.distance / shrinkage)
        return self._expected_gain(distilled, residual / shrinkage**2, math.sqrt(1 - shrinkage**-4))

    def _toward_target(
        self, needed: float, points: list[Point], students: list[tuple[Candidate, float]]
    ) -> Point | Candidate | None:
        best, points = self._standings.best(), [point for point in points if self._fits(point.size, point.distance)]
        fast = [point for point in points if point.speedup >= LEAST_GAIN * needed]
        if closer := [point for point in fast if not best or point.distance < 0.9 * best.distance]:
            return min(closer, key=lambda point: point.distance)
        if best:
            return next((each for each, _ in students if each.name == best.name), None)
        if near := [
            each
            for each, shrinkage in students
            if each.speedup >= needed and self._fits(each.working_size, each.distance / shrinkage)
        ]:
            return min(near, key=lambda each: each.distance)
        reached = LEAST_GAIN * max(each.speedup for each in self._measured())
        return max((point for point in points if point.speedup > reached), key=lambda p: p.speedup, default=None)

    def _students(self, plans: Sequence[Plan]) -> list[tuple[Candidate, float]]:
        """Each with the factor that distillation should gain. A further round gains about half as much as the first."""
        taught = {each.parent for each, how in self.attempts() if how.rounds}

        def as_fast_as_due(student: Candidate, level: int) -> Candidate:
            """One slow timing must not hide a deeper cut. It gains at least half of what its plan has over a milder."""
            due = [
                each.speedup * math.sqrt(plans[level].speedup / plans[how.level].speedup)
                for each, how in self.attempts()
                if each.working_size == student.working_size and how.level <= level
            ]
            return student.model_copy(update={"speedup": max(due)})

        return [
            (as_fast_as_due(each, how.level), self._shrinkage(each.working_size) ** (0.5 if how.rounds else 1))
            for each, how in self.attempts()
            if each.name not in taught and how.rounds < _MOST_ROUNDS
        ]

    def _expected_gain(self, point: Point, residual: float = 0, newness: float = 1) -> float:
        """The expected gain in speed over the best candidate, as a share of it. `newness` scales the noise."""
        gain = point.speedup / self._best_speedup()
        if gain < LEAST_GAIN:
            return 0
        chance = self._chance(point.size, point.distance, residual, newness)
        return max((gain - 1) * chance, self._cascade_gain(point.speedup, point.distance))

    def _best_speedup(self) -> float:
        return best.speedup if (best := self._standings.best()) else 1

    def _chance(self, size: tuple[int, int], distance: float, residual: float, newness: float) -> float:
        """That a candidate at this distance passes the gate: by its distance, or else by labels alone."""
        known, budget = self._standings.alike(size), self._goal.budget
        errors = sum(((each.drop_interval[1] - each.drop) / Z_95) ** 2 for each in known)
        spread = math.sqrt(errors * distance / (sum(each.distance for each in known) + 1e-9))
        noise = _INDEPENDENT_NOISE * newness * spread + 1e-9
        if self._fits(size, distance):
            return NormalDist(self._likely_drop(size, distance) + residual, noise).cdf(budget)
        # Where the labels have passed a candidate that its distance would not, they may pass a bolder one too.
        promoted = [each for each in known if each.within_budget and not self._fits(size, each.distance)]
        if not (boldest := max(promoted, key=lambda each: each.distance, default=None)):
            return 0
        drop = boldest.drop + max(distance - boldest.distance, 0) / 2
        return NormalDist(drop + Z_95 * spread, noise).cdf(budget)

    def _cascade_gain(self, speedup: float, distance: float) -> float:
        """As a first stage. The time that goes to the last stage grows with the distance, as measured nearby."""
        known = [(each.distance, self._passed_on_ms(each)) for each, _ in self.attempts()] if self._cascades else []
        if not (known := [pair for pair in known if 0 < pair[1] < math.inf and pair[0] > 0]) or distance <= 0:
            return 0
        nearest = sorted(known, key=lambda pair: abs(math.log(pair[0] / distance)))[:3]
        passed_on = fmean(ms * (distance / own) ** _PASSING_POWER for own, ms in nearest)
        gain = 1 / (1 / speedup + passed_on / self._baseline_ms) / self._best_speedup()
        return gain - 1 if gain >= LEAST_GAIN else 0

    def _passed_on_ms(self, first: Candidate) -> float:
        if self._cascades and first.name not in self._passing_on:
            self._passing_on[first.name] = self._cascades.passed_on_ms(first)
        return self._passing_on[first.name]

    def _likely_drop(self, size: tuple[int, int], distance: float) -> float:
        """On the validation images. If close calls there fall the original's way, every candidate measures high."""
        doubt, known = self._goal.budget, self._standings.alike(size)
        measured = doubt + sum(map(self._goal.binding_drop, known))
        expected = doubt + sum(self._standings.expected_drop(size, each.distance) for each in known)
        return self._standings.expected_drop(size, distance) * measured / (expected + 1e-9)

    def _measured(self) -> list[Point]:
        return [self._start] + [
            Point(each.working_size, how.level, each.speedup, each.distance)
            for each, how in self.attempts()
            if not how.rounds and (how.level or (each, how) == self.unpruned_at(each.working_size))
        ]

    def _shrinkage(self, size: tuple[int, int]) -> float:
        resized = size != self._start.size
        gains = [
            self._standings[each.parent].distance / max(each.distance, 1e-9)
            for each, how in self.attempts()
            if how.rounds == 1 and each.parent and (each.working_size != self._start.size) == resized
        ]
        if not gains:
            return _SHRINKAGE_WHEN_RESIZED if resized else _SHRINKAGE
        return max(sum(gains) / len(gains), 1) ** 0.8  # the next has less time

    def _fits(self, size: tuple[int, int], distance: float) -> bool:
        return self._standings.expected_drop(size, distance) <= _MARGIN * self._goal.budget
