"""The commands that make a model."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import otx_opt
from otx_opt.cli import flags
from otx_opt.errors import BudgetNotMet

if TYPE_CHECKING:
    from otx_opt.entities.model import ModelEntity
    from otx_opt.entities.report import Report


def optimize(
    out: flags.Out,
    model: flags.Model = None,
    weights: flags.Weights = None,
    data: flags.Data = None,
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
    teacher: flags.Teacher = None,
    loggers: flags.Loggers = None,
    download: flags.Download = False,
    config: flags.Config = None,
    assignments: flags.Assignments = None,
    resume: flags.Resume = True,
    as_json: flags.AsJson = False,
) -> None:
    """Make a model faster, within an accuracy budget."""
    started = time.monotonic()
    from otx_opt.cli.settings import job_arguments

    given: dict[str, Any] = {
        "model": model,
        "weights": weights,
        "data": data,
        "unlabelled": unlabelled,
        "task": task,
        "labels": labels,
        "teacher": teacher,
    }
    given |= {"preset": preset, "max_drop": max_drop, "time_limit": time_limit, "runtime": runtime}
    given |= {"recipe": recipe, "recipe_args": recipe_args, "post_training_only": post_training_only}
    arguments = job_arguments(given, config, assignments or [], exports=exports or [], download=download)
    optimize_and_show(arguments, out, as_json=as_json, resume=resume, started=started, loggers=loggers or [])


def pick(
    result: Annotated[Path, Argument(metavar="MODEL_DIR", help="The --out of a finished job.")],
    candidate: Annotated[str, Argument(metavar="CANDIDATE", help="A name on the front in its report.")],
    out: flags.Out,
    max_drop: Annotated[float | None, Option(metavar="POINTS", help="In place of the job's budget.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Make an entity of another candidate, without searching again."""
    with misses_in_json(as_json):
        report = otx_opt.pick(result, candidate, max_drop=max_drop, out=out).report
    show_report(report, out, as_json=as_json)


def demo(
    out: Annotated[Path | None, Option(help="A new folder.", show_default="out/demo, or the next free name")] = None,
) -> None:
    """Train a small ResNet on digits and optimize it. Downloads nothing."""
    started = time.monotonic()
    import itertools

    from otx_opt import demo as digits
    from otx_opt.files import check_new_folder

    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    out = out or next(path for name in names if not (path := Path("out", name)).exists())
    check_new_folder(out)
    digits.write_images(out / "digits")
    job = {"model": digits.MODEL, "data": out / "digits", "options": digits.OPTIONS}
    train_and_show(job, out / "original", resume=False, started=started)
    optimize_and_show(job | {"weights": out / "original"}, out / "optimized", resume=False, started=started)
    print(f"Try it: otx-opt predict {out / 'optimized'} {min((out / 'digits' / 'val' / '7').iterdir())}")


def optimize_and_show(arguments: dict[str, Any], out: Path, *, as_json: bool = False, **display: Any) -> None:
    from otx_opt.cli.display import showing_progress

    with misses_in_json(as_json):
        try:
            with showing_progress(**display) as parameters:
                report = otx_opt.optimize(**arguments, out=out, parameters=parameters).report
        except BudgetNotMet as error:
            if error.report is None:
                raise
            show_report(error.report, out, as_json=as_json)
            raise typer.Exit(error.exit_status) from None
    show_report(report, out, as_json=as_json)


@contextmanager
def misses_in_json(as_json: bool) -> Iterator[None]:
    """For those that leave no report."""
    try:
        yield
    except BudgetNotMet as error:
        if as_json:
            print(json.dumps({"verdict": "not_met", "reason": str(error), "out": None}))
        raise


def show_report(report: "Report", out: Path, *, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(report.model_dump(mode="json", exclude={"inspection"}) | {"out": str(out)}))
        return
    from rich.console import Console

    from otx_opt.report.terminal import summary

    Console().print(summary(report, shlex.quote(str(out))), crop=False)
    if report.verdict == "accepted":
        print(f"Model: {out / 'openvino.xml'}")
        for export in report.exports:
            if export.within_budget and export.interface == "original":
                print(f"To call as your own file is called: {out / 'exports' / export.name}")
    print(f"Report: {out / 'report.html'}")


def train_and_show(arguments: dict[str, Any], out: Path, **display: Any) -> None:
    from otx_opt.cli.display import showing_progress

    with showing_progress(**display) as parameters:
        entity = otx_opt.train(**arguments, out=out, parameters=parameters)
    if entity.data_keys:  # else this process only helped
        show_training(entity)


def show_training(entity: "ModelEntity") -> None:
    scores, out = json.loads(entity.get_data("training.json")), os.path.relpath(str(entity.folder))
    print(f"Trained to a validation {scores['metric']} of {scores['score']:.2f}: {out}")
