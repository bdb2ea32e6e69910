"""The token and the size limits. They are checked here because FastAPI reads a body before any dependency runs."""

import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from sqlalchemy.exc import SQLAlchemyError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otx_opt.errors import InputError
from otx_opt.files import atomic_path
from otx_opt_api.problems import no_database, problem_response
from otx_opt_api.schemas import OPERATOR
from otx_opt_api.settings import Limits
from otx_opt_api.tokens import Tokens

DOCS_ASSETS, WEB_PAGE = "/static", "/page"
_OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json")
_UPLOAD_PATHS = ("/v1/datasets", "/v1/weights")


def operators_token(data_dir: Path) -> str:
    if token := os.environ.get("OTX_OPT_TOKEN", "").strip():
        return token
    file = data_dir / "token"
    with FileLock(data_dir / "setup.lock"):
        if not file.exists():
            with atomic_path(file) as staging:
                staging.touch(mode=0o600)
                staging.write_text(secrets.token_urlsafe(32))
            print(f"New token: {file.read_text()}", file=sys.stderr)
    if not (token := file.read_text().strip()):
        raise InputError(f"{file} is empty. Delete it to get a new token.")
    print(f"The token is kept in {file}.", file=sys.stderr)
    return token


class Guard:
    def __init__(self, app: ASGIApp, operators: Sequence[str], named: Tokens, limits: Limits) -> None:
        self._app, self._operators, self._named, self._limits = (
            app,
            [each.encode() for each in operators],
            named,
            limits,
        )

    async def _owner(self, headers: Headers) -> str | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (offered := given.strip().encode("latin-1")):
            return None
        if any(secrets.compare_digest(offered, token) for token in self._operators):
            return OPERATOR
        return await run_in_threadpool(self._named.owner_of, offered)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        if path not in _OPEN_PATHS and not path.startswith((f"{DOCS_ASSETS}/", f"{WEB_PAGE}/")):
            try:
                owner = scope.setdefault("state", {})["owner"] = await self._owner(headers)
            except SQLAlchemyError:
                return await no_database()(scope, receive, send)
            if not owner:
                advice = "The token is missing, wrong or revoked. Send the header 'Authorization: Bearer TOKEN'."
                return await problem_response(401, advice, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)

        name = "image_bytes" if path.endswith("/predictions") else "json_bytes"
        name = "upload_bytes" if path in _UPLOAD_PATHS else name
        room = getattr(self._limits, name)
        too_large = f"The request is larger than the limit of {room:,} bytes ({name})."
        if int(headers.get("content-length", 0)) > room:
            return await problem_response(413, too_large)(scope, receive, send)

        async def counted() -> Message:
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room < 0:
                raise HTTPException(413, too_large)
            return message

        return await self._app(scope, counted, send)
