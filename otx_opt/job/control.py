"""A running job's clock, cancellation, progress and notes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from otx_opt.entities.environment import OptimizationParameters
from otx_opt.errors import JobCancelled

T = TypeVar("T")
logger = logging.getLogger("otx_opt")


class OutOfTime(Exception):
    """Ends the search. The job then concludes with the candidates that it has."""


class Control:
    """Long loops go through `step` or `track`, which report progress and raise on a cancel or at the time limit."""

    def __init__(
        self, parameters: OptimizationParameters, time_limit: float | None, cancelled: threading.Event
    ) -> None:
        self._parameters = parameters
        self.update_standings = parameters.update_standings
        self.log_step: Callable[[Mapping[str, float], int], None] = lambda values, step: None
        """Takes the figures of a training step, for a tracker that records the whole job."""
        self._cancelled = cancelled
        self._started = parameters.started_at or time.monotonic()
        self._progress, self._crept = -1.0, (0.0, 0.0)
        self.time_limit = time_limit or math.inf
        self.enforces_limit = True
        """False for work that must not be cut short, such as writing the result."""
        self.judging_seconds = self.baseline_seconds = 0.0
        """What the last candidate and the original took to score, for planning."""
        self.reserve = 0.0
        """Seconds kept back for concluding the job."""
        self.timing_reserve = 0.0
        """And for timing its candidates again, which grows with their number."""
        self.span = (0.0, 100.0)
        """The stretch of overall progress that the current stage fills."""
        self.notes: list[str] = []
        self.key_notes: list[str] = []

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @elapsed.setter
    def elapsed(self, seconds: float) -> None:
        self._started = time.monotonic() - seconds

    @property
    def remaining(self) -> float:
        return self.time_limit - self.reserve - self.timing_reserve - self.elapsed if self.enforces_limit else math.inf

    def check(self, needed: float = 0) -> None:
        """Raises if the job is cancelled, or has less than `needed` seconds left."""
        if self._cancelled.is_set():
            raise JobCancelled("The job was cancelled.")
        if self.remaining < needed:
            raise OutOfTime

    def step(self, name: str, done: int = 0, total: int = 0) -> None:
        self._parameters.update_step(name, done, total)
        self._creep()
        self.check()

    def _creep(self) -> None:
        """A stage may not know how far it is. The job ends by its time limit, so progress goes at least that fast."""
        now, (since, percent) = self.elapsed, self._crept
        if self._progress >= 10 and now - since >= 1:
            percent = max(percent, self._progress)
            percent += (99 - percent) * (now - since) / max(self.time_limit - since, now - since)
            self._crept = now, percent
            self.progress(round(percent, 1))

    def track(self, name: str, items: Iterable[T], total: int) -> Iterator[T]:
        for done, item in enumerate(items):
            self.step(name, done, total)
            yield item

    def progress(self, percent: float) -> None:
        if percent > self._progress:
            self._progress = percent
            self._parameters.update_progress(percent)

    def stage_progress(self, fraction: float) -> None:
        start, end = self.span
        self.progress(round(start + (end - start) * min(fraction, 1), 1))

    def note(self, text: str, *, key: bool = False) -> None:
        """Something that the user should know, said now and again in the report. A `key` note is in the summary too."""
        if (text := self._parameters.reword(text)) not in self.notes:
            self.notes.append(text)
            self.key_notes += [text] * key
            logger.warning(text)
