"""The commands that run the service."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from otx_opt.errors import InputError

if TYPE_CHECKING:
    from otx_opt_api.settings import Settings
    from otx_opt_api.tokens import Tokens

DEFAULT_DATA_DIR = Path("otx-opt-data")
DataDir = Annotated[Path, Option(envvar="OTX_OPT_DATA_DIR", help="Uploads and results. All machines share it.")]
DatabaseUrl = Annotated[
    str | None, Option(envvar="OTX_OPT_DATABASE_URL", metavar="postgresql://...", show_default="SQLite in --data-dir")
]
WorkerLabels = Annotated[list[str] | None, Option("--label", help="Also take the jobs that ask for this label.")]
TokenName = Annotated[str, Argument(metavar="NAME")]
tokens = Typer(help="Give each user of a service a token. Run this beside its data.", no_args_is_help=True)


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
    keep_days: Annotated[
        float | None,
        Option(min=0, max=36500, help="Then delete ended jobs and unused uploads.", show_default="for ever"),
    ] = None,
) -> None:
    """Serve the web page and the REST API, with one worker."""
    from otx_opt_api import server

    settings = replace(_settings(data_dir, database_url, allow_folder or [], limit or []), keep_days=keep_days)
    server.serve(settings, host, port, _checked(labels or []) if worker else None)


def worker(data_dir: DataDir = DEFAULT_DATA_DIR, database_url: DatabaseUrl = None, labels: WorkerLabels = None) -> None:
    """Run the service's jobs, one at a time."""
    from otx_opt_api import server

    server.work(_settings(data_dir, database_url, [], []), _checked(labels or []))


@tokens.command("add")
def add_token(name: TokenName, data_dir: DataDir = DEFAULT_DATA_DIR, database_url: DatabaseUrl = None) -> None:
    """Print a new token. It is not shown again."""
    print(_tokens(data_dir, database_url).add(name))


@tokens.command("list")
def list_tokens(data_dir: DataDir = DEFAULT_DATA_DIR, database_url: DatabaseUrl = None) -> None:
    """Print each token's name, and when it was made."""
    for name, created in _tokens(data_dir, database_url).created().items():
        print(f"{created[:10]}  {name}")


@tokens.command("revoke")
def revoke_token(name: TokenName, data_dir: DataDir = DEFAULT_DATA_DIR, database_url: DatabaseUrl = None) -> None:
    """End a token at once. Its jobs and uploads stay."""
    _tokens(data_dir, database_url).revoke(name)


def _tokens(data_dir: Path, database_url: str | None) -> "Tokens":
    from otx_opt_api.database import open_database
    from otx_opt_api.tokens import Tokens

    if not data_dir.is_dir():
        raise InputError(f"There is no service's data in {data_dir}. Give the --data-dir that `otx-opt serve` has.")
    return Tokens(open_database(_settings(data_dir, database_url, [], [])))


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
