"""A model may defeat any step of a search, and that must not cost a result in hand."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from otx_opt.errors import JobCancelled, first_line
from otx_opt.job.control import OutOfTime
from otx_opt.job.job import Job

logger = logging.getLogger("otx_opt")


@contextmanager
def keeping_the_result(job: Job, sought: str) -> Iterator[None]:
    try:
        yield
    except (OutOfTime, JobCancelled, OSError):
        raise
    except Exception as error:
        if not job.gate.standings.best():
            raise
        logger.debug("The search failed.", exc_info=True)
        job.control.note(f"The search for {sought} ended early. {type(error).__name__}: {first_line(error)}")
