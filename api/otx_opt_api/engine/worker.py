"""Takes jobs from DBOS's queues, one at a time."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa
from dbos import DBOS, DBOSPortableJSONSerializer
from filelock import BaseFileLock, FileLock, Timeout

from otx_opt_api.database import database_url
from otx_opt_api.engine.heartbeat import Heartbeat
from otx_opt_api.engine.supervisor import Supervisor, persistently
from otx_opt_api.jobs import APPLICATION, APPLICATION_VERSION, WORKFLOW, Jobs, queue_name
from otx_opt_api.settings import Settings

logger = logging.getLogger("otx_opt_api")
_POLL_SECONDS = 0.25


class Worker:
    def __init__(self, settings: Settings, engine: sa.Engine, jobs: Jobs, labels: Sequence[str]) -> None:
        self._settings, self._jobs, self._labels = settings, jobs, labels
        self.name, self._name_lock = _free_name(settings.data_dir / "workers")
        self._heartbeat = Heartbeat(self.name, engine, jobs)
        self._busy = asyncio.Lock()

    def __enter__(self) -> None:
        DBOS(
            config={
                "name": APPLICATION,
                "application_version": APPLICATION_VERSION,
                "executor_id": self.name,
                "system_database_url": database_url(self._settings),
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": "WARNING",
            }
        )

        @DBOS.step(name="supervise", preemptible=True)
        async def supervise(job_id: str, turn: int) -> None:
            await self._take(job_id, turn)

        @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)
        async def run_job(job_id: str, turn: int) -> None:
            await supervise(job_id, turn)

        queues = [queue_name(label) for label in dict.fromkeys([None, *self._labels])]
        DBOS.listen_queues(queues)
        self._heartbeat.beat()  # before any job is taken, so that others know whose jobs to watch
        self._jobs.take_from(self.name)  # what it ran before a restart may need a label that it has no longer
        DBOS.launch()
        for queue in queues:
            DBOS.register_queue(queue, worker_concurrency=1, polling_interval_sec=_POLL_SECONDS)
        self._heartbeat.start()
        logger.info("Worker %s is ready. Labels: %s.", self.name, ", ".join(self._labels) or "none")

    def __exit__(self, *_: object) -> None:
        DBOS.destroy()
        self._heartbeat.sign_off()

    async def _take(self, job_id: str, turn: int) -> None:
        if self._busy.locked():
            # DBOS counts each label's queue apart. This job goes back for another worker, and waiting here
            # keeps the queue from offering it again until this one is free.
            await persistently(self._jobs.hand_back, job_id, turn)
            async with self._busy:
                return
        async with self._busy:
            await Supervisor(self._settings, self._jobs, self.name, job_id, turn).run()


def _free_name(folder: Path) -> tuple[str, BaseFileLock]:
    """Unique while the worker lives, and the same after a restart, so that it finds its own job at once."""
    numbers = itertools.count(1)
    while True:
        name = f"{socket.gethostname()}-{next(numbers)}"
        lock = FileLock(folder / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return name, lock
