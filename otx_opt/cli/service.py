"""The commands that run the service."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from otx_opt.errors import InputError

if TYPE_CHECKING:
    from otx_opt_api.settings import Settings

DEFAULT_DATA_DIR = Path("otx-opt-data")
DataDir = Annotated[Path, Option(envvar="OTX_OPT_DATA_DIR", help="Uploads and results. All machines share it.")]
DatabaseUrl = Annotated[
    str | None, Option(envvar="OTX_OPT_DATABASE_URL", metavar="postgresql://...", show_default="SQLite in --data-dir")
]
WorkerLabels = Annotated[list[str] | None, Option("--label", help="Also take the jobs that ask for this label.")]


def serve(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    database_url: DatabaseUrl = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    worker: Annotated[bool, Option(help="Run jobs here too.")] = True,
    labels: WorkerLabels = None,
    allow_folder: Annotated[
        list[Path] | None, Option(exists=True, file_okay=False, help="Requests may name datasets and weights in it.")
    ] = None,
    limit: Annotated[list[str] | None, Option(metavar="NAME=NUMBER", help="Such as queued_jobs=50.")] = None,
) -> None:
    """Serve the web page and the REST API, with one worker."""
    from otx_opt_api import server

    settings = _settings(data_dir, database_url, allow_folder or [], limit or [])
    server.serve(settings, host, port, _checked(labels or []) if worker else None)


def worker(data_dir: DataDir = DEFAULT_DATA_DIR, database_url: DatabaseUrl = None, labels: WorkerLabels = None) -> None:
    """Run the service's jobs, one at a time."""
    from otx_opt_api import server

    server.work(_settings(data_dir, database_url, [], []), _checked(labels or []))


def _settings(data_dir: Path, database_url: str | None, folders: list[Path], limits: list[str]) -> "Settings":
    from otx_opt_api.settings import Limits, Settings

    given = Limits.parse(dict(text.partition("=")[::2] for text in limits), "--limit ")
    return Settings(data_dir.resolve(), database_url, tuple(folder.resolve() for folder in folders), given)


def _checked(labels: list[str]) -> list[str]:
    from otx_opt_api.schemas import WORKER_LABEL_PATTERN

    for label in labels:
        if not re.fullmatch(WORKER_LABEL_PATTERN, label):
            raise InputError(f"The label '{label}' may hold only letters, digits and _ . = -, and at most 63.")
    return labels
