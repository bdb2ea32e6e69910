"""The files of a finished job."""

import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

from fastapi import APIRouter, Depends, HTTPException
from fastapi.responses import FileResponse, StreamingResponse

from otx_opt.errors import unknown_name
from otx_opt_api.problems import documented
from otx_opt_api.processes import read_in_child
from otx_opt_api.routes.jobs import TheJob, require_model
from otx_opt_api.schemas import WITH_FILES, Artifact
from otx_opt_api.service import TheService

router = APIRouter(prefix="/jobs/{job_id}", tags=["artifacts"], responses=documented(404, 409))
# A report holds users' text, and must never act with this origin's rights.
_INERT = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}
_ONE_AT_A_TIME = threading.Lock()


def _files(service: TheService, job: TheJob) -> dict[str, Path]:
    if job.state not in WITH_FILES:
        raise HTTPException(409, f"The job is {job.state}, so it has no files.")
    if not (folder := service.settings.result_folder(job.id)).exists():
        raise HTTPException(409, "The job ended before it had any files.")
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
    return _zipped(files, job.id)


@router.get("/model", response_class=StreamingResponse, responses=_binary("application/zip"))
def get_model(service: TheService, job: TheJob, files: Files, export: str | None = None) -> StreamingResponse:
    """What it takes to deploy, as a zip: the model, predict.py, export.json and labels.txt. Or one of its exports."""
    if job.kind == "export":
        return _zipped(files, f"export-{job.id[:8]}")
    require_model(job)
    if export is not None:
        made = {name.split("/")[1] for name in files if name.startswith("exports/")}
        if export not in made:
            raise HTTPException(404, unknown_name("export", export[:80], made))
        inside = {name.split("/", 2)[2]: path for name, path in files.items() if name.startswith(f"exports/{export}/")}
        return _zipped(inside, export)
    if not (folder := service.settings.companions_folder(job.id)).exists():
        with _ONE_AT_A_TIME:
            read_in_child("otx_opt_api.intake.companions", [str(service.settings.result_folder(job.id)), str(folder)])
    own = ["model.onnx"] if "model.onnx" in files else ["openvino.xml", "openvino.bin"]
    return _zipped(
        {name: files[name] for name in own} | {path.name: path for path in folder.iterdir()}, f"model-{job.id[:8]}"
    )


def _zipped(files: dict[str, Path], stem: str) -> StreamingResponse:
    bundle = tempfile.TemporaryFile()  # noqa: SIM115 (`_chunks` closes it)
    with zipfile.ZipFile(bundle, "w") as archive:
        for name, path in files.items():
            archive.write(path, name)
    headers = {"Content-Length": str(bundle.tell()), "Content-Disposition": f'attachment; filename="{stem}.zip"'}
    return StreamingResponse(_chunks(bundle), media_type="application/zip", headers=headers)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(2**20):
            yield chunk
