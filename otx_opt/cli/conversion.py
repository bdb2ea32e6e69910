"""The commands that turn a model into another form."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import otx_opt
from otx_opt.cli import flags
from otx_opt.cli.jobs import misses_in_json, show_report


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A model entity's folder, or any model spec.")],
    out: flags.Out,
    format: Annotated[str, Option(help="openvino, onnx, torchscript or torch_export.")] = "openvino",
    precision: Annotated[str | None, Option(help="fp32, fp16 or int8.", show_default="the model's")] = None,
    batch: Annotated[str | None, Option(metavar="N|dynamic", show_default="1")] = None,
    interface: Annotated[str, Option(help="otx_opt, or original: called as the model's own file is.")] = "otx_opt",
    image_size: Annotated[str | None, Option(metavar="HxW", show_default="the model's")] = None,
    dynamic_size: Annotated[bool, Option("--dynamic-size", help="Take images of any size.")] = False,
    embed_preprocessing: Annotated[
        bool, Option("--embed-preprocessing", help="Take 8-bit RGB photos of any size, and prepare them in the file.")
    ] = False,
    layout: Annotated[str, Option(help="plain, or hub: with a model card and the float weights.")] = "plain",
    data: Annotated[Path | None, Option(help="To score the export on.", show_default="the entity's job's")] = None,
    max_drop: Annotated[float | None, Option(metavar="POINTS", show_default="the entity's budget, or 1")] = None,
    recipe: Annotated[Path | None, Option(help="Applied at once, without training.")] = None,
    recipe_args: flags.RecipeArgs = None,
    weights: flags.Weights = None,
    task: flags.Task = None,
    labels: flags.Labels = None,
    assignments: flags.Assignments = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a model for deployment, if it keeps the budget in its own runtime."""
    from otx_opt.cli.display import showing_progress
    from otx_opt.cli.settings import assigned

    given: dict[str, Any] = {"format": format, "precision": precision, "layout": layout, "interface": interface}
    given |= {"batch": batch} if batch else {}
    given |= {"image_size": image_size, "dynamic_size": dynamic_size, "recipe": recipe, "recipe_args": recipe_args}
    given |= {"embed_preprocessing": embed_preprocessing}
    given |= {"weights": weights, "task": task, "labels": labels, "options": assigned(assignments or [])}
    with misses_in_json(as_json), showing_progress(resume=False, started=time.monotonic()) as parameters:
        record = otx_opt.export(model, out, data, max_drop=max_drop, parameters=parameters, **given)
    if as_json:
        print(json.dumps({"verdict": "accepted", **record.model_dump(mode="json"), "out": str(out)}))
    else:
        print(f"{record.name} scores {record.score:.2f} in {record.runtime}, a drop of {record.drop:.2f}: {out}")


def transform(
    model: Annotated[str, Option(metavar="SPEC", help="As for optimize.")],
    data: Annotated[Path, Option(help=flags.DATA_HELP)],
    config: Annotated[Path, Option(help="The passes, in MASE's TOML or as a recipe.")],
    out: flags.Out,
    weights: flags.Weights = None,
    task: flags.Task = None,
    labels: flags.Labels = None,
    max_drop: Annotated[float, Option(metavar="POINTS", help="An accuracy budget.", show_default="none")] = 100,
    assignments: flags.Assignments = None,
) -> None:
    """Inspect and change a model pass by pass, and score the result."""
    from otx_opt.cli.display import showing_progress
    from otx_opt.cli.settings import assigned

    given: dict[str, Any] = {"weights": weights, "task": task, "labels": labels, "options": assigned(assignments or [])}
    with showing_progress(resume=True, started=time.monotonic()) as parameters:
        entity = otx_opt.transform(model, data, config, out=out, max_drop=max_drop, parameters=parameters, **given)
    show_report(entity.report, out / "transformed_ckpt")
