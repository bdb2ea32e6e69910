"""Shows that a worker lives, and frees the jobs of those that do not."""

import logging
import threading
import time
from contextlib import suppress

import sqlalchemy as sa
from dbos import DBOS

from otx_opt.errors import first_line
from otx_opt_api.database import now, workers
from otx_opt_api.jobs import Jobs

logger = logging.getLogger("otx_opt_api")
_BEAT_SECONDS = 2
DEAD_AFTER_SECONDS = 30


class Heartbeat(threading.Thread):
    def __init__(self, worker: str, engine: sa.Engine, jobs: Jobs) -> None:
        super().__init__(daemon=True)
        self._worker, self._engine, self._jobs = worker, engine, jobs
        self._stopping = threading.Event()
        self._unchanged_since: dict[tuple[str, str], float] = {}
        """By this worker's own clock, so machines need not agree on the time."""

    def beat(self) -> None:
        with self._engine.begin() as connection:
            beat = now()
            if not connection.execute(workers.update().filter_by(name=self._worker).values(heartbeat=beat)).rowcount:
                connection.execute(workers.insert().values(name=self._worker, heartbeat=beat))

    def run(self) -> None:
        while not self._stopping.wait(_BEAT_SECONDS):
            try:
                self.beat()
                self._watch_others()
            except Exception as error:  # this thread must outlast any trouble with the database
                logger.warning("The database is out of reach: %s", first_line(error))
                self._unchanged_since = {}  # the others could not beat either

    def sign_off(self) -> None:
        """Lets others have this worker's job at once. Its name stays watched, in case DBOS just gave it one."""
        self._stopping.set()
        with suppress(sa.exc.SQLAlchemyError):
            self._jobs.take_from(self._worker)

    def _watch_others(self) -> None:
        with self._engine.connect() as connection:
            seen = [(row.name, row.heartbeat) for row in connection.execute(sa.select(workers))]
        self._unchanged_since = {each: self._unchanged_since.get(each, time.monotonic()) for each in seen}
        for (name, beat), since in self._unchanged_since.items():
            if time.monotonic() - since > DEAD_AFTER_SECONDS:
                logger.warning("Worker %s has been silent for %d s. Its job goes back.", name, DEAD_AFTER_SECONDS)
                self._jobs.take_from(name)
                DBOS.recover_workflows([name])
                with self._engine.begin() as connection:
                    connection.execute(workers.delete().filter_by(name=name, heartbeat=beat))
