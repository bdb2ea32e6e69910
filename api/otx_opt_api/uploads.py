"""Stored datasets and weights."""

import os
import re
import shutil
import time
import uuid
from typing import IO, Any

import sqlalchemy as sa
from starlette.exceptions import HTTPException

from otx_opt_api.database import alone, keep_reserve, now, page, uploads
from otx_opt_api.jobs import refuse_if_needed
from otx_opt_api.processes import read_in_child
from otx_opt_api.schemas import ID_PATTERN
from otx_opt_api.settings import Inspection, Settings

_ABANDONED_SECONDS = 24 * 3600


class Uploads:
    """`kind` is `dataset` or `weights`."""

    def __init__(self, settings: Settings, engine: sa.Engine) -> None:
        self._settings, self._engine = settings, engine
        for left in settings.incoming.iterdir():
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(left, ignore_errors=True)

    def add(self, kind: str, file: IO[bytes], name: str, owner: str, **reading: Any) -> dict[str, Any]:
        """`reading` is the rest of an `Inspection`."""
        upload_id, size = uuid.uuid4().hex, file.seek(0, os.SEEK_END)
        staging, folder = self._settings.incoming / upload_id, self._settings.upload_folder(upload_id)
        try:
            found = self._inspect(file, kind=kind, folder=staging, name=name or "The upload", **reading)
            path = (folder / found.pop("path")).relative_to(self._settings.data_dir)
            description = {
                "id": upload_id,
                "name": name,
                "size_bytes": size,
                "created_at": now(),
                "owner": owner,
                **found,
            }
            with self._engine.begin() as connection:
                connection.execute(
                    uploads.insert().values(id=upload_id, kind=kind, path=str(path), description=description)
                )
                folder.parent.mkdir(exist_ok=True)
                staging.rename(folder)
            return description
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def read_as(self, dataset_id: str, task: str) -> dict[str, Any]:
        """A dataset as another task reads it, which is found out once."""
        stored = self.get("dataset", dataset_id)
        if task == stored["task"]:
            return stored
        if task not in (others := stored.setdefault("other_tasks", {})):
            folder = self._settings.upload_folder(dataset_id)
            others[task] = self._inspect(b"", kind="dataset", folder=folder, name=stored["name"], task=task)
            with self._engine.begin() as connection:
                connection.execute(uploads.update().filter_by(id=dataset_id).values(description=stored))
        return stored | others[task]

    def _inspect(self, file: IO[bytes] | bytes, **values: Any) -> dict[str, Any]:
        inspection = Inspection(limits=self._settings.limits, **values)
        return read_in_child("otx_opt_api.intake.inspection", [inspection.model_dump_json()], file)

    def find(self, kind: str, upload_id: str) -> sa.Row | None:
        if not re.fullmatch(ID_PATTERN, upload_id):
            return None
        with self._engine.connect() as connection:
            return connection.execute(sa.select(uploads).filter_by(kind=kind, id=upload_id)).first()

    def get(self, kind: str, upload_id: str) -> dict[str, Any]:
        if not (row := self.find(kind, upload_id)):
            raise HTTPException(404, f"There is no {kind} upload with this id.")
        return row.description

    def page(self, kind: str, limit: int, cursor: int | None) -> dict[str, Any]:
        rows, following = page(self._engine, sa.select(uploads).filter_by(kind=kind), limit, cursor)
        return {"items": [row.description for row in rows], "next_cursor": following}

    def delete(self, kind: str, upload_id: str) -> None:
        self.get(kind, upload_id)
        with alone(self._engine) as connection:
            refuse_if_needed(connection, upload_id)
            connection.execute(uploads.delete().filter_by(id=upload_id))
        shutil.rmtree(self._settings.upload_folder(upload_id), ignore_errors=True)
        keep_reserve(self._settings)
