"""One job's process. Its order comes on standard input, updates leave on standard output, and the rest is its log."""

import faulthandler
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

import otx_opt
from otx_opt.data.unlabelled import read_unlabelled
from otx_opt.entities.report import StandingsSoFar
from otx_opt.entrypoints.making import work_folder
from otx_opt.files import atomic_path, remove_half_written
from otx_opt_api.engine.inputs import model_in, names_in, open_data
from otx_opt_api.engine.order import Ending, Order, Update
from otx_opt_api.processes import give_way
from otx_opt_api.schemas import State
from otx_opt_api.settings import Settings
from otx_opt_api.wording import in_users_words

_UPDATE_SECONDS = 0.25
# A failed write frees what it had written, so a full disk may show a little room afterwards.
_NEARLY_FULL_BYTES = 200 * 10**6


class _Reporter(logging.Handler):
    def __init__(self, channel: TextIO, names: dict[Path, str]) -> None:
        super().__init__()
        self._channel, self.reword = channel, partial(in_users_words, names=names)
        self._update, self._sent_at = Update(), 0.0

    def update_progress(self, percent: float, score: float | None = None) -> None:
        self._update.progress = percent

    def update_step(self, name: str, done: int, total: int) -> None:
        name = self.reword(name)
        is_new = name != self._update.step
        self._update.step, self._update.done, self._update.total = name, done, total
        if is_new or time.monotonic() - self._sent_at > _UPDATE_SECONDS:
            self._send()
        if is_new:  # after sending, so that a death is never blamed on an earlier step than the log's last
            _log(name)

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        message = self.reword(prefix + record.getMessage())
        _log(message)
        self._send(message=message)

    def finish(self, ending: Ending) -> None:
        ending.error = ending.error and self.reword(ending.error)
        _log(f"Ended as {ending.state}. {ending.error or ''}")
        self._send(ending=ending)

    def _send(self, **extra: Any) -> None:
        print(self._update.model_copy(update=extra).model_dump_json(), file=self._channel, flush=True)
        self._sent_at = time.monotonic()


def _work(order: Order, settings: Settings, job_id: str, reporter: _Reporter) -> None:
    started, root, out = time.monotonic(), settings.data_dir, settings.result_folder(job_id)
    if order.pick:
        reporter.update_step(f"Picking {order.pick.candidate}", 0, 0)
        otx_opt.pick(root / str(order.model_path), **order.pick.model_dump(), out=out)
        return

    def save_standings(standings: StandingsSoFar) -> None:
        with atomic_path(settings.standings_file(job_id)) as staging:
            staging.write_bytes(standings.model_dump_json().encode())

    data = open_data(order, root, settings.job_folder(job_id))
    parameters = otx_opt.OptimizationParameters(
        resume=True,
        update_progress=reporter.update_progress,
        update_step=reporter.update_step,
        started_at=started,
        confined=True,
        subject=order.subject,
        reword=reporter.reword,
    )
    if order.export:
        given = data["data"] or read_unlabelled(data["unlabelled"], data["labels"])
        otx_opt.export(root / str(order.model_path), out, given, parameters=parameters, **order.export)
    else:
        parameters.update_standings = save_standings
        own = {"task": order.task, "options": order.options, "post_training_only": order.post_training_only}
        otx_opt.optimize(**model_in(order, root), **data, **own, out=out, parameters=parameters)  # type: ignore[arg-type]


def _run(order: Order, settings: Settings, job_id: str, reporter: _Reporter) -> Ending:
    result = settings.result_folder(job_id)
    try:
        if not result.exists():  # else an earlier process finished, and died before it could say so
            _work(order, settings, job_id, reporter)
    except otx_opt.BudgetNotMet as error:
        if not result.exists():
            return Ending(state=State.NOT_MET, exit_status=error.exit_status, error=str(error))
    except Exception as error:
        return _failure(error, result)
    shutil.rmtree(work_folder(result), ignore_errors=True)
    remove_half_written(result.parent, settings.standings_file(job_id).name)
    if order.export:
        return Ending(
            state=State.SUCCEEDED, exit_status=0, drop=json.loads((result / "export.json").read_bytes())["drop"]
        )
    report = otx_opt.Report.model_validate_json((result / "report.json").read_bytes())
    figures = report.model_dump(include={"speedup", "drop"})
    if report.verdict == "accepted":
        return Ending(state=State.SUCCEEDED, exit_status=0, **figures)
    return Ending(state=State.NOT_MET, exit_status=otx_opt.BudgetNotMet.exit_status, error=report.reason, **figures)


def _failure(error: Exception, result: Path) -> Ending:
    status, cause = 1, f"{type(error).__name__}: {otx_opt.first_line(error)}"
    if isinstance(error, otx_opt.OtxOptError):
        status, cause = error.exit_status, str(error)
    else:
        _log("".join(traceback.format_exception(error)))
    # The libraries report both of these in many ways, few of them clear.
    if isinstance(error, MemoryError) or any(sign in cause for sign in ("allocate", "bad_alloc")):
        status, cause = 1, f"The job ran out of memory. {cause}"
    elif (
        free := shutil.disk_usage(result.parent).free
    ) < _NEARLY_FULL_BYTES and status != otx_opt.InputError.exit_status:
        shutil.rmtree(work_folder(result), ignore_errors=True)  # so that the service and other jobs can go on
        cause = f"The server's disk is full ({free // 10**6} MB free), so the job's work was deleted. {cause}"
    return Ending(state=State.FAILED, exit_status=status, error=cause)


def _log(text: str) -> None:
    with suppress(OSError):  # a full disk must not hide the ending
        os.write(sys.stderr.fileno(), f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode())


def _end_with_the_worker() -> None:
    """Standard input closes however the worker dies."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    give_way()
    faulthandler.enable()
    settings, job_id = Settings(Path(sys.argv[1])), sys.argv[2]
    order = Order.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    # Whatever a library prints goes to the log, not into the updates.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    reporter = _Reporter(channel, names_in(order, settings.data_dir, settings.job_folder(job_id)))
    logger = logging.getLogger("otx_opt")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(reporter)
    with FileLock(settings.job_lock(job_id)):
        reporter.finish(_run(order, settings, job_id, reporter))


if __name__ == "__main__":
    main()
