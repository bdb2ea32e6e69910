"""Brings the service's stored data of an earlier format up to date, in the caller's transaction."""

from contextlib import suppress
from datetime import datetime

import sqlalchemy as sa

from otx_opt.entities.report import Report
from otx_opt.errors import InputError
from otx_opt_api.database import jobs, uploads
from otx_opt_api.engine.order import Order
from otx_opt_api.intake.facts import named, plan_of
from otx_opt_api.settings import Settings


def from_version_1(connection: sa.Connection, settings: Settings) -> None:
    """Its jobs become the operator's. What lists now show is taken from their orders and reports."""
    for name in ("facts", "seconds", "running_since", "speedup", "drop"):
        column = sa.schema.CreateColumn(jobs.c[name]).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {jobs.name} ADD COLUMN {column}")
    names = {row.id: row.description["name"] for row in connection.execute(sa.select(uploads))}
    for row in connection.execute(sa.select(jobs).order_by(jobs.c.number)).all():
        order, facts = named(Order(**row.order), row.request, names.get)
        names[row.id], values = facts.model_name, {}
        with suppress(InputError):  # its recipe may need a plugin that is gone
            facts = facts.model_copy(update=plan_of(order))
        if row.started_at and row.finished_at:
            values["seconds"] = (
                datetime.fromisoformat(row.finished_at) - datetime.fromisoformat(row.started_at)
            ).total_seconds()
        with suppress(OSError, ValueError):
            report = Report.model_validate_json((settings.result_folder(row.id) / "report.json").read_bytes())
            values |= report.model_dump(include={"speedup", "drop", "seconds"})
        changes = {"facts": facts.model_dump(), "order": order.model_dump(), **values}
        connection.execute(jobs.update().filter_by(id=row.id).values(changes))
