"""What a job may ask for."""

from typing import Any

from fastapi import APIRouter, HTTPException
from pydantic import Field, create_model

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import Options
from otx_opt.errors import InputError, unknown_name
from otx_opt.plugins import TASKS, task_descriptions
from otx_opt.recipe.presets import preset_names, read_preset
from otx_opt.recipe.recipe import Recipe, StageOptions
from otx_opt_api.problems import documented
from otx_opt_api.schemas import Preset, Task
from otx_opt_api.service import TheService

router = APIRouter(tags=["options"])


@router.get("/tasks")
def list_tasks() -> list[Task]:
    tasks = [
        Task(name=name, description=text, options_schema=_task_schema(name))
        for name, text in task_descriptions().items()
    ]
    loadable = TASKS.loadable()
    for each in (each for each in tasks if each.name in loadable):
        each.resizes, each.export_formats = (
            list(loadable[each.name].resizes()),
            list(loadable[each.name].export_formats),
        )
    return tasks


@router.get("/tasks/{task}/models", responses=documented(404))
def list_models(service: TheService, task: str) -> list[str]:
    """The library models that a job of this task may name. `hf:` models are not listed."""
    if task not in TASKS.names():
        raise HTTPException(404, unknown_name("task", task[:80], TASKS.names()))
    return service.catalog.models(task)


@router.get("/presets")
def list_presets() -> list[Preset]:
    recipes = (Recipe.parse(read_preset(name)) for name in preset_names())
    return [
        Preset(
            name=recipe.options.name,
            description=recipe.options.description,
            recipe=recipe.data,
            options_schema=_changes_schema(recipe),
        )
        for recipe in recipes
        if recipe.options.mode == "optimize"
    ]


def _task_schema(name: str) -> dict[str, Any]:
    try:
        own = TASKS.load(name).options
    except InputError:  # its description says why
        own = Options
    description = Hyperparameters.model_fields["task_options"].description
    group: Any = (own, Field(default_factory=dict, description=description))
    return create_model("Hyperparameters", __base__=Hyperparameters, task_options=group).model_json_schema()


def _changes_schema(recipe: Recipe) -> dict[str, Any]:
    def group(name: str, parts: dict[str, type], base: type[Options] = Options) -> type[Options]:
        fields: dict[str, Any] = {key: (kind, Field(default_factory=dict)) for key, kind in parts.items()}
        return create_model(name, __base__=base, **fields)

    stages = {}
    for stage in recipe.stages:
        kinds = dict(zip(stage.keys, map(type, stage.modifiers), strict=True))
        stages[stage.name] = group(stage.name, {"modifiers": group(f"{stage.name}_modifiers", kinds)}, StageOptions)
    return group(recipe.options.name, {"stages": group("stages", dict(stages))}).model_json_schema()
