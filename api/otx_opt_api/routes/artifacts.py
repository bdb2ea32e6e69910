"""The files of a finished job."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

from fastapi import APIRouter, Depends, HTTPException
from fastapi.responses import FileResponse, StreamingResponse

from otx_opt.errors import unknown_name
from otx_opt_api.problems import documented
from otx_opt_api.routes.jobs import TheJob
from otx_opt_api.schemas import WITH_FILES, Artifact
from otx_opt_api.service import TheService

router = APIRouter(prefix="/jobs/{job_id}", tags=["artifacts"], responses=documented(404, 409))
# A report holds users' text, and must never act with this origin's rights.
_INERT = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}


def _files(service: TheService, job: TheJob) -> dict[str, Path]:
    if job.state not in WITH_FILES:
        raise HTTPException(409, f"The job is {job.state}, so it has no files.")
    folder = service.settings.result_folder(job.id)
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _binary(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}


Files = Annotated[dict[str, Path], Depends(_files)]


@router.get("/artifacts")
def list_artifacts(files: Files) -> list[Artifact]:
    """The model entity's files or, if the budget was not met, the report and the nearest candidates."""
    return [Artifact(name=name, size_bytes=path.stat().st_size) for name, path in files.items()]


@router.get("/artifacts/{name:path}", response_class=FileResponse, responses=_binary("*/*"))
def get_artifact(files: Files, name: str) -> FileResponse:
    if name not in files:
        raise HTTPException(404, unknown_name("artifact", name[:80], files))
    return FileResponse(files[name], filename=files[name].name, headers=_INERT)


@router.get("/bundle", response_class=StreamingResponse, responses=_binary("application/zip"))
def get_bundle(job: TheJob, files: Files) -> StreamingResponse:
    """All artifacts as one zip file. Unpacked, it is a folder that `otx-opt evaluate` and `predict` take."""
    bundle = tempfile.TemporaryFile()  # noqa: SIM115 (`_chunks` closes it)
    with zipfile.ZipFile(bundle, "w") as archive:
        for name, path in files.items():
            archive.write(path, name)
    headers = {"Content-Length": str(bundle.tell()), "Content-Disposition": f'attachment; filename="{job.id}.zip"'}
    return StreamingResponse(_chunks(bundle), media_type="application/zip", headers=headers)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(2**20):
            yield chunk
