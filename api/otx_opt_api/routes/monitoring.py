"""Health and Prometheus metrics."""

import time
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otx_opt_api.database import workers
from otx_opt_api.engine.heartbeat import DEAD_AFTER_SECONDS
from otx_opt_api.problems import documented
from otx_opt_api.service import TheService

public = APIRouter(tags=["monitoring"], responses=documented(503))
router = APIRouter(tags=["monitoring"])
_JOBS = Gauge("otx_opt_jobs", "Jobs by state.", ["state"])
_WORKERS = Gauge("otx_opt_workers", f"Workers heard from in the last {DEAD_AFTER_SECONDS} seconds.")
_ANSWERS = Histogram("otx_opt_http_request_seconds", "Time until an answer begins.", ["call", "status"])


@public.get("/healthz")
def check_health(service: TheService) -> dict[str, str]:
    """Needs no token. Answers 503 while the database is out of reach."""
    with service.engine.connect() as connection:
        connection.execute(sa.select(1))
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(service: TheService) -> Response:
    for state, count in service.jobs.counts().items():
        _JOBS.labels(state).set(count)
    lately = (datetime.now(UTC) - timedelta(seconds=DEAD_AFTER_SECONDS)).isoformat()
    with service.engine.connect() as connection:
        _WORKERS.set(connection.execute(sa.select(sa.func.count()).where(workers.c.heartbeat > lately)).scalar_one())
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


class Timed:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                # By the route's name, since paths hold ids and would make a series each.
                call = getattr(scope.get("route"), "name", "none")
                _ANSWERS.labels(call, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)
