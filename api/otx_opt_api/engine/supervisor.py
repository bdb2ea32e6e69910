"""Sees one job through: starts its process, passes on its progress, and restarts or stops it."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy.exc import SQLAlchemyError

from otx_opt.errors import first_line
from otx_opt_api.engine.heartbeat import DEAD_AFTER_SECONDS
from otx_opt_api.engine.order import Ending, Order, Update
from otx_opt_api.jobs import Jobs
from otx_opt_api.processes import child_command, child_environment
from otx_opt_api.schemas import State
from otx_opt_api.settings import Settings

T = TypeVar("T")
logger = logging.getLogger("otx_opt_api")
_REPORT_SECONDS = 0.5
# A worker that is cut off stops its job well before another may start it.
_CUT_OFF_SECONDS = DEAD_AFTER_SECONDS / 2
_DEATHS_PER_STEP = 3
_LONGEST_LINE = 2**24


class _Disowned(Exception):
    """The job was cancelled, or given to another worker."""


class Supervisor:
    def __init__(self, settings: Settings, jobs: Jobs, worker: str, job_id: str, turn: int) -> None:
        self._settings, self._jobs, self._job_id = settings, jobs, job_id
        self._claim = (job_id, turn, worker)
        self._unreported: list[Update] = []
        self._latest = Update()

    async def run(self) -> None:
        if not (order := await persistently(self._jobs.claim, *self._claim)):
            return
        logger.info("Job %s starts.", self._job_id)
        try:
            ending = await self._run_to_its_end(order)
        except _Disowned:
            return
        except Exception as error:  # a job must never be left running with nobody to end it
            logger.exception("Supervising job %s failed.", self._job_id)
            cause = getattr(error, "strerror", None) or first_line(error)
            ending = Ending(state=State.FAILED, exit_status=1, error=f"The worker could not run the job: {cause}.")
        await persistently(self._jobs.finish, *self._claim, ending)
        logger.info("Job %s ended as %s.", self._job_id, ending.state)

    async def _run_to_its_end(self, order: Order) -> Ending:
        deaths: Counter[str] = Counter()
        while True:
            self._latest = Update()
            status = await self._run_process(order)
            if ending := self._latest.ending:
                await persistently(self._report)
                return ending
            if status is None:
                news = "The job was stopped while the database was out of reach."
            else:
                step = self._latest.step or "Starting"
                deaths[step] += 1
                news = f"The job's process {_cause_of_death(status)} in the step '{step}'."
                if deaths[step] == _DEATHS_PER_STEP:
                    hint = " It probably ran out of memory." if status == -signal.SIGKILL else " Its log may say why."
                    error = f"{news} That happened {_DEATHS_PER_STEP} times.{hint}"
                    return Ending(state=State.FAILED, exit_status=1, error=error)
            self._unreported.append(Update(message=f"{news} It goes on from its last finished work."))
            await persistently(self._report)

    async def _run_process(self, order: Order) -> int | None:
        """Returns its exit status, or None if it had to be stopped because the database is out of reach."""
        folder = self._settings.job_folder(self._job_id)
        folder.mkdir(parents=True, exist_ok=True)
        with self._settings.log_file(self._job_id).open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *child_command("otx_opt_api.engine.job_process", str(self._settings.data_dir), self._job_id),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=child_environment(),
                process_group=0,
                limit=_LONGEST_LINE,
            )
        assert process.stdin and process.stdout
        reading = asyncio.create_task(self._read(process.stdout))
        try:
            process.stdin.write(order.model_dump_json().encode() + b"\n")
            reached_at = time.monotonic()
            while not (await asyncio.wait([reading], timeout=_REPORT_SECONDS))[0]:
                try:
                    await asyncio.wait_for(asyncio.to_thread(self._report), _CUT_OFF_SECONDS / 2)
                    reached_at = time.monotonic()
                except (SQLAlchemyError, TimeoutError):
                    if time.monotonic() - reached_at > _CUT_OFF_SECONDS:
                        return None
            reading.result()
            return 0 if self._latest.ending else await process.wait()
        finally:
            reading.cancel()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def _read(self, lines: asyncio.StreamReader) -> None:
        while not self._latest.ending and (line := await lines.readline()).endswith(b"\n"):
            self._latest = Update.model_validate_json(line)
            if not self._latest.ending:
                self._unreported.append(self._latest)

    def _report(self) -> None:
        """Of the updates within one step, only the newest is worth an event."""
        updates = self._unreported[:]
        following = [each.step for each in updates[1:]] + [""]
        news = [each for each, step in zip(updates, following, strict=False) if each.message or each.step != step]
        if not self._jobs.report_progress(*self._claim, news):
            raise _Disowned
        del self._unreported[: len(updates)]


async def persistently(call: Callable[..., T], *arguments: Any) -> T:
    """Waits for the database for as long as it takes."""
    while True:
        try:
            return await asyncio.to_thread(call, *arguments)
        except SQLAlchemyError:
            await asyncio.sleep(1)


def _cause_of_death(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
