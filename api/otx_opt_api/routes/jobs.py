"""Starting, following and ending jobs."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Body, Depends, Header, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import SkipValidation
from sqlalchemy.exc import OperationalError

from otx_opt.entities.report import StandingsSoFar
from otx_opt_api.intake.submission import order_for
from otx_opt_api.problems import documented
from otx_opt_api.routes.paging import DEFAULT_LIMIT, Cursor, Limit
from otx_opt_api.schemas import OPERATOR, UNFINISHED, Event, Job, JobRequest, JobSummary, Page, State
from otx_opt_api.service import Owner, Service, TheService

router = APIRouter(prefix="/jobs", tags=["jobs"])
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 5
# They wait for their rehearsals outside the threads that answer all other calls.
_SUBMISSIONS = anyio.CapacityLimiter(8)


def _job(service: TheService, job_id: str) -> Job:
    return service.jobs.get(job_id)


TheJob = Annotated[Job, Depends(_job)]


def require_model(job: Job) -> None:
    if job.state != State.SUCCEEDED or not job.report:
        raise HTTPException(
            409, f"The job is {'an export' if job.kind == 'export' else job.state}, so it has no model entity."
        )


def located(job: Job, response: Response) -> Job:
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.post("", status_code=202, responses=documented(400, 409, 429))
async def submit_job(
    service: TheService,
    owner: Owner,
    response: Response,
    # Checked by `order_for`, so that its problems of form and of meaning come in one answer.
    request: Annotated[JobRequest, SkipValidation, Body()],
    idempotency_key: Annotated[str | None, Header(description="A repeat returns the first request's job.")] = None,
) -> Job:
    """Checks a request, loads its model to see that all fits, and queues its job. A 422 names the fields at fault."""
    sent: Any = request
    key = idempotency_key if owner == OPERATOR or not idempotency_key else f"{owner}\n{idempotency_key}"

    def submit() -> Job:
        if earlier := service.jobs.repeated(key, sent):
            return earlier
        order, facts = order_for(sent, service)
        return service.jobs.submit(sent, order, facts.model_copy(update={"owner": owner}), key)

    return located(await anyio.to_thread.run_sync(submit, limiter=_SUBMISSIONS), response)


@router.get("")
def list_jobs(
    service: TheService, state: State | None = None, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Page[JobSummary]:
    return service.jobs.page(state, limit, cursor)


@router.get("/{job_id}", responses=documented(404))
async def get_job(job: TheJob) -> Job:
    return job


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def cancel_job(service: TheService, job_id: str) -> Job:
    """Ends a queued or running job. Its work so far is kept."""
    return service.jobs.cancel(job_id)


@router.post("/{job_id}/resume", status_code=202, responses=documented(404, 409, 429))
def resume_job(service: TheService, job_id: str) -> Job:
    """Queues a cancelled or failed job again. It goes on from its last candidate or checkpoint."""
    return service.jobs.resume(job_id)


@router.delete("/{job_id}", status_code=204, responses=documented(404, 409))
def delete_job(service: TheService, job_id: str) -> None:
    """Deletes a job that has ended, with its files."""
    service.jobs.delete(job_id)


@router.get("/{job_id}/logs", response_class=PlainTextResponse, responses=documented(404))
def get_log(service: TheService, job: TheJob) -> PlainTextResponse:
    file = service.settings.log_file(job.id)
    return PlainTextResponse(file.read_bytes() if file.exists() else b"")


@router.get("/{job_id}/standings", responses=documented(404))
def get_standings(service: TheService, job: TheJob) -> StandingsSoFar | None:
    """The candidates that are judged so far. Null until the original is scored."""
    file = service.settings.standings_file(job.id)
    return StandingsSoFar.model_validate_json(file.read_bytes()) if file.exists() else None


@router.get("/{job_id}/events", response_class=EventSourceResponse, responses=documented(404))
async def follow_events(
    service: TheService, job: TheJob, last_event_id: Annotated[int, Header(ge=0, lt=2**53)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events, from the job's start or after `Last-Event-ID`, until it has ended. Each holds an `Event`."""
    spoke_at = time.monotonic()
    while True:
        ended, events = await run_in_threadpool(_news, service, job.id, last_event_id)
        for event in events:
            yield ServerSentEvent(id=str(event.id), event=event.kind, data=event)
            last_event_id, spoke_at = event.id, time.monotonic()
        if not events:
            if ended:
                return
            if time.monotonic() - spoke_at > _QUIET_SECONDS:
                yield ServerSentEvent(comment="still here")
                spoke_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)


def _news(service: Service, job_id: str, last_id: int) -> tuple[bool, list[Event]]:
    """The state is read first, so that the events of a job that has ended are complete."""
    try:
        job = service.jobs.find(job_id)
        return job is None or job.state not in UNFINISHED, service.jobs.events_after(job_id, last_id)
    except OperationalError:  # the stream outlasts a restart of the database
        return False, []
