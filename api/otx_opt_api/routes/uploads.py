"""Datasets and weights."""

from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Form, Response, UploadFile

from otx_opt.errors import unknown_name
from otx_opt.plugins import TASKS
from otx_opt_api.problems import Invalid, documented
from otx_opt_api.routes.paging import DEFAULT_LIMIT, Cursor, Limit
from otx_opt_api.schemas import Dataset, FieldProblem, Page, Weights
from otx_opt_api.service import Service, TheService

router = APIRouter(tags=["uploads"])
# Uploads wait their turn outside the threads that answer all other calls.
_INSPECTIONS = anyio.CapacityLimiter(2)


@router.post("/datasets", status_code=201, response_model=Dataset, responses=documented(400, 507))
async def upload_dataset(
    service: TheService, response: Response, file: UploadFile, task: Annotated[str, Form()] = "classification"
) -> Any:
    """Stores a zip or tar file of a dataset. Every image is opened, and the answer says what was found."""
    if task not in TASKS.names():
        raise Invalid([FieldProblem(field="task", message=unknown_name("task", task[:80], TASKS.names()))])
    dataset = await _store(service, "dataset", file, task)
    response.headers["Location"] = f"/v1/datasets/{dataset['id']}"
    return dataset


@router.get("/datasets", response_model=Page[Dataset])
def list_datasets(service: TheService, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Any:
    return service.uploads.page("dataset", limit, cursor)


@router.get("/datasets/{dataset_id}", response_model=Dataset, responses=documented(404))
def get_dataset(service: TheService, dataset_id: str) -> Any:
    return service.uploads.get("dataset", dataset_id)


@router.delete("/datasets/{dataset_id}", status_code=204, responses=documented(404, 409))
def delete_dataset(service: TheService, dataset_id: str) -> None:
    """Refused while a queued or running job needs it."""
    service.uploads.delete("dataset", dataset_id)


@router.post("/weights", status_code=201, response_model=Weights, responses=documented(400, 507))
async def upload_weights(service: TheService, response: Response, file: UploadFile) -> Any:
    """Stores a safetensors file, a weights-only PyTorch checkpoint, an ONNX file or a zipped OpenVINO IR."""
    weights = await _store(service, "weights", file, "")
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


async def _store(service: Service, kind: str, file: UploadFile, task: str) -> dict[str, Any]:
    name = (file.filename or "")[:255]
    return await anyio.to_thread.run_sync(service.uploads.add, kind, file.file, name, task, limiter=_INSPECTIONS)
