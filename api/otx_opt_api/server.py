"""Runs the API, a worker, or both."""

import logging
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta

from otx_opt.errors import InputError
from otx_opt_api.database import open_database
from otx_opt_api.engine.worker import Worker
from otx_opt_api.jobs import Jobs
from otx_opt_api.settings import Settings


def serve(settings: Settings, host: str, port: int, worker_labels: Sequence[str] | None) -> None:
    """Without `worker_labels`, even empty ones, no worker runs here."""
    import uvicorn

    from otx_opt_api.app import create_app
    from otx_opt_api.guard import operators_token
    from otx_opt_api.retention import sweep_in_background
    from otx_opt_api.service import Service

    _start_logging()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    service = Service(settings)
    tempfile.tempdir = str(settings.incoming)  # uploads are spooled there, since /tmp may be memory
    # The link may end up in a log, so it has a key of its own, which ends with this process.
    key = secrets.token_urlsafe(32)
    app = create_app(service, [operators_token(settings.data_dir), key])
    service.catalog.prepare_in_background()
    if settings.keep_days:
        sweep_in_background(service, timedelta(settings.keep_days))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    worker = nullcontext() if worker_labels is None else Worker(settings, service.engine, service.jobs, worker_labels)
    with suppress(KeyboardInterrupt), worker:
        address = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        url = f"http://{address}:{listener.getsockname()[1]}"
        print(f"Serving on {url}, with the API's manual at /docs.\nOpen {url}/#key={key}", file=sys.stderr)
        uvicorn.Server(config).run([listener])


def work(settings: Settings, labels: Sequence[str]) -> None:
    _start_logging()
    engine = open_database(settings)
    with suppress(KeyboardInterrupt), Worker(settings, engine, Jobs(settings, engine), labels):
        signal.pause()


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("otx_opt_api").addHandler(handler)
    logging.getLogger("otx_opt_api").setLevel(logging.INFO)
    logging.getLogger("dbos").setLevel(logging.WARNING)
