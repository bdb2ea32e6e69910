"""Trying an image on a job's original and its result."""

from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, UploadFile

from otx_opt_api.problems import documented
from otx_opt_api.processes import read_in_child
from otx_opt_api.routes.jobs import TheJob, require_model
from otx_opt_api.schemas import Predictions
from otx_opt_api.service import TheService

router = APIRouter(tags=["artifacts"])
_ONE_AT_A_TIME = anyio.CapacityLimiter(1)


@router.post("/jobs/{job_id}/predictions", response_model=Predictions, responses=documented(400, 404, 409))
async def predict(service: TheService, job: TheJob, file: UploadFile) -> Any:
    """The image is not kept."""
    require_model(job)
    arguments = [str(service.settings.result_folder(job.id)), str(service.settings.limits.image_pixels)]
    run = partial(read_in_child, "otx_opt_api.intake.trial", arguments, file.file)
    return await anyio.to_thread.run_sync(run, limiter=_ONE_AT_A_TIME)
