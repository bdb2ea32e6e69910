"""The commands that use a model, or list what is installed."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import otx_opt
from otx_opt.cli.flags import DATA_HELP, AsJson, Assignments, Labels, Preset, RecipeArgs, Task, Weights
from otx_opt.errors import InputError

ModelDir = Annotated[Path, Argument(metavar="MODEL_DIR", help="A model entity's folder.")]
recipe = Typer(help="Look at a recipe.", no_args_is_help=True)


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="A model entity's folder, or any model spec.")],
    data: Annotated[Path, Option(help=DATA_HELP)],
    split: Annotated[str | None, Option(help="train, val or test.", show_default="val")] = None,
    labels: Labels = None,
    metric: Annotated[str | None, Option(help="Another of the task's metrics.", show_default="the job's")] = None,
    weights: Weights = None,
    task: Task = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: a result on its own file, and any other as `optimize` would score it."""
    from otx_opt.cli.settings import assigned

    given: dict[str, Any] = {"weights": weights, "task": task, "options": assigned(assignments or [])}
    result = otx_opt.evaluate(model, data, split=split, labels=labels, metric=metric, **given)
    repeat = " (a repeat: these test images were scored before)" if result.get("repeat") else ""
    print(
        json.dumps(result)
        if as_json
        else f"{result['metric']} {result['score']:.2f} on {result['images']} images{repeat}"
    )


def predict(
    model: ModelDir,
    images: Annotated[list[Path], Argument(metavar="IMAGE...")],
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for the images with their boxes or masks drawn in.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model's OpenVINO file on images."""
    import numpy as np
    from PIL import Image

    from otx_opt.entrypoints.inputs import open_entity
    from otx_opt.plugins import TASKS

    entity = open_entity(model)
    task = TASKS.load(entity.task)
    if draw and draw.exists() and (draw.is_file() or any(draw.iterdir())):
        raise InputError(f"{draw} already holds files. Name a new or empty folder.")
    distinct = len({image.stem.casefold() for image in images}) == len(images)
    predictions = otx_opt.predict(entity, images, draw=draw is not None)
    for number, (image, prediction) in enumerate(zip(images, predictions, strict=True), 1):
        masks = {key: value for key, value in prediction.items() if isinstance(value, np.ndarray)}
        if draw:
            draw.mkdir(parents=True, exist_ok=True)
            stem = image.stem if distinct else f"{number}-{image.stem}"
            prediction.pop("picture").save(draw / f"{stem}.png")
            for key, mask in masks.items():
                Image.fromarray(mask).save(draw / f"{stem}.{key}.png")
        line = {"image": str(image)} | {key: value for key, value in prediction.items() if key not in masks}
        print(json.dumps(line, ensure_ascii=False) if as_json else f"{image}\t{task.caption(prediction)}", flush=True)


def presets(
    name: Annotated[str | None, Argument(help="Print this one, as a file for --recipe.")] = None,
) -> None:
    """List the presets."""
    import yaml

    from otx_opt.recipe.presets import preset_names, read_preset

    if name:
        print(yaml.safe_dump(read_preset(name), sort_keys=False), end="")
    else:
        _print_pairs({each: read_preset(each)["description"] for each in preset_names()})


def tasks(status: Annotated[bool, Option("--status", help="Show what each supports.")] = False) -> None:
    """List the installed tasks."""
    from otx_opt.plugins import TASKS, task_descriptions
    from otx_opt.report.features import feature_table

    if status:
        print(feature_table(TASKS.loadable()), end="")
    else:
        _print_pairs(task_descriptions())


@recipe.command()
def show(
    file: Annotated[Path, Argument(metavar="FILE", help="Ours, SparseML's, OTX's or MASE's.")],
    recipe_args: RecipeArgs = None,
    preset: Preset = None,
    as_yaml: Annotated[bool, Option("--yaml", help="Print it in our own format.")] = False,
) -> None:
    """Check a recipe, and print its timeline."""
    from rich.console import Console

    from otx_opt.cli.timeline import timeline_view

    loaded = otx_opt.Recipe.load(file, recipe_args, otx_opt.Hyperparameters.parse({"job": {"preset": preset}}))
    if as_yaml:
        print(loaded.to_yaml(), end="")
    else:
        Console().print(timeline_view(loaded))


def _print_pairs(pairs: dict[str, str]) -> None:
    width = max(map(len, pairs), default=0)
    for name, text in pairs.items():
        print(f"{name:{width}}  {text}")
