"""The token and the size limits. They are checked here because FastAPI reads a body before any dependency runs."""

import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otx_opt.errors import InputError
from otx_opt.files import atomic_path
from otx_opt_api.problems import problem_response
from otx_opt_api.settings import Limits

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
    def __init__(self, app: ASGIApp, tokens: Sequence[str], limits: Limits) -> None:
        self._app, self._tokens, self._limits = app, [token.encode() for token in tokens], limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        offered = given.strip().encode("latin-1")
        known = scheme.lower() == "bearer" and any(secrets.compare_digest(offered, token) for token in self._tokens)
        if not (known or path in _OPEN_PATHS or path.startswith((f"{DOCS_ASSETS}/", f"{WEB_PAGE}/"))):
            advice = "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'."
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
