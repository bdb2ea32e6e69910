"""The calls that make a model."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt.entities.environment import OptimizationParameters, OptimizationType
from otx_opt.entities.hyperparameters import ExportOptions, job_options
from otx_opt.entities.model import ModelEntity
from otx_opt.entities.report import ExportRecord
from otx_opt.entities.schema import merged
from otx_opt.entrypoints.inputs import TRANSFORMED, Location, as_entity, make_task, open_dataset
from otx_opt.errors import BudgetNotMet, InputError
from otx_opt.files import atomic_path, check_new_folder, parse_yaml, write_with_parents
from otx_opt.launch import is_main_process
from otx_opt.pipeline.base_task import UNMET_FOLDER
from otx_opt.recipe.choosing import with_recipe
from otx_opt.recipe.recipe import Recipe
from otx_opt.recipe.variables import RecipeArgs

if TYPE_CHECKING:
    from torch import nn

_NO_RECIPE = {"name": "export", "stages": {"none": {"when": "never", "modifiers": {"quantize": {}}}}}


def optimize(
    model: Location | ModelEntity | nn.Module,
    data: Any = None,
    *,
    unlabelled: Location | None = None,
    validation_fn: Callable[..., Any] | None = None,
    max_drop: float | None = None,
    weights: Location | ModelEntity | None = None,
    out: Location | None = None,
    task: str | None = None,
    labels: Location | None = None,
    preset: str | None = None,
    recipe: Recipe | Location | None = None,
    recipe_args: RecipeArgs | None = None,
    teacher: Location | ModelEntity | None = None,
    runtime: str | None = None,
    time_limit: float | str | None = None,
    options: Mapping[str, Any] | None = None,
    post_training_only: bool = False,
    parameters: OptimizationParameters | None = None,
) -> ModelEntity:
    """Returns the fastest model found that loses at most `max_drop` points (1 by default).

    `data` is a folder, a `DatasetEntity`, a torch dataset, or a mapping such as `{"train": ..., "val": ...}`
    of torch datasets. `options` holds further hyperparameters, nested or by dotted key. With `out`, the
    entity is saved there too, and a stopped job goes on where it was when it is called again.

    `unlabelled` is a folder of further images, or the only ones. `validation_fn(model, pairs)` gives a score of
    your own, as for NNCF's accuracy control.
    """
    options = job_options(options, max_drop=max_drop, preset=preset, time_limit=time_limit, runtime=runtime)
    parameters = parameters or OptimizationParameters(resume=True)
    parameters = replace(parameters, validation_fn=validation_fn or parameters.validation_fn)
    kind = OptimizationType.POT if post_training_only else OptimizationType.NNCF
    with _saving(out) as (work, entity):
        runner = make_task(model, weights, task, data, with_recipe(options, recipe, recipe_args, preset), work, teacher)
        entity.train_dataset = open_dataset(type(runner), data, labels, unlabelled)
        runner.optimize(kind, entity.train_dataset, entity, parameters)
    return entity


def train(
    model: Location | ModelEntity | nn.Module,
    data: Any,
    *,
    epochs: int | None = None,
    weights: Location | ModelEntity | None = None,
    out: Location | None = None,
    task: str | None = None,
    labels: Location | None = None,
    recipe: Recipe | Location | None = None,
    recipe_args: RecipeArgs | None = None,
    teacher: Location | ModelEntity | None = None,
    time_limit: float | str | None = None,
    options: Mapping[str, Any] | None = None,
    parameters: OptimizationParameters | None = None,
) -> ModelEntity:
    """Fine-tunes a model on `data`, without a budget. The arguments are those of `optimize`.

    Under torchrun, only the first process gets a filled entity.
    """
    options = with_recipe(job_options(options, epochs=epochs, time_limit=time_limit), recipe, recipe_args)
    with _saving(out if is_main_process() else None) as (work, entity):
        runner = make_task(model, weights, task, data, options, work, teacher)
        entity.train_dataset = open_dataset(type(runner), data, labels)
        runner.train(entity.train_dataset, entity, parameters or OptimizationParameters(resume=True))
    return entity


def transform(
    model: Location | ModelEntity | nn.Module,
    data: Any,
    config: Recipe | Location,
    *,
    out: Location | None = None,
    max_drop: float = 100,
    **arguments: Any,
) -> ModelEntity:
    """Runs a file of passes, and scores the result against the original. Other arguments are those of `optimize`.

    `out` gets the passes' files, and the entity as `transformed_ckpt`.
    """
    if not out:
        return optimize(model, data, recipe=config, max_drop=max_drop, **arguments)
    check_new_folder(folder := Path(out).resolve())
    shutil.rmtree(whole := folder.with_name(f".{folder.name}.whole"), ignore_errors=True)
    try:
        entity = optimize(model, data, recipe=config, max_drop=max_drop, out=whole, **arguments)
    except BudgetNotMet:
        if whole.exists():
            whole.replace(folder)
        raise
    with atomic_path(folder) as staging:
        for key in [key for key in entity.data_keys if key.startswith("passes/")]:
            write_with_parents(staging / key.removeprefix("passes/"), entity.get_data(key))
            entity.delete_data(key)
        entity.save(staging / TRANSFORMED)
    entity.folder = folder / TRANSFORMED
    shutil.rmtree(whole)
    return entity


def export(
    model: Location | ModelEntity | nn.Module,
    out: Location,
    data: Any = None,
    *,
    max_drop: float | None = None,
    weights: Location | ModelEntity | None = None,
    task: str | None = None,
    labels: Location | None = None,
    recipe: Recipe | Location | None = None,
    recipe_args: RecipeArgs | None = None,
    options: Mapping[str, Any] | None = None,
    parameters: OptimizationParameters | None = None,
    **export_options: Any,
) -> ExportRecord:
    """Writes a deployment folder, if the export keeps the budget in its own runtime.

    `export_options` are `format`, `precision`, `batch`, `image_size`, `dynamic_size`, `embed_preprocessing`,
    `layout` and `interface`. An entity brings its job's data, metric and budgets as defaults. A recipe is applied at
    once, without training.
    """
    check_new_folder(Path(out))
    inherited: dict[str, Any] = {}
    unlabelled = None
    if parent := as_entity(model) or as_entity(weights):
        stored, before = parse_yaml(parent.get_data("config.yaml").decode(), "config.yaml"), parent.configuration
        if data is None and stored["data"]:
            data, labels = Path(stored["data"]), labels or stored["labels"]
        elif data is None:
            unlabelled, labels = stored.get("unlabelled"), labels or stored["labels"]
        kept = {"nncf_optimization": True, "task_options": True, "job": {"metric", "budgets", "seed"}}
        inherited = before.configurable_parameters.model_dump(include=kept)  # type: ignore[arg-type]
    if data is None and not unlabelled:
        raise InputError("An export is scored on validation images, so it needs the data.")
    chosen = {"job.exports": [ExportOptions.parse(export_options).model_dump(exclude_unset=True)]}
    options = job_options(merged(merged(inherited, options or {}), chosen), max_drop=max_drop)
    options = with_recipe(options, recipe or Recipe.parse(_NO_RECIPE), recipe_args)
    runner = make_task(model, weights, task, data, options)
    return runner.export(open_dataset(type(runner), data, labels, unlabelled), Path(out).resolve(), parameters)


def pick(
    result: Location | ModelEntity, candidate: str, *, max_drop: float | None = None, out: Location | None = None
) -> ModelEntity:
    """Makes an entity of another candidate on a finished job's front. It must keep the budget, or `max_drop`."""
    from otx_opt.pipeline.picking import pick_candidate

    entity = pick_candidate(Path(result) if isinstance(result, str) else result, candidate, max_drop)
    if out:
        entity.save(out)
    return entity


def work_folder(out: Location) -> Path:
    """Beside the result rather than in it, so that the result can appear in one step."""
    folder = Path(out).resolve()
    return folder.with_name(f".{folder.name}.work")


@contextmanager
def _saving(out: Location | None) -> Iterator[tuple[Path | None, ModelEntity]]:
    if out:
        check_new_folder(Path(out))
    work, entity = work_folder(out) if out else None, ModelEntity()
    try:
        yield work, entity
    except BudgetNotMet as error:
        if out and work and error.report:
            (work / UNMET_FOLDER).replace(Path(out).resolve())
            shutil.rmtree(work)
        raise
    finally:
        if work and work.is_dir() and not any(work.iterdir()):
            work.rmdir()
    if out and work:
        # By way of the work folder, so that what a kill leaves half-written is cleared away with it.
        shutil.rmtree(whole := work / "accepted", ignore_errors=True)
        entity.save(whole)
        check_new_folder(Path(out))
        entity.folder = whole.replace(Path(out).resolve())
        shutil.rmtree(work)
