"""Jobs and their events. Every change of a job's state is made here."""

import hashlib
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from filelock import FileLock, Timeout
from starlette.exceptions import HTTPException

from otx_opt.entities.report import Report
from otx_opt.report.outcome import out_of_time, outcome_of
from otx_opt_api.database import alone, events, jobs, keep_reserve, now, page, uploads
from otx_opt_api.engine.order import Ending, Order, Update
from otx_opt_api.schemas import ID_PATTERN, UNFINISHED, WITH_FILES, Event, Job, JobFacts, JobSummary, Page, State
from otx_opt_api.settings import Settings

# DBOS finds a started job's code by these, so they never change.
APPLICATION, APPLICATION_VERSION, WORKFLOW = "otx-opt", "1", "run_job"
_SUMMARY = [column for column in jobs.c if column.name not in ("request", "order")]
_EVENTS_AT_ONCE = 500


def queue_name(worker_label: str | None) -> str:
    return f"jobs-for-{worker_label}" if worker_label else "jobs"


def uses(input_id: Any) -> sa.ColumnElement[bool]:
    """The condition for a job to name an upload or an earlier job."""
    columns = (jobs.c.model, jobs.c.weights, jobs.c.dataset, jobs.c.request["unlabelled"].as_string())
    return sa.or_(*(column == input_id for column in columns))


def refuse_if_needed(connection: sa.Connection, input_id: str) -> None:
    if user := connection.scalar(sa.select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED), uses(input_id)).limit(1)):
        raise HTTPException(409, f"Job {user} still needs this. Wait for that job, or cancel it.")


class Jobs:
    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self._settings, self._engine = settings, engine
        self._queue = DBOSClient(
            system_database_engine=engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def repeated(self, idempotency_key: str | None, request: dict[str, Any]) -> Job | None:
        """The job that this same request made before."""
        with self._engine.connect() as connection:
            return self._repeated(connection, idempotency_key, request)

    def submit(self, request: dict[str, Any], order: Order, facts: JobFacts, idempotency_key: str | None = None) -> Job:
        """A job that picks or exports keeps its parent's request, and needs that parent in place of the weights."""
        inputs = {key: request.get(key) for key in ("model", "weights", "dataset")}
        if facts.parent:
            inputs = {"model": facts.parent, "weights": None, "dataset": "" if order.pick else inputs["dataset"]}
        with alone(self._engine) as connection:
            if earlier := self._repeated(connection, idempotency_key, request):
                return earlier
            values = inputs | {
                "id": uuid.uuid4().hex,
                "idempotency_key": _digest(idempotency_key) if idempotency_key else None,
                "request": request,
                "order": order.model_dump(),
                "facts": facts.model_dump(),
                "task": order.task,
                "queue": queue_name(request.get("worker_label")),
            }
            self._check_admission(connection, values)
            new = jobs.insert().values(**values, turn=1, state=State.QUEUED, created_at=now())
            return self._described(self._enqueue(connection, connection.execute(new.returning(jobs)).one()))

    def order_of(self, job_id: str) -> Order:
        with self._engine.connect() as connection:
            return Order(**_row(connection, job_id).order)

    def exports_of(self, job_id: str) -> list[tuple[JobSummary, Order]]:
        with self._engine.connect() as connection:
            rows = connection.execute(sa.select(jobs).filter_by(model=job_id).order_by(jobs.c.number))
            return [(JobSummary(**_fields(row)), Order(**row.order)) for row in rows if row.order.get("export")]

    def find(self, job_id: str) -> JobSummary | None:
        if not re.fullmatch(ID_PATTERN, job_id):
            return None
        with self._engine.connect() as connection:
            row = connection.execute(sa.select(*_SUMMARY).where(jobs.c.id == job_id)).first()
        return JobSummary(**_fields(row)) if row else None

    def get(self, job_id: str) -> Job:
        with self._engine.connect() as connection:
            return self._described(_row(connection, job_id))

    def page(self, state: State | None, limit: int, cursor: int | None) -> Page[JobSummary]:
        query = sa.select(*_SUMMARY)
        rows, following = page(self._engine, query.where(jobs.c.state == state) if state else query, limit, cursor)
        return Page(items=[JobSummary(**_fields(row)) for row in rows], next_cursor=following)

    def counts(self) -> dict[State, int]:
        with self._engine.connect() as connection:
            rows = connection.execute(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state))
            return dict.fromkeys(State, 0) | {State(state): count for state, count in rows}

    def events_after(self, job_id: str, last_id: int) -> list[Event]:
        query = sa.select(events).where(events.c.job == job_id, events.c.number > last_id)
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(events.c.number).limit(_EVENTS_AT_ONCE))
            return [Event(id=row.number, **row.content) for row in rows]

    def cancel(self, job_id: str) -> Job:
        with self._engine.begin() as connection:
            ending = {"state": State.CANCELLED, "exit_status": 130, "finished_at": now()} | _stopped()
            _change(connection, [jobs.c.id == _row(connection, job_id).id, jobs.c.state.in_(UNFINISHED)], ending)
            row = _row(connection, job_id)
        if row.state != State.CANCELLED:
            raise HTTPException(409, f"The job has already ended as {row.state}.")
        # Its supervisor sees that, and stops. A workflow that is still in the queue finds its turn void.
        return self._described(row)

    def resume(self, job_id: str) -> Job:
        with alone(self._engine) as connection:
            row = _row(connection, job_id)
            if row.state not in (State.CANCELLED, State.FAILED):
                raise HTTPException(409, f"Only a cancelled or failed job can be resumed. This one is {row.state}.")
            self._check_admission(connection, row._asdict())
            self._requeue(connection, [jobs.c.id == job_id])
            return self._described(_row(connection, job_id))

    def delete(self, job_id: str) -> None:
        with alone(self._engine) as connection:
            row = _row(connection, job_id)
            if row.state in UNFINISHED:
                raise HTTPException(409, f"The job is {row.state}. Cancel it first.")
            refuse_if_needed(connection, job_id)
            connection.execute(events.delete().where(events.c.job == job_id))
            connection.execute(jobs.delete().where(jobs.c.id == job_id))
        # A job that was only just cancelled may still be writing.
        with suppress(Timeout), FileLock(self._settings.job_lock(job_id), timeout=10):
            pass
        shutil.rmtree(self._settings.job_folder(job_id), ignore_errors=True)
        keep_reserve(self._settings)
        self._queue.delete_workflows([_workflow_id(job_id, turn + 1) for turn in range(row.turn)])

    def claim(self, job_id: str, turn: int, worker: str) -> Order | None:
        """None if this turn is void."""
        with self._engine.begin() as connection:
            start = {"state": State.RUNNING, "worker": worker, "started_at": sa.func.coalesce(jobs.c.started_at, now())}
            rows = _change(connection, _in_turn(job_id, turn), start | {"running_since": time.time()})
            return Order(**rows[0].order) if rows else None

    def report_progress(self, job_id: str, turn: int, worker: str, updates: Sequence[Update]) -> bool:
        """Says whether the job is still this worker's to run."""
        owned = [*_in_turn(job_id, turn), jobs.c.worker == worker]
        with self._engine.begin() as connection:
            for update in updates:
                progress = sa.case((jobs.c.progress > update.progress, jobs.c.progress), else_=update.progress)
                content = update.model_dump(include={"done", "total", "message"})
                kind = "message" if update.message else "progress"
                _change(connection, owned, {"progress": progress, "step": update.step}, content | {"kind": kind})
            return connection.scalar(sa.select(jobs.c.id).where(*owned)) is not None

    def finish(self, job_id: str, turn: int, worker: str, ending: Ending) -> None:
        values = ending.model_dump() | {"finished_at": now()} | _stopped()
        values |= {"progress": 100} if ending.state in WITH_FILES else {}
        with self._engine.begin() as connection:
            _change(connection, [*_in_turn(job_id, turn), jobs.c.worker == worker], values, {"message": ending.error})

    def hand_back(self, job_id: str, turn: int) -> None:
        with self._engine.begin() as connection:
            self._requeue(connection, _in_turn(job_id, turn))

    def take_from(self, worker: str) -> None:
        with self._engine.begin() as connection:
            self._requeue(connection, [jobs.c.worker == worker, jobs.c.state == State.RUNNING])

    def _repeated(self, connection: sa.Connection, key: str | None, request: dict[str, Any]) -> Job | None:
        row = connection.execute(sa.select(jobs).filter_by(idempotency_key=_digest(key))).first() if key else None
        if row and row.request != request:
            raise HTTPException(422, f"This Idempotency-Key was used for another request, which made job {row.id}.")
        return self._described(row) if row else None

    def _check_admission(self, connection: sa.Connection, job: dict[str, Any]) -> None:
        for key in ("model", "weights", "dataset"):
            if re.fullmatch(ID_PATTERN, job[key] or ""):
                stored = sa.union(*(sa.select(table.c.id).where(table.c.id == job[key]) for table in (uploads, jobs)))
                if not connection.scalar(stored):
                    raise HTTPException(409, f"The job needs the {key} {job[key]}, which has been deleted.")
        waiting = connection.execute(sa.select(sa.func.count()).where(jobs.c.state == State.QUEUED)).scalar_one()
        if waiting >= (most := self._settings.limits.queued_jobs):
            raise HTTPException(429, f"The queue is at its limit of {most} jobs (queued_jobs).", {"Retry-After": "60"})

    def _requeue(self, connection: sa.Connection, where: Sequence[Any]) -> None:
        cleared = dict.fromkeys(("worker", "error", "exit_status", "finished_at")) | _stopped()
        again = jobs.update().where(*where).values(**cleared, state=State.QUEUED, turn=jobs.c.turn + 1)
        for row in connection.execute(again.returning(jobs)).all():
            self._enqueue(connection, row)

    def _enqueue(self, connection: sa.Connection, row: sa.Row) -> sa.Row:
        _record(connection, row, {})
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "workflow_id": _workflow_id(row.id, row.turn),
            "queue_name": row.queue,
            "app_version": APPLICATION_VERSION,
            # DBOS's own order may go by whole seconds. Picking and exporting take moments, and go first.
            "priority": 1 if row.facts["parent"] else row.number,
        }
        self._queue.enqueue_in_transaction(connection, options, row.id, row.turn)
        return row

    def _described(self, row: sa.Row) -> Job:
        job = Job(**_fields(row))
        if job.state in WITH_FILES and (file := self._settings.result_folder(job.id) / "report.json").exists():
            job.report = Report.model_validate_json(file.read_bytes())
            job.outcome = outcome_of(job.report)
        elif job.state == State.NOT_MET and job.kind == "optimize":
            job.outcome = out_of_time(job.error or "", job.seconds)
        return job


def _fields(row: sa.Row) -> dict[str, Any]:
    seconds = (row.seconds or 0) + (max(time.time() - row.running_since, 0) if row.running_since else 0)
    return row._asdict() | row.facts | {"seconds": seconds}


def _stopped() -> dict[str, Any]:
    """The values of a job that no longer runs."""
    turn = sa.func.coalesce(time.time() - jobs.c.running_since, 0)
    return {"step": None, "running_since": None, "seconds": sa.func.coalesce(jobs.c.seconds, 0) + turn}


def _row(connection: sa.Connection, job_id: str) -> sa.Row:
    row = re.fullmatch(ID_PATTERN, job_id) and connection.execute(sa.select(jobs).where(jobs.c.id == job_id)).first()
    if not row:
        raise HTTPException(404, "There is no job with this id.")
    return row


def _in_turn(job_id: str, turn: int) -> list[Any]:
    return [jobs.c.id == job_id, jobs.c.turn == turn, jobs.c.state.in_(UNFINISHED)]


def _change(
    connection: sa.Connection, where: Sequence[Any], values: dict[str, Any], event: dict[str, Any] | None = None
) -> Sequence[sa.Row]:
    """The update locks the job's row, so its events are numbered in the order that they become visible."""
    rows = connection.execute(jobs.update().where(*where).values(values).returning(jobs)).all()
    for row in rows:
        _record(connection, row, event or {})
    return rows


def _record(connection: sa.Connection, row: sa.Row, event: dict[str, Any]) -> None:
    content = {"kind": "state", "state": row.state, "progress": row.progress, "step": row.step} | event
    connection.execute(events.insert().values(job=row.id, content=content))


def _workflow_id(job_id: str, turn: int) -> str:
    return f"{job_id}-{turn}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
