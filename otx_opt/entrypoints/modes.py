"""The run modes: train, eval, train_and_eval and eval_all, under a params file."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import OptimizationParameters
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.model import ModelEntity
from otx_opt.entities.params import LOADER_KEYS, Params, with_paths_from
from otx_opt.entities.run_config import RunConfig
from otx_opt.entities.schema import merged
from otx_opt.entrypoints.inputs import Location, as_entity, local_file, make_task, task_for
from otx_opt.entrypoints.making import train
from otx_opt.entrypoints.mode_data import ParamsFunction, data_source, dataset_for
from otx_opt.errors import InputError, some_of
from otx_opt.files import atomic_path, check_new_folder, read_yaml, remove_half_written
from otx_opt.launch import is_main_process
from otx_opt.pipeline.base_task import BaseTask
from otx_opt.plugins import TASKS
from otx_opt.quiet import quiet_libraries
from otx_opt.recipe.choosing import with_recipe
from otx_opt.recipe.recipe import Recipe

logger = logging.getLogger("otx_opt")
# Of a section that a function of the user's reads, these keys are ours too.
_SHARED_KEYS = {
    "model": ("task", "mixed_precision", "teacher"),
    "train_input": ("batch_size",),
    "eval_input": ("batch_size",),
}
_PLAIN_TRAINING = {"name": "training", "modifiers": {"epoch_range": {"start_epoch": 0, "end_epoch": -1}}}


@dataclass
class RunResult:
    metric: str = ""
    scores: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `step` and a `score`: for every checkpoint that was evaluated, or every round."""
    model: ModelEntity | None = None
    """What training ended with."""


def run(
    model_fn: ParamsFunction | None,
    train_data_fn: ParamsFunction | None,
    eval_data_fn: ParamsFunction | None,
    params: Mapping[str, Any] | Location,
    default_params_fn: ParamsFunction | None = None,
    *,
    out: Location | None = None,
    options: Mapping[str, Any] | None = None,
    parameters: OptimizationParameters | None = None,
) -> RunResult:
    """Runs `runconfig.mode`. Each function gets the params; where one is None, its section says what to load.

    `model_fn` returns a module or a spec, and a data function a torch dataset, a DataLoader or a folder.
    `default_params_fn` fills in the params first, in place or by returning them.
    """
    given = copy.deepcopy(dict(params)) if isinstance(params, Mapping) else read_yaml(Path(params))
    given = {key: value for key, value in given.items() if value is not None}
    given = (default_params_fn and default_params_fn(given)) or given
    own = {"model": model_fn, "train_input": train_data_fn, "eval_input": eval_data_fn}
    parsed = Params.parse(_our_part(given, [name for name, function in own.items() if function]))
    config = parsed.runconfig = parsed.runconfig.model_copy(
        update={"model_dir": parsed.runconfig.model_dir or Path("model_dir")}
    )
    if config.mode is None:
        raise InputError("runconfig.mode is required. Valid: train, eval, train_and_eval, eval_all.")
    if config.logging:
        logger.setLevel(config.logging.upper())
    if (model := _seeded(model_fn, given, config) if model_fn else parsed.model.name) is None:
        raise InputError("model.name is required: a spec such as timm:resnet18.a1_in1k.")

    task = TASKS.load(parsed.model.task or task_for(model, parsed.train_input.data_dir or parsed.eval_input.data_dir))
    training = data_source(train_data_fn, given, parsed.train_input) if config.trains else None
    evaluation = data_source(eval_data_fn, given, parsed.eval_input)
    options = merged(merged(merged({}, parsed.hyperparameters), parsed.as_hyperparameters()), options or {})
    # Without data of its own, evaluation takes the validation split of the training data.
    if not eval_data_fn and not train_data_fn and parsed.eval_input.data_dir in (None, parsed.train_input.data_dir):
        training, evaluation = training or evaluation or data_source(None, given, parsed.train_input), None
    elif evaluation is None and config.mode != "train":
        raise InputError(f"The mode {config.mode} needs evaluation data.")
    seed = Hyperparameters.parse({"job": options.get("job", {})}).job.seed
    dataset = dataset_for(task, parsed, training, evaluation, seed)
    if config.trains:
        return _train(model, task, dataset, parsed, options, given, out, parameters or OptimizationParameters())
    return _evaluate(model, task, dataset, parsed, options, given)


def _seeded(model_fn: ParamsFunction, given: dict[str, Any], config: RunConfig) -> Any:
    import torch

    with torch.random.fork_rng(devices=[], enabled=config.seed is not None):
        if config.seed is not None:
            torch.manual_seed(config.seed)
        return model_fn(given)


def _our_part(given: dict[str, Any], read_by_functions: list[str]) -> dict[str, Any]:
    ours = {key: value for key, value in given.items() if key in Params.model_fields or not read_by_functions}
    for name, shared in _SHARED_KEYS.items():
        if isinstance(section := ours.get(name), Mapping):
            if name in read_by_functions:
                ours[name] = {key: value for key, value in section.items() if key in shared}
            elif passed_over := [key for key in section if key in LOADER_KEYS]:
                logger.warning(
                    "The runner loads its own batches, and passes over %s of %s.", some_of(passed_over), name
                )
                ours[name] = {key: value for key, value in section.items() if key not in LOADER_KEYS}
    return ours


def _train(
    model: Any,
    task: type[BaseTask],
    dataset: DatasetEntity,
    params: Params,
    options: dict[str, Any],
    given: dict[str, Any],
    out: Location | None,
    parameters: OptimizationParameters,
) -> RunResult:
    config, weights = params.runconfig, params.model.weights
    if out and is_main_process():
        check_new_folder(Path(out))
    start = _start_checkpoint(config)
    if config.is_pretrained_checkpoint:
        weights, start = str(start), None
    options = _with_its_recipe(params, options, start)
    with _own_folder(config, given, options):
        if is_main_process():
            remove_half_written(Path(str(config.model_dir)), "*.mdl", "model_[0-9]*")
        if config.last_entity.exists():  # a kill may fall between saving it and deleting the marker
            config.missing_entity_marker.unlink(missing_ok=True)
        config = config.model_copy(update={"checkpoint_path": start and str(start)})
        arguments = {"weights": weights, "task": task.name, "teacher": params.model.teacher, "options": options}
        entity = train(model, dataset, **arguments, parameters=replace(parameters, run_config=config, resume=False))  # type: ignore[arg-type]
        if not is_main_process():
            return RunResult()
        scores = json.loads(entity.get_data("training.json"))
        result = _saved(RunResult(scores["metric"], scores["evaluations"], entity), config)
        entity.save(out or config.last_entity)  # last, since it marks the run as finished
        config.missing_entity_marker.unlink(missing_ok=True)
        return result


def _start_checkpoint(config: RunConfig) -> Path | None:
    existing = list(config.checkpoints().values())
    if config.checkpoint_path:
        return local_file(config.checkpoint_path)
    if config.trains and config.unfinished_checkpoint.exists() and config.autoload_last_checkpoint:
        # A kill may fall between writing a numbered one and deleting this.
        existing = sorted([*existing[-1:], config.unfinished_checkpoint], key=lambda file: file.stat().st_mtime)
    return existing[-1] if existing and config.autoload_last_checkpoint else None


def _with_its_recipe(params: Params, options: dict[str, Any], start: Path | None) -> dict[str, Any]:
    """A run that goes on from a checkpoint goes on with its recipe."""
    from otx_opt.network.checkpoint import read_checkpoint

    config, saved = params.runconfig, read_checkpoint(start) if start else {}
    if start and "training" not in saved:
        raise InputError(f"{start} holds no optimizer. To start from it, set runconfig.is_pretrained_checkpoint.")
    # The other processes may come here when the first has already begun to save.
    last = max(config.checkpoints(), default=-1) if is_main_process() else -1
    if last > (saved["training"]["step"] if saved else -1):
        raise InputError(
            f"{config.model_dir} holds checkpoints up to step {last}, which this run would write over. "
            "Name another model_dir, or go on from the last by leaving checkpoint_path out."
        )
    stored = Recipe.load(f"{saved['recipe']}\n") if saved else None
    source = params.recipe or stored or Recipe.parse(_PLAIN_TRAINING)
    options = with_recipe(options, source, params.recipe_args if params.recipe else None)
    recipe = Recipe.parse(options["recipe"])
    if len(recipe.timeline) < len(recipe.modifiers()):
        raise InputError("With a model_dir, a recipe may hold only scheduled modifiers.")
    if stored and stored.timeline != recipe.timeline:
        raise InputError(
            f"{start} was trained with another recipe. "
            "Set runconfig.is_pretrained_checkpoint, and name another model_dir."
        )
    if not config.sets_length and not recipe.max_epochs:
        raise InputError("runconfig needs one of num_epochs, num_steps and max_steps.")
    return options


def _evaluate(
    model: Any,
    task: type[BaseTask],
    dataset: DatasetEntity,
    params: Params,
    options: dict[str, Any],
    given: dict[str, Any],
) -> RunResult:
    from otx_opt.network.checkpoint import find_checkpoint
    from otx_opt.pipeline.evaluation import score_as_it_stands

    config, result = params.runconfig, RunResult()
    files: list[Path | None] = (
        [*config.checkpoints().values()] if config.mode == "eval_all" else [_start_checkpoint(config)]
    )
    if not files:
        raise InputError(f"eval_all finds no checkpoint_STEP.mdl in {config.model_dir}.")
    if files == [None] and not params.model.weights and not isinstance(model, str | Path):
        logger.warning(
            "There is no checkpoint in %s, so the model is evaluated as model_fn built it.", config.model_dir
        )
    with _own_folder(config, given, options, lock=False), quiet_libraries():
        for file in files:
            # A checkpoint that began as an entity holds all that rebuilding it takes.
            runner = make_task(
                None if file and as_entity(model) else model, file or params.model.weights, task.name, None, options
            )
            result.metric, score = score_as_it_stands(runner, runner.task_environment, dataset)
            step = ((file and find_checkpoint(file)) or {}).get("training", {}).get("step")
            result.scores.append({"step": step, "score": score, "checkpoint": file and file.name})
            logger.info("%s: %s %.2f", file.name if file else "The model", result.metric, score)
    return _saved(result, config)


@contextmanager
def _own_folder(
    config: RunConfig, given: dict[str, Any], options: dict[str, Any], *, lock: bool = True
) -> Iterator[None]:
    """Saves the resolved parameters. One run at a time may train there."""
    if not is_main_process():
        yield
        return
    folder = Path(str(config.model_dir), str(config.mode))
    hyperparameters = Hyperparameters.parse(options).model_dump(mode="json", exclude={"recipe"})
    resolved = with_paths_from(Path.cwd(), given)
    resolved |= {"runconfig": config.model_dump(mode="json"), "hyperparameters": hyperparameters}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder.parent / ".lock" if lock else folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is working in {config.model_dir}.") from error
    with held:
        with atomic_path(folder / f"params_{config.mode}.yaml") as staging:
            plain = json.loads(json.dumps(resolved, default=str))  # a user's params may hold anything
            staging.write_text(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), encoding="utf-8")
        yield


def _saved(result: RunResult, config: RunConfig) -> RunResult:
    if result.scores:
        with atomic_path(Path(str(config.model_dir), str(config.mode), "scores.json")) as staging:
            staging.write_text(json.dumps({"metric": result.metric, "scores": result.scores}, indent=2))
    return result
