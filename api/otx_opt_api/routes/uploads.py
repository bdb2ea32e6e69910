"""Datasets and weights."""

from functools import partial
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Form, Response, UploadFile

from otx_opt.errors import unknown_name
from otx_opt.plugins import TASKS, USUAL_TASK
from otx_opt_api.problems import documented
from otx_opt_api.routes.paging import DEFAULT_LIMIT, Cursor, Limit
from otx_opt_api.schemas import Dataset, Invalid, Page, Weights
from otx_opt_api.service import Owner, Service, TheService

router = APIRouter(tags=["uploads"])
# Uploads wait their turn outside the threads that answer all other calls.
_INSPECTIONS = anyio.CapacityLimiter(2)


@router.post("/datasets", status_code=201, response_model=Dataset, responses=documented(400, 507))
async def upload_dataset(
    service: TheService,
    owner: Owner,
    response: Response,
    file: UploadFile,
    task: Annotated[str | None, Form(description="By default, the one that the data fits.")] = None,
    or_its_own: Annotated[bool, Form(description="If it does not fit `task`, take the one that it fits.")] = False,
) -> Any:
    """Stores a zip or tar file of a dataset. Every image is opened, and the answer says what was found."""
    reading = {"task": _known(task or USUAL_TASK), "or_its_own": or_its_own or not task}
    dataset = await _store(service, "dataset", file, owner, **reading)
    response.headers["Location"] = f"/v1/datasets/{dataset['id']}"
    return dataset


@router.get("/datasets", response_model=Page[Dataset])
def list_datasets(service: TheService, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Any:
    return service.uploads.page("dataset", limit, cursor)


@router.get("/datasets/{dataset_id}", response_model=Dataset, responses=documented(404))
async def get_dataset(service: TheService, dataset_id: str, task: str | None = None) -> Any:
    """With `task`, the same upload is read for that one. A 422 suggests the tasks that it fits."""
    if task is None:
        return await anyio.to_thread.run_sync(service.uploads.get, "dataset", dataset_id)
    return await anyio.to_thread.run_sync(service.uploads.read_as, dataset_id, _known(task), limiter=_INSPECTIONS)


@router.delete("/datasets/{dataset_id}", status_code=204, responses=documented(404, 409))
def delete_dataset(service: TheService, dataset_id: str) -> None:
    """Refused while a queued or running job needs it."""
    service.uploads.delete("dataset", dataset_id)


@router.post("/weights", status_code=201, response_model=Weights, responses=documented(400, 507))
async def upload_weights(service: TheService, owner: Owner, response: Response, file: UploadFile) -> Any:
    """Stores a safetensors file, a weights-only PyTorch checkpoint, an ONNX file or an OpenVINO IR as zip or tar."""
    weights = await _store(service, "weights", file, owner)
    response.headers["Location"] = f"/v1/weights/{weights['id']}"
    return weights


@router.get("/weights", response_model=Page[Weights])
def list_weights(service: TheService, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Any:
    return service.uploads.page("weights", limit, cursor)


@router.get("/weights/{weights_id}", response_model=Weights, responses=documented(404))
def get_weights(service: TheService, weights_id: str) -> Any:
    return service.uploads.get("weights", weights_id)


@router.delete("/weights/{weights_id}", status_code=204, responses=documented(404, 409))
def delete_weights(service: TheService, weights_id: str) -> None:
    """Refused while a queued or running job needs them."""
    service.uploads.delete("weights", weights_id)


def _known(task: str) -> str:
    if task not in TASKS.names():
        raise Invalid.of("task", unknown_name("task", task[:80], TASKS.names()))
    return task


async def _store(service: Service, kind: str, file: UploadFile, owner: str, **reading: Any) -> dict[str, Any]:
    name = (file.filename or "").replace("\0", "")[:255]
    add = partial(service.uploads.add, kind, file.file, name, owner, **reading)
    return await anyio.to_thread.run_sync(add, limiter=_INSPECTIONS)
