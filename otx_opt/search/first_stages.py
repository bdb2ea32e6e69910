"""Decides which borrowed backbones to try as first stages, at which sizes, and which to train."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otx_opt.entities.report import Candidate
from otx_opt.gate.standings import Standings
from otx_opt.search.cascade_planner import LEAST_GAIN, CascadePlanner
from otx_opt.task.cascading import Backbone

_IDLE_ROUNDS = 2
# The time that goes to later stages, over the first stage's own. Outside this range, another size should do better.
_BALANCE = (0.4, 1.2)


@dataclass(frozen=True)
class Borrowing:
    """A candidate to make."""

    backbone: Backbone
    side: int
    rounds: int = 0
    parent: str | None = None

    @property
    def name(self) -> str:
        trained = f"-trained{self.rounds if self.rounds > 1 else ''}" if self.rounds else ""
        return f"{self.backbone.label}-{self.side}{trained}"


class FirstStages:
    """Whoever takes a step enters its candidate in `standings`, if it could be made, before asking for the next."""

    def __init__(self, standings: Standings, planner: CascadePlanner) -> None:
        self._standings, self._planner = standings, planner
        self._taken: list[Borrowing] = []

    def fitting_steps(self, backbones: Sequence[Backbone]) -> Iterator[Borrowing]:
        """Each backbone once, and then the best at other sizes for as long as that helps."""
        for backbone in backbones:
            yield from self._take(Borrowing(backbone, backbone.first_side))
        while (best := self._best(self._taken)) and (step := self._untried_neighbour(best)):
            yield from self._take(step)
            if step not in self._taken:
                return

    def training_steps(self) -> Iterator[Borrowing]:
        """Each round goes on from the last, until two in a row have gained nothing."""
        last, idle = self._best([each for each in self._taken if each.backbone.learning_rate]), 0
        while last and idle < _IDLE_ROUNDS:
            before = min(map(self._cascade_ms, self._taken))
            # Training itself shifts the balance towards a smaller size.
            side = self._balanced_side(last) if last.rounds else last.side
            yield from self._take(step := Borrowing(last.backbone, side, last.rounds + 1, last.name))
            if step not in self._taken:
                return
            last, idle = step, 0 if LEAST_GAIN * self._cascade_ms(step) < before else idle + 1

    def _take(self, step: Borrowing) -> Iterator[Borrowing]:
        yield step
        if step.name in self._standings:
            self._taken.append(step)

    def _best(self, steps: Sequence[Borrowing]) -> Borrowing | None:
        return min(steps, key=self._cascade_ms, default=None)

    def _cascade_ms(self, step: Borrowing) -> float:
        """Of the best cascade that begins with it. Those that no threshold passes rank last, by their distance."""
        candidate: Candidate = self._standings[step.name]
        if plan := self._planner.fastest_from(candidate):
            return plan.latency_ms
        return candidate.latency_ms * candidate.speedup * (1 + candidate.distance)

    def _balanced_side(self, step: Borrowing) -> int:
        later = self._cascade_ms(step) / self._standings[step.name].latency_ms - 1
        place = step.backbone.sides.index(step.side) + (later > _BALANCE[1]) - (later < _BALANCE[0])
        return step.backbone.sides[min(max(place, 0), len(step.backbone.sides) - 1)]

    def _untried_neighbour(self, best: Borrowing) -> Borrowing | None:
        """Of any borrowed stage in the cascade that begins with `best`."""
        plan = self._planner.fastest_from(self._standings[best.name])
        names = [each.candidate for each in plan.stages] if plan else [best.name]
        for stage in (each for each in self._taken if each.name in names):
            place, sides = stage.backbone.sides.index(stage.side), stage.backbone.sides
            for side in sides[max(place - 1, 0) : place + 2]:
                if (step := Borrowing(stage.backbone, side)) not in self._taken:
                    return step
        return None
