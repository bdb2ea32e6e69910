"""Deletes ended jobs and unused uploads, once the operator's period is over."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from starlette.exceptions import HTTPException

from otx_opt.errors import first_line
from otx_opt_api.database import jobs, uploads
from otx_opt_api.jobs import uses
from otx_opt_api.service import Service

logger = logging.getLogger("otx_opt_api")
_MOST_SECONDS_BETWEEN = 3600


def sweep_in_background(service: Service, period: timedelta) -> None:
    def keep_sweeping() -> None:
        while True:
            try:
                sweep(service, (datetime.now(UTC) - period).isoformat())
            except Exception as error:  # this thread must outlast any trouble with the database
                logger.warning("Old jobs could not be deleted: %s", first_line(error))
            time.sleep(min(max(period.total_seconds() / 4, 1), _MOST_SECONDS_BETWEEN))

    threading.Thread(target=keep_sweeping, daemon=True).start()


def sweep(service: Service, before: str) -> None:
    """An upload is unused if no job that is left names it. What an unfinished job needs is refused, and stays."""
    with service.engine.connect() as connection:
        ended = connection.scalars(sa.select(jobs.c.id).where(jobs.c.finished_at < before)).all()
    for job_id in ended:
        with suppress(HTTPException):
            service.jobs.delete(job_id)
            logger.info("Job %s has expired.", job_id)
    is_old = uploads.c.description["created_at"].as_string() < before
    with service.engine.connect() as connection:
        unused = connection.execute(sa.select(uploads).where(is_old, ~sa.exists().where(uses(uploads.c.id)))).all()
    for upload in unused:
        with suppress(HTTPException):
            service.uploads.delete(upload.kind, upload.id)
            logger.info("Upload %s has expired.", upload.id)
