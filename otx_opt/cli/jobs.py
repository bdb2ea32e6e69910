"""The commands that make a model."""

import json
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from otx_opt.errors import BudgetNotMet

if TYPE_CHECKING:
    from otx_opt.entities.report import Report

Model = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="timm:NAME, torchvision:NAME, hf:ID, smp:DECODER:ENCODER, mm:CONFIG, python:module:function, "
        "an .onnx or .xml file, or an entity.",
    ),
]
Weights = Annotated[Path | None, Option(help="safetensors, a PyTorch or Lightning checkpoint, or an entity.")]
DATA_HELP = "Class folders, a CSV list, COCO, Pascal VOC, YOLO, or images with masks."
Data = Annotated[Path | None, Option(help=DATA_HELP)]
Out = Annotated[Path, Option(help="A new folder for the result.")]
Task = Annotated[str | None, Option(help="See `otx-opt tasks`.", show_default="classification")]
Labels = Annotated[Path | None, Option(help="The classes in the model's order, a line each.")]
TimeLimit = Annotated[str | None, Option(metavar="15m", help="For the whole job.")]
JobTimeLimit = Annotated[str | None, Option(metavar="15m", help="For the whole job.", show_default="30m")]
Preset = Annotated[str | None, Option(help="See `otx-opt presets`.", show_default="nncf_quantization")]
MaxDrop = Annotated[float | None, Option(metavar="POINTS", help="The accuracy budget.", show_default="1")]
PostTrainingOnly = Annotated[bool | None, Option("--post-training-only", help="Never train.")]
RecipeFile = Annotated[Path | None, Option(help="A recipe to run in place of a preset.")]
Config = Annotated[Path | None, Option(help="Settings in YAML, such as an entity's config.yaml.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="GROUP.KEY=VALUE", help="Any hyperparameter.")]
Resume = Annotated[bool, Option("--resume/--restart", help="Go on from where the same job was stopped.")]
Verbose = Annotated[bool, Option("--verbose", help="Show the libraries' logs, and tracebacks.")]


class Mode(StrEnum):
    TRAIN = "train"


def optimize(
    out: Out,
    model: Model = None,
    weights: Weights = None,
    data: Data = None,
    task: Task = None,
    labels: Labels = None,
    preset: Preset = None,
    max_drop: MaxDrop = None,
    time_limit: JobTimeLimit = None,
    post_training_only: PostTrainingOnly = None,
    recipe: RecipeFile = None,
    config: Config = None,
    assignments: Assignments = None,
    resume: Resume = True,
    verbose: Verbose = False,
) -> None:
    """Make a model faster, within an accuracy budget."""
    started = time.monotonic()
    from otx_opt.cli.settings import job_arguments

    flags = {"model": model, "weights": weights, "data": data, "task": task, "labels": labels}
    budget = {"preset": preset, "max_drop": max_drop, "time_limit": time_limit}
    arguments = job_arguments(
        flags | budget | {"post_training_only": post_training_only}, config, recipe, assignments or []
    )
    _optimize(arguments, out, resume=resume, verbose=verbose, started=started)


def run(
    mode: Annotated[Mode, Option()],
    out: Out,
    model: Model = None,
    weights: Weights = None,
    data: Data = None,
    task: Task = None,
    labels: Labels = None,
    epochs: Annotated[int | None, Option(show_default="5")] = None,
    time_limit: TimeLimit = None,
    recipe: RecipeFile = None,
    config: Config = None,
    assignments: Assignments = None,
    resume: Resume = True,
    verbose: Verbose = False,
) -> None:
    """Fine-tune a dense model, to have one to optimize."""
    started = time.monotonic()
    from otx_opt.cli.settings import job_arguments

    flags = {"model": model, "weights": weights, "data": data, "task": task, "labels": labels}
    arguments = job_arguments(flags | {"epochs": epochs, "time_limit": time_limit}, config, recipe, assignments or [])
    arguments.pop("post_training_only", None)
    _train(arguments, out, resume=resume, verbose=verbose, started=started)


def pick(
    result: Annotated[Path, Argument(metavar="MODEL_DIR", help="The --out of a finished job.")],
    candidate: Annotated[str, Argument(metavar="CANDIDATE", help="A name on the front in its report.")],
    out: Out,
    max_drop: Annotated[float | None, Option(metavar="POINTS", help="In place of the job's budget.")] = None,
) -> None:
    """Make an entity of another candidate, without searching again."""
    from otx_opt import verbs

    show_report(verbs.pick(result, candidate, max_drop=max_drop, out=out).report, out)


def demo(
    out: Annotated[Path | None, Option(help="A new folder.", show_default="out/demo, or the next free name")] = None,
    verbose: Verbose = False,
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
    _train(job, out / "original", resume=False, verbose=verbose, started=started)
    _optimize(job | {"weights": out / "original"}, out / "optimized", resume=False, verbose=verbose, started=started)
    print(f"Try it: otx-opt predict {out / 'optimized'} {min((out / 'digits' / 'val' / '7').iterdir())}")


def _optimize(arguments: dict[str, Any], out: Path, **display: Any) -> None:
    from otx_opt import verbs
    from otx_opt.cli.display import showing_progress

    try:
        with showing_progress(**display) as parameters:
            report = verbs.optimize(**arguments, out=out, parameters=parameters).report
    except BudgetNotMet as error:
        if error.report is None:
            raise
        show_report(error.report, out)
        raise typer.Exit(error.exit_status) from None
    show_report(report, out)


def show_report(report: "Report", out: Path) -> None:
    from rich.console import Console

    from otx_opt.report.terminal import summary

    Console().print(summary(report))
    if report.verdict == "accepted":
        print(f"Model: {out / 'openvino.xml'}")
    print(f"Report: {out / 'report.html'}")


def _train(arguments: dict[str, Any], out: Path, **display: Any) -> None:
    from otx_opt import verbs
    from otx_opt.cli.display import showing_progress

    with showing_progress(**display) as parameters:
        scores = json.loads(verbs.train(**arguments, out=out, parameters=parameters).get_data("training.json"))
    print(f"Trained to a validation {scores['metric']} of {scores['score']:.2f}: {out}")
