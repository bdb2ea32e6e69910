"""The command that trains and evaluates without a budget."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import otx_opt
from otx_opt.cli import flags
from otx_opt.cli.jobs import show_training, train_and_show
from otx_opt.errors import InputError


def run(
    mode: Annotated[str | None, Option("--mode", "-m", help="train, eval, train_and_eval or eval_all.")] = None,
    params: Annotated[Path | None, Option("--params", "-p", help="A YAML file with a runconfig.")] = None,
    model_dir: Annotated[
        Path | None, Option("--model-dir", "--model_dir", "-o", help="For checkpoints and logs.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A new folder for the trained model.", show_default="in --model-dir")
    ] = None,
    model: flags.Model = None,
    weights: flags.Weights = None,
    data: flags.Data = None,
    task: flags.Task = None,
    labels: flags.Labels = None,
    epochs: Annotated[int | None, Option(show_default="the recipe's or the runconfig's, or else 5")] = None,
    checkpoint_path: Annotated[
        str | None, Option("--checkpoint-path", "--checkpoint_path", show_default="the last")
    ] = None,
    device: Annotated[str | None, Option(help="CPU or GPU.", show_default="GPU if there is one")] = None,
    time_limit: flags.TimeLimit = None,
    recipe: flags.RecipeFile = None,
    recipe_args: flags.RecipeArgs = None,
    teacher: flags.Teacher = None,
    loggers: flags.Loggers = None,
    download: flags.Download = False,
    config: flags.Config = None,
    assignments: flags.Assignments = None,
    resume: flags.Resume = True,
) -> None:
    """Train or evaluate a model, with or without a recipe."""
    display: dict[str, Any] = {"resume": resume, "started": time.monotonic()}
    from otx_opt.cli.settings import assigned, job_arguments
    from otx_opt.entities.params import Params
    from otx_opt.entities.schema import merged

    if not (params or model_dir or checkpoint_path) and str(mode).lower() == "train":
        if out is None:
            raise InputError("--out is required, unless there is a --model-dir or a --params file.")
        given: dict[str, Any] = {"model": model, "weights": weights, "data": data, "task": task, "labels": labels}
        given |= {"epochs": epochs, "time_limit": time_limit, "recipe": recipe, "recipe_args": recipe_args}
        arguments = job_arguments(given | {"teacher": teacher}, config, assignments or [], download=download)
        arguments.pop("post_training_only", None)
        on_device = Params.parse({"runconfig": {"target_device": device}}).as_hyperparameters()
        arguments["options"] = merged(arguments["options"], on_device)
        train_and_show(arguments, out, **display, loggers=loggers or [])
        return
    if config:
        raise InputError(
            "With a model_dir, options go into the params file, under `hyperparameters`. Leave --config out."
        )
    if checkpoint_path and str(mode).lower() == "eval_all":
        raise InputError("eval_all takes every checkpoint in the model_dir. Leave --checkpoint-path out.")

    stored, changes = _read_params(params, model), assigned(assignments or [])
    options = {key: changes.pop(key) for key in list(changes) if key not in Params.model_fields or key == "recipe"}
    flagged = {
        "runconfig.mode": mode,
        "runconfig.model_dir": model_dir,
        "runconfig.num_epochs": epochs,
        "runconfig.checkpoint_path": checkpoint_path,
        "runconfig.target_device": device,
        "runconfig.loggers": loggers,
        "runconfig.autoload_last_checkpoint": None if resume else False,
        "model.name": model,
        "model.weights": weights,
        "model.task": task,
        "model.labels": labels,
        "model.teacher": teacher,
        "train_input.data_dir": data,
        "train_input.download": download or None,
        "eval_input.data_dir": data,
        "eval_input.download": download or None,
        "hyperparameters.job.time_limit": time_limit,
        "recipe": recipe,
        "recipe_args": recipe_args,
    }
    flagged = {key: str(each) if isinstance(each, Path) else each for key, each in flagged.items() if each is not None}
    flagged |= {"runconfig.num_steps": None} if epochs else {}
    _run_and_show(merged(merged(stored, changes), flagged), out, options, display)


def _read_params(file: Path | None, model_flag: str | None) -> dict[str, Any]:
    from otx_opt.cli.settings import refuse_code
    from otx_opt.entities.params import with_paths_from
    from otx_opt.entities.schema import merged
    from otx_opt.files import read_yaml

    params = with_paths_from(file.parent, merged({}, read_yaml(file))) if file else {}
    if file and isinstance(params.get("model"), dict):
        refuse_code(params["model"].get("name"), file, model_flag)
    return params


def _run_and_show(params: dict[str, Any], out: Path | None, options: dict[str, Any], display: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.markup import escape
    from rich.table import Table
    from rich.text import Text

    from otx_opt.cli.display import showing_progress

    with showing_progress(**display) as parameters:
        result = otx_opt.run(None, None, None, params, out=out, options=options, parameters=parameters)
    if result.scores:
        table = Table("Step", escape(result.metric), "Checkpoint")
        for each in result.scores:
            table.add_row(str(each["step"] or ""), f"{each['score']:.2f}", Text(each.get("checkpoint") or ""))
        Console().print(table)
    if result.model:
        show_training(result.model)
