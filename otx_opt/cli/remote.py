"""The commands that use a running service."""

import itertools
import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from otx_opt.cli import flags
from otx_opt.cli.flags import AsJson
from otx_opt.cli.jobs import show_report
from otx_opt.cli.service import DEFAULT_DATA_DIR
from otx_opt.errors import InputError, JobCancelled, JobFailed

if TYPE_CHECKING:
    from otx_opt_api.client import Client

_DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, Option(envvar="OTX_OPT_URL", help="Of the service. The token comes from OTX_OPT_TOKEN.")]
JobId = Annotated[str, Argument(metavar="ID")]
jobs = typer.Typer(help="List a service's jobs, or act on one.")
uploads = typer.Typer(help="List a service's datasets and weights, or delete one.")


def submit(
    out: Annotated[Path | None, Option(help="A new folder for the result. Without it, print the job's id.")] = None,
    name: Annotated[str | None, Option(help="To tell it from other jobs.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="SPEC", help="timm:NAME, torchvision:NAME, hf:ID, an .onnx or .xml file, or an earlier job's id."
        ),
    ] = None,
    weights: Annotated[Path | None, Option(help="safetensors, a checkpoint, or an upload's id.")] = None,
    data: Annotated[Path | None, Option(help="A folder, a zip or tar file, or an upload's id.")] = None,
    unlabelled: flags.Unlabelled = None,
    task: flags.Task = None,
    labels: flags.Labels = None,
    preset: flags.Preset = None,
    max_drop: flags.MaxDrop = None,
    time_limit: flags.JobTimeLimit = None,
    post_training_only: flags.PostTrainingOnly = None,
    runtime: flags.Runtime = None,
    exports: flags.Exports = None,
    recipe: flags.RecipeFile = None,
    recipe_args: flags.RecipeArgs = None,
    config: flags.Config = None,
    assignments: flags.Assignments = None,
    worker_label: Annotated[str | None, Option(help="Run only on a worker with this label.")] = None,
    as_json: AsJson = False,
    url: Url = _DEFAULT_URL,
) -> None:
    """Optimize on a service: upload, show progress, and download."""
    from otx_opt.cli.settings import job_arguments
    from otx_opt.entities.hyperparameters import Hyperparameters, job_options
    from otx_opt.files import check_new_folder, read_text
    from otx_opt.recipe.choosing import resolve_recipe, with_recipe

    named = {"model": model, "weights": weights, "data": data, "task": task, "labels": labels, "preset": preset}
    named |= {"recipe": recipe, "unlabelled": unlabelled}
    given = job_arguments(
        named | {"post_training_only": post_training_only}, config, assignments or [], exports=exports or []
    )
    if "teacher" in given:
        raise InputError("The service takes no teacher: its jobs distil from the original.")
    options = job_options(given["options"], max_drop=max_drop, preset=preset, time_limit=time_limit, runtime=runtime)
    options = with_recipe(options, recipe, recipe_args, preset)
    resolve_recipe(Hyperparameters.parse(options), "optimize")  # a mistake should not wait for the upload
    if out:
        check_new_folder(out)
    request: dict[str, Any] = {key: given.get(key) for key in ("task", "post_training_only")}
    if "labels" in given:
        request["labels"] = [line for line in read_text(given["labels"]).splitlines() if line]
    with _client(url) as client:
        request |= _upload(client, given)
        job = client.submit(**request, hyperparameters=options, worker_label=worker_label, name=name)
        if out:
            _follow(client, job.id, out, as_json=as_json)
        else:
            print(job.model_dump_json() if as_json else job.id)


@jobs.callback(invoke_without_command=True)
def list_jobs(
    context: typer.Context,
    state: Annotated[str | None, Option(help="queued, running, succeeded, not_met, failed or cancelled.")] = None,
    limit: Annotated[int, Option(min=1, help="The newest this many.")] = 20,
    as_json: AsJson = False,
    url: Url = _DEFAULT_URL,
) -> None:
    if context.invoked_subcommand:
        # --url may stand before the subcommand too.
        context.default_map = {context.invoked_subcommand: {"url": url}}
        return
    with _client(url) as client:
        for job in itertools.islice(client.jobs(state), limit):
            created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
            figures = job.speedup and job.drop is not None and f"{job.speedup:.2f}x, drop {job.drop:.2f}"
            about = [job.owner, job.name, f"{job.model_name} on {job.dataset_name}", job.preset, figures, job.step]
            line = "  ".join(
                [job.id, created, f"{job.state:9}", f"{job.progress:3.0f}%", *map(_printable, filter(None, about))]
            )
            print(job.model_dump_json() if as_json else line)


@jobs.command()
def show(job_id: JobId, url: Url = _DEFAULT_URL) -> None:
    """Print a job as JSON, with its report once it has one."""
    with _client(url) as client:
        print(client.job(job_id).model_dump_json(indent=2))


@jobs.command()
def logs(job_id: JobId, url: Url = _DEFAULT_URL) -> None:
    """Print a job's log."""
    with _client(url) as client:
        print(client.log(job_id), end="")


@jobs.command()
def download(
    job_id: JobId,
    out: flags.Out,
    model_only: Annotated[bool, Option("--model-only", help="Just the model, with its predict.py.")] = False,
    url: Url = _DEFAULT_URL,
) -> None:
    """Show a job's progress until it ends, and download its result."""
    from otx_opt.files import check_new_folder

    check_new_folder(out)
    with _client(url) as client:
        _follow(client, job_id, out, model_only=model_only)


@jobs.command()
def pick(
    job_id: JobId,
    candidate: Annotated[str, Argument(metavar="CANDIDATE")],
    max_drop: Annotated[float | None, Option(metavar="POINTS", help="In place of the job's budget.")] = None,
    url: Url = _DEFAULT_URL,
) -> None:
    """Start a job whose result is another of this one's candidates, and print its id."""
    with _client(url) as client:
        print(client.pick(job_id, candidate, max_drop).id)


@jobs.command()
def cancel(job_id: JobId, url: Url = _DEFAULT_URL) -> None:
    """End a job. Its work so far is kept."""
    with _client(url) as client:
        print(client.cancel(job_id).state)


@jobs.command()
def resume(job_id: JobId, url: Url = _DEFAULT_URL) -> None:
    """Queue a cancelled or failed job again."""
    with _client(url) as client:
        print(client.resume(job_id).state)


@jobs.command()
def delete(job_id: JobId, url: Url = _DEFAULT_URL) -> None:
    """Delete a job that has ended, with its files."""
    with _client(url) as client:
        client.delete(job_id)


@uploads.callback(invoke_without_command=True)
def list_uploads(context: typer.Context, as_json: AsJson = False, url: Url = _DEFAULT_URL) -> None:
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"url": url}}
        return
    with _client(url) as client:
        for kind, found in (("dataset", client.datasets()), ("weights", client.weights())):
            for each in found:
                line = (
                    f"{each.id}  {each.created_at.astimezone():%Y-%m-%d %H:%M}  {kind}  {each.size_bytes / 1e6:8.1f} MB"
                )
                print(each.model_dump_json() if as_json else f"{line}  {each.owner}  {_printable(each.name)}")


@uploads.command("delete")
def delete_upload(upload_id: Annotated[str, Argument(metavar="ID")], url: Url = _DEFAULT_URL) -> None:
    """Delete a dataset or weights that no unfinished job needs."""
    with _client(url) as client:
        is_dataset = any(each.id == upload_id for each in client.datasets())
        (client.delete_dataset if is_dataset else client.delete_weights)(upload_id)


def _printable(text: object) -> str:
    """Other users' names must not steer the terminal."""
    return "".join(each if each.isprintable() else "?" for each in str(text))


def _client(url: str) -> "Client":
    """A service started in this folder with the defaults needs no setup. Its token goes to no other."""
    from otx_opt.files import read_text
    from otx_opt_api.client import Client

    own = DEFAULT_DATA_DIR / "token"
    use_own = url == _DEFAULT_URL and not os.environ.get("OTX_OPT_TOKEN") and own.exists()
    return Client(url, read_text(own) if use_own else None)


def _upload(client: "Client", given: dict[str, Any]) -> dict[str, Any]:
    from otx_opt.entrypoints.model_files import model_file
    from otx_opt.entrypoints.telling import told_task
    from otx_opt_api.schemas import ID_PATTERN

    def upload_id(path: Path) -> str | None:
        return path.name if re.fullmatch(ID_PATTERN, path.name) and not path.exists() else None

    model, weights = str(model_file(given["model"])), given.get("weights")
    if Path(model).is_dir() or (weights and weights.is_dir()):
        raise InputError("A model entity cannot be uploaded. Give the id of the job that made it as --model.")
    request: dict[str, Any] = {"model": model}
    if Path(model).suffix.lower() in (".onnx", ".xml"):
        if weights:
            raise InputError(f"{model} holds its own weights. Leave --weights out.")
        request, weights = {}, Path(model)
    if weights:
        request["weights"] = upload_id(weights) or client.upload_weights(weights).id
    is_local = "data" in given and given["data"].is_dir()
    task = request["task"] = given.get("task") or (
        told_task(model, given["data"]) if is_local and not upload_id(Path(model)) else None
    )
    for field, key, read_as in (("dataset", "data", task), ("unlabelled", "unlabelled", "generic")):
        if key in given and not request.setdefault(field, upload_id(given[key])):
            print(f"Uploading {given[key]}", file=sys.stderr)
            stored = client.upload_dataset(given[key], read_as)
            print(f"Dataset {stored.id}: {stored.images} images in {len(stored.classes)} classes", file=sys.stderr)
            request[field] = stored.id
    return {"dataset": request.get("unlabelled")} | request


def _follow(client: "Client", job_id: str, out: Path, *, as_json: bool = False, model_only: bool = False) -> None:
    from otx_opt.cli.display import showing_progress

    logger = logging.getLogger("otx_opt")
    try:
        with showing_progress(resume=False, started=time.monotonic()) as display:
            logger.info("Job %s", job_id)
            for event in client.events(job_id):
                display.update_progress(event.progress)
                if event.kind == "message":
                    logger.info("%s", event.message)
                elif event.step or event.state == "queued":
                    display.update_step(event.step or "Waiting for a worker", event.done, event.total)
    except JobCancelled:
        raise JobCancelled(f"The job goes on. `otx-opt jobs cancel {job_id}` ends it.") from None
    job = client.job(job_id)
    if (job.kind == "export" or model_only) and job.state == "succeeded":
        client.download(job_id, out, model_only=True)
        print(f"Model: {out}")
        return
    if job.report is None:
        error = JobCancelled("The job was cancelled.") if job.state == "cancelled" else JobFailed(job.error)
        error.exit_status = job.exit_status or error.exit_status
        raise error
    client.download(job_id, out)
    show_report(job.report, out, as_json=as_json)
    raise typer.Exit(job.exit_status or 0)
