"""The service's tables. They share a database with DBOS, so a job and its place in the queue are written together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import sqlalchemy as sa
from dbos import DBOS
from dbos import error as dbos_error
from filelock import FileLock

from otx_opt.errors import InputError, first_line
from otx_opt.files import atomic_path
from otx_opt_api.settings import Settings

FORMAT_VERSION = 2
_RESERVE_BYTES = 8 * 2**20
_METADATA = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

_format = sa.Table("otx_opt_format", _METADATA, sa.Column("version", sa.Integer, nullable=False))
uploads = sa.Table(
    "otx_opt_uploads",
    _METADATA,
    sa.Column("number", _Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("path", sa.Text, nullable=False, comment="Of what a job reads, within the data folder"),
    sa.Column("description", sa.JSON, nullable=False),
    sqlite_autoincrement=True,
)
jobs = sa.Table(
    "otx_opt_jobs",
    _METADATA,
    sa.Column("number", _Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("idempotency_key", sa.Text, unique=True),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("order", sa.JSON, nullable=False, comment="The request as a worker needs it"),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("model", sa.Text),
    sa.Column("weights", sa.Text),
    sa.Column("dataset", sa.Text, nullable=False),
    sa.Column("queue", sa.Text, nullable=False),
    sa.Column("turn", sa.Integer, nullable=False, comment="Counts its times in the queue. Earlier turns are void"),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("worker", sa.Text),
    sa.Column("progress", sa.Double, nullable=False, default=0),
    sa.Column("step", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("exit_status", sa.Integer),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("started_at", sa.Text),
    sa.Column("finished_at", sa.Text),
    sa.Column("facts", sa.JSON, comment="Its name, its owner, and what a list shows of it"),
    sa.Column("seconds", sa.Double, comment="That it ran for, before this turn"),
    sa.Column("running_since", sa.Double, comment="Unix time, while it runs"),
    sa.Column("speedup", sa.Double),
    sa.Column("drop", sa.Double),
    sa.Index("otx_opt_jobs_by_state", "state", "number"),
    sqlite_autoincrement=True,
)
events = sa.Table(
    "otx_opt_events",
    _METADATA,
    sa.Column("number", _Serial, primary_key=True),
    sa.Column("job", sa.Text, nullable=False),
    sa.Column("content", sa.JSON, nullable=False),
    sa.Index("otx_opt_events_by_job", "job", "number"),
    sqlite_autoincrement=True,
)
tokens = sa.Table(
    "otx_opt_tokens",
    _METADATA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False, unique=True),
    sa.Column("created_at", sa.Text, nullable=False),
)
workers = sa.Table(
    "otx_opt_workers",
    _METADATA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("heartbeat", sa.Text, nullable=False, comment="When it last beat, by its own clock"),
)


def now() -> str:
    return datetime.now(UTC).isoformat()


def database_url(settings: Settings) -> str:
    return settings.database_url or f"sqlite:///{settings.data_dir / 'service.sqlite'}"


def open_database(settings: Settings) -> sa.Engine:
    """Makes the data folder and the tables, if this is the first start."""
    url = database_url(settings)
    if settings.database_url and not url.startswith("postgresql://"):
        raise InputError("The database URL must begin with postgresql://. Leave it out for SQLite.")
    waiting = {"connect_timeout": 5} if settings.database_url else {"timeout": 30}
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.incoming.mkdir(exist_ok=True)
        engine = sa.create_engine(url, connect_args=waiting, pool_pre_ping=True)
        sa.event.listen(engine, "handle_error", partial(_spend_reserve, settings))
        keep_reserve(settings)
        with FileLock(settings.data_dir / "setup.lock"), engine.begin() as connection:
            if not settings.database_url:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # readers never wait for a writer
            _format.create(connection, checkfirst=True)
            if (version := connection.scalar(sa.select(_format.c.version))) not in (None, 1, FORMAT_VERSION):
                raise InputError(
                    f"The service's data has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade otx-opt."
                )
            if version == 1:
                from otx_opt_api.migration import from_version_1

                # First, since SQLite begins its transaction only with a change of rows.
                connection.execute(_format.update().values(version=FORMAT_VERSION))
                from_version_1(connection, settings)
            _METADATA.create_all(connection)
            if version is None:
                connection.execute(_format.insert().values(version=FORMAT_VERSION))
        DBOS.migrate(url)
    except OSError as error:
        raise InputError(f"Cannot use the data folder {settings.data_dir}: {error.strerror}.") from error
    except (sa.exc.SQLAlchemyError, dbos_error.DBOSException) as error:
        raise InputError(f"Cannot use the database: {first_line(error)}") from error
    return engine


def keep_reserve(settings: Settings) -> None:
    """Room for SQLite on a full disk. Without it, no job could end and nothing could be deleted."""
    if not settings.database_url and not settings.reserve_file.exists():
        with suppress(OSError), atomic_path(settings.reserve_file) as staging:
            staging.write_bytes(os.urandom(_RESERVE_BYTES))  # which no file system can compress


def _spend_reserve(settings: Settings, context: sa.engine.ExceptionContext) -> None:
    if getattr(context.original_exception, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        settings.reserve_file.unlink(missing_ok=True)


@contextmanager
def alone(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction that no other of its kind overlaps, for changes that first check other rows."""
    with engine.begin() as connection:
        connection.execute(_format.update().values(version=_format.c.version))
        yield connection


def page(engine: sa.Engine, query: sa.Select, limit: int, cursor: int | None) -> tuple[list[Any], int | None]:
    """Pages by row number, which costs the same on every page and skips nothing when rows come and go."""
    number = query.selected_columns.number
    with engine.connect() as connection:
        rows = connection.execute(
            (query if cursor is None else query.where(number < cursor)).order_by(number.desc()).limit(limit + 1)
        ).all()
    return list(rows[:limit]), rows[limit - 1].number if len(rows) > limit else None
