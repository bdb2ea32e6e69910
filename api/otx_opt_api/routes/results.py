"""Going on from a finished job: another of its candidates, or another format."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Response
from pydantic import SkipValidation

from otx_opt.entities.hyperparameters import ExportOptions
from otx_opt.entities.schema import Options
from otx_opt.errors import BudgetNotMet, InputError
from otx_opt.plugins import TASKS
from otx_opt.report.choices import Choice, check_choice
from otx_opt_api.problems import documented
from otx_opt_api.routes.jobs import TheJob, located, require_model
from otx_opt_api.schemas import Export, FieldProblem, Invalid, Job, JobFacts, PickRequest, State
from otx_opt_api.service import Owner, Service, TheService
from otx_opt_api.wording import in_users_words

router = APIRouter(prefix="/jobs/{job_id}", tags=["results"], responses=documented(404))
_REFUSALS = documented(400, 409, 429)


@router.post("/pick", status_code=202, responses=_REFUSALS)
def pick_candidate(
    service: TheService,
    owner: Owner,
    job: TheJob,
    response: Response,
    request: Annotated[PickRequest, SkipValidation, Body()],
) -> Job:
    """Queues a job whose result is one of this job's `outcome.choices`. It goes before the searches that wait."""
    if not job.report:
        raise HTTPException(409, f"The job is {job.state}, and has no candidates to pick from.")
    choice = Choice(**_checked(PickRequest, request).model_dump())
    try:
        budget = check_choice(job.report, choice.candidate, choice.max_drop).budget
    except (InputError, BudgetNotMet) as error:
        field = "max_drop" if "--max-drop" in str(error) else "candidate"
        raise Invalid.of(field, in_users_words(str(error), {})) from error
    return located(_follow_up(service, job, {"pick": choice}, kind="pick", owner=owner, budget=budget), response)


@router.post("/exports", status_code=202, responses=_REFUSALS)
def start_export(
    service: TheService,
    owner: Owner,
    job: TheJob,
    response: Response,
    request: Annotated[ExportOptions, SkipValidation, Body()],
) -> Job:
    """Queues a job that writes this job's model in another format, if that keeps the budget on the job's dataset."""
    require_model(job)
    options = _checked(ExportOptions, request)
    if options.format not in (formats := TASKS.load(job.task).export_formats):
        raise Invalid.of("format", f"The task '{job.task}' exports only to {', '.join(formats)}.")
    export = options.model_dump(mode="json", exclude_unset=True) | {"format": options.format}
    return located(_follow_up(service, job, {"export": export}, kind="export", owner=owner), response)


@router.get("/exports")
def list_exports(service: TheService, job: TheJob) -> list[Export]:
    """Those that the job made, and those that were asked for afterwards."""
    found = [
        Export(job=job.id, state=State.SUCCEEDED if each.within_budget else State.NOT_MET, **each.model_dump())
        for each in (job.report.exports if job.report else ())
    ]
    for later, order in service.jobs.exports_of(job.id):
        folder, asked = service.settings.result_folder(later.id), order.export or {}
        is_made = later.state == State.SUCCEEDED
        made = json.loads((folder / "export.json").read_bytes()) if is_made else asked
        name = "-".join(
            filter(None, [made["format"], made.get("precision"), "original" * (made.get("interface") == "original")])
        )
        size = sum(path.stat().st_size for path in folder.iterdir()) if is_made else None
        own = later.model_dump(include={"state", "error", "drop"})
        found.append(Export(name=name, job=later.id, runtime=made.get("runtime"), size_bytes=size, **own))
    return found


def _checked(schema: type[Options], request: object) -> Any:
    if problems := schema.problems(request):
        raise Invalid(
            [
                FieldProblem(field=field or "body", message=text.removeprefix(": ").encode(errors="replace").decode())
                for field, text in problems
            ]
        )
    return schema.parse(request)


def _follow_up(service: Service, job: Job, work: dict[str, Any], **facts: Any) -> Job:
    source = str(service.settings.result_folder(job.id).relative_to(service.settings.data_dir))
    order = service.jobs.order_of(job.id)
    changes = {"model_path": source, "names": order.names | {source: "the job's result"}, "pick": None, "export": None}
    own = JobFacts(
        **job.model_dump(include=set(JobFacts.model_fields)) | {"parent": job.id, "time_limit": None} | facts
    )
    return service.jobs.submit(job.request, order.model_copy(update=changes | work), own)
