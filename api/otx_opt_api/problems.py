"""Every error leaves as problem+json."""

import errno
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as NoFreeConnection
from starlette.exceptions import HTTPException

from otx_opt.entities.schema import plain_reason
from otx_opt_api.schemas import PROBLEM_MEDIA_TYPE, FieldProblem, Invalid, Problem


def problem_response(
    status: int, detail: str, errors: Sequence[FieldProblem] = (), headers: Mapping[str, str] | None = None
) -> Response:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=list(errors))
    return Response(problem.model_dump_json(), status, headers, PROBLEM_MEDIA_TYPE)


def no_database() -> Response:
    return problem_response(503, "The database cannot be reached or written to.", headers={"Retry-After": "5"})


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def answer_errors_as_problems(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        errors = error.errors if isinstance(error, Invalid) else ()
        if isinstance(error.__cause__, OSError):  # FastAPI blames the request when it cannot store an upload
            return await failed(_, error.__cause__)
        return problem_response(error.status_code, error.detail, errors, error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        found = ((".".join(map(str, each["loc"][1:])) or each["loc"][0], each) for each in error.errors())
        errors = [
            FieldProblem(
                field="body", message=f"The body is not valid JSON: {each['ctx']['error']} at character {place}."
            )
            if each["type"] == "json_invalid"
            else FieldProblem(
                field=place,
                message=f"{place} is required." if each["type"] == "missing" else f"{place}: {plain_reason(each)}.",
            )
            for place, each in found
        ]
        return await refused(request, Invalid(errors))

    @app.exception_handler(OperationalError)
    @app.exception_handler(NoFreeConnection)
    async def cut_off(_: Request, __: Exception) -> Response:
        return no_database()

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return problem_response(507, "The server's disk is full. Delete uploads or jobs.")
        return problem_response(500, "The service failed. Its log has the cause.")
