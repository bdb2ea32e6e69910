"""The HTTP application."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic.json_schema import models_json_schema

from otx_opt_api.guard import DOCS_ASSETS, Guard
from otx_opt_api.problems import answer_errors_as_problems, documented
from otx_opt_api.routes import artifacts, jobs, monitoring, options, page, predictions, results, uploads
from otx_opt_api.schemas import Event, Problem
from otx_opt_api.service import Service


def create_app(service: Service, tokens: Sequence[str]) -> FastAPI:
    # The page's scripts are served from here, so that it works offline and no other site's code sees the token.
    app = FastAPIOffline(
        title="otx-opt",
        version=version("otx-opt"),
        description="Upload a dataset and weights, start a job, follow its events, and download the faster model.",
        static_url=DOCS_ASSETS,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    # `Guard` checks the token. This only tells the OpenAPI page about it.
    guarded = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))], responses=documented(401, 413, 422, 503))
    for routes in (uploads, jobs, results, artifacts, predictions, options):
        guarded.include_router(routes.router, prefix="/v1")
    guarded.include_router(monitoring.router)
    app.include_router(guarded)
    app.include_router(monitoring.public)
    app.include_router(page.router)
    app.add_middleware(Guard, operators=tokens, named=service.tokens, limits=service.settings.limits)
    app.add_middleware(monitoring.Timed)
    answer_errors_as_problems(app)
    _document_problems_and_events(app)
    return app


def _document_problems_and_events(app: FastAPI) -> None:
    """No route returns these as its own model, so FastAPI would leave them out."""
    generate = app.openapi

    @cache
    def openapi() -> dict[str, Any]:
        document = generate()
        models = [(Problem, "serialization"), (Event, "serialization")]
        _, extra = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
        document["components"]["schemas"] |= extra["$defs"]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
