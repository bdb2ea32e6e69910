"""Shows a running job on standard error: bars in a terminal, and plain lines in a log."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from otx_opt.entities.environment import OptimizationParameters
from otx_opt.entities.run_config import RunConfig
from otx_opt.errors import JobCancelled
from otx_opt.launch import is_main_process
from otx_opt.quiet import is_verbose


class _Display(logging.Handler):
    def __init__(self, console: Console, started: float) -> None:
        super().__init__()
        self._console, self._started = console, started
        self._step, self._step_started, self._done = "", started, 0
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(width=36, no_wrap=True)),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[time]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._whole = self.bars.add_task("Whole job", total=100, time="")
        self._current = self.bars.add_task("Starting", total=None, time="")

    def emit(self, record: logging.LogRecord) -> None:
        note = record.levelno >= logging.WARNING
        self._say(f"{'Note: ' if note else ''}{record.getMessage()}", "yellow" if note else "")

    def update_progress(self, percent: float, score: float | None = None) -> None:
        self.bars.update(self._whole, completed=percent)

    def update_step(self, name: str, done: int, total: int) -> None:
        now = time.monotonic()
        if name != self._step or done < self._done:
            if name != self._step and not self._console.is_terminal:
                self._say(name)
            self._step, self._step_started = name, now
        self._done = done
        left = f"{_clock((now - self._step_started) / done * (total - done))} left" if done else ""
        self.bars.update(self._current, description=name, completed=done, total=total or 1, time=left)
        self.bars.update(self._whole, time=f"{_clock(now - self._started)} so far")

    def _say(self, text: str, style: str = "") -> None:
        line = f"[{_clock(time.monotonic() - self._started)}] {text}"
        self._console.print(line, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def showing_progress(*, resume: bool, started: float, loggers: Sequence[str] = ()) -> Iterator[OptimizationParameters]:
    display = _Display(Console(stderr=True, quiet=not is_main_process()), started)
    logger = logging.getLogger("otx_opt")
    logger.setLevel(logging.DEBUG if is_verbose() else logging.INFO)
    logger.propagate = False
    logger.addHandler(display)
    try:
        with display.bars:
            yield OptimizationParameters(
                resume=resume,
                update_progress=display.update_progress,
                update_step=display.update_step,
                started_at=started,
                run_config=RunConfig.parse({"loggers": loggers}, "--"),
            )
    except KeyboardInterrupt:
        raise JobCancelled("Stopped. The same command goes on from here.") from None
    finally:
        logger.removeHandler(display)


def _clock(seconds: float) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02d}"
