"""Turns a job request into an order, or names everything that is wrong with it."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters, job_options
from otx_opt.entities.schema import Options, merged
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Pass
from otx_opt.modifiers.passes.files import stays_inside
from otx_opt.plugins import TASKS, USUAL_TASK
from otx_opt.recipe.choosing import resolve_recipe, with_recipe
from otx_opt.recipe.recipe import Recipe
from otx_opt_api.engine.order import Order
from otx_opt_api.intake.confinement import EXPORTED_SUFFIXES
from otx_opt_api.intake.facts import named, plan_of
from otx_opt_api.schemas import FieldProblem, Invalid, JobFacts, JobRequest, State
from otx_opt_api.service import Service
from otx_opt_api.wording import in_users_words

# Neither part can begin with a dot, so this is never a path that leads anywhere.
_HUB_MODEL = r"hf:[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}"
_MODELS = "Valid: timm:NAME, torchvision:NAME, smp:DECODER:ENCODER, hf:OWNER/NAME, or the id of a job that succeeded."
_DEEPEST = 16


def order_for(request: object, service: Service) -> tuple[Order, JobFacts]:
    if not isinstance(request, dict):
        raise _invalid_body("must be a JSON object, sent with 'Content-Type: application/json'")
    if _is_too_deep(request, _DEEPEST):
        raise _invalid_body(f"is nested more than {_DEEPEST} levels deep")
    try:
        json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise _invalid_body("holds NaN, infinity or half a character") from error
    return _Submission(request, service).order()


class _Submission:
    def __init__(self, request: dict[str, Any], service: Service) -> None:
        self._service, self._request = service, dict(request)
        if isinstance(request.get("hyperparameters"), dict):
            self._request["hyperparameters"] = merged({}, request["hyperparameters"])
        self._problems = [FieldProblem(field=key, message=text) for key, text in JobRequest.problems(self._request)]
        self._malformed = {problem.field.partition(".")[0] for problem in self._problems}
        self._order: dict[str, Any] = {}

    def order(self) -> tuple[Order, JobFacts]:
        task = self._given("task") or self._told_task()
        with self._checking("task"):
            self._check_task_options(TASKS.load(task).options)
        with self._checking("dataset"):
            self._find_dataset("dataset", "data", None if self._given("unlabelled") == self._given("dataset") else task)
        with self._checking("unlabelled"):
            self._find_dataset("unlabelled", "unlabelled", None)
        with self._checking("weights"):
            self._find_weights()
        with self._checking("model"):
            self._find_model(task)
        with self._checking("preset" if self._given("preset") and not self._given("recipe") else "recipe"):
            self._choose_recipe()
        with self._checking("hyperparameters"):
            Hyperparameters.parse(self._given("hyperparameters") or {}).preprocessing.require_workable()
        if self._problems:
            raise Invalid(self._problems)
        request = JobRequest.parse(self._request)
        order = Order(task=task, labels=request.labels, post_training_only=request.post_training_only, **self._order)
        order, facts = named(order, self._request, self._name_of)
        self._service.rehearsals.check(order, has_recipe=request.recipe is not None)
        return order, facts.model_copy(update=plan_of(order))

    def _told_task(self) -> str:
        """A dataset that was read as plain images says nothing about the task."""
        uploads, earlier = self._service.uploads, self._service.jobs.find(self._given("model") or "")
        weights, data = (uploads.find(field, self._given(field) or "") for field in ("weights", "dataset"))
        of_data = data and data.description["classes"] and data.description["task"]
        return (earlier and earlier.task) or (weights and weights.description.get("task")) or of_data or USUAL_TASK

    def _given(self, field: str) -> Any:
        return None if field in self._malformed else self._request.get(field)

    @contextmanager
    def _checking(self, field: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            lines = in_users_words(str(error), {}).splitlines()
            field = f"hyperparameters.{error.about}" if error.about and "." in error.about else field
            self._problems += [FieldProblem(field=field, message=line) for line in lines]
        except Invalid as error:
            self._problems += error.errors

    def _check_task_options(self, schema: type[Options]) -> None:
        given = self._request.get("hyperparameters")
        if isinstance(given, dict) and isinstance(own := given.get("task_options"), dict):
            for key, message in schema.problems(own, "task_options."):
                self._problems.append(FieldProblem(field=f"hyperparameters.task_options.{key}", message=message))

    def _find_dataset(self, field: str, key: str, task: str | None) -> None:
        if (given := self._given(field)) is None:
            return
        if upload := self._service.uploads.find("dataset", given):
            if task in TASKS.names():
                self._service.uploads.read_as(given, task)
            bounds = self._service.settings.upload_folder(given).relative_to(self._service.settings.data_dir)
            self._order |= {key: upload.path, f"{key}_bounds": str(bounds)}
        elif (found := self._listed(given)) and found[0].is_dir():
            self._order |= {key: str(found[0]), f"{key}_bounds": str(found[1])}
        else:
            raise InputError(f"There is no dataset '{given[:80]}'. Valid: {self._inputs('/v1/datasets', 'a folder')}")

    def _find_weights(self) -> None:
        if (given := self._given("weights")) is None:
            return
        if upload := self._service.uploads.find("weights", given):
            path = Path(upload.path)
        elif (found := self._listed(given)) and found[0].is_file():
            path = found[0]
        else:
            self._malformed.add("weights")
            raise InputError(f"There are no weights '{given[:80]}'. Valid: {self._inputs('/v1/weights', 'a file')}")
        self._order["model_path" if path.suffix.lower() in EXPORTED_SUFFIXES else "weights"] = str(path)

    def _find_model(self, task: str) -> None:
        service, given = self._service, self._given("model")
        if "model_path" in self._order:
            if given not in (None, self._given("weights")):
                raise InputError("These weights are a whole ONNX or IR model. Leave model out.")
        elif given is None:
            if not {"model", "weights"} & self._malformed:
                weights = self._order.get("weights")
                fitting = service.rehearsals.models_for(task, weights) if weights and task in TASKS.names() else []
                hint = f"The weights fit {' and '.join(fitting)}." if fitting else _MODELS
                suggestions = [{"model": each} for each in fitting]
                raise Invalid(
                    [FieldProblem(field="model", message=f"model is required. {hint}", suggestions=suggestions)]
                )
        elif earlier := service.jobs.find(given):
            if earlier.state != State.SUCCEEDED or earlier.task != task or earlier.kind == "export":
                raise InputError(f"Job {given} is a {earlier.task} job that is {earlier.state}. {_MODELS}")
            if "weights" in self._order:
                raise InputError("An earlier job's result brings its own weights. Leave weights out.")
            self._order["model_path"] = str(
                service.settings.result_folder(given).relative_to(service.settings.data_dir)
            )
        else:
            source, colon, name = given.partition(":")
            spec, known = source.lower() + colon + name, service.catalog.models(task)
            if source.lower() in ("python", "mm"):
                raise InputError(f"A {source}: model runs code, which the service never does. {_MODELS}")
            if task in TASKS.names() and spec not in known and not re.fullmatch(_HUB_MODEL, spec, re.ASCII):
                hint = "".join(f" Did you mean '{each}'?" for each in difflib.get_close_matches(spec[:80], known, 1))
                raise InputError(f"Unknown model '{given[:80]}'.{hint} {_MODELS}")
            self._order["model_spec"] = spec

    def _choose_recipe(self) -> None:
        shortcuts = {key: self._given(key) for key in ("preset", "time_limit")}
        options = job_options(self._given("hyperparameters"), **shortcuts)
        if (recipe := self._given("recipe")) is not None:
            # With a line break, text is never taken for a path.
            recipe = f"{recipe}\n" if isinstance(recipe, str) else Recipe.parse({"name": "custom"} | recipe)
        options = with_recipe(options, recipe, self._given("recipe_args"), self._given("preset"))
        for modifier in resolve_recipe(Hyperparameters.parse(options), "optimize").modifiers():
            if isinstance(modifier, Pass) and not all(map(stays_inside, modifier.paths_read())):
                raise InputError("A pass may read only what an earlier pass of the job wrote, by a relative path.")
        self._order["options"] = options

    def _name_of(self, stored_id: str) -> str | None:
        uploads = (self._service.uploads.find(kind, stored_id) for kind in ("dataset", "weights"))
        if upload := next(filter(None, uploads), None):
            return upload.description["name"]
        job = self._service.jobs.find(stored_id)
        return f"the result of {job.name or job.model_name}"[:200] if job else None

    def _listed(self, text: str) -> tuple[Path, Path] | None:
        """A path with its links followed, and the operator's folder that holds it."""
        with suppress(OSError, ValueError, RuntimeError):
            for folder in self._service.settings.allowed_folders if Path(text).is_absolute() else ():
                if (path := Path(text).resolve(strict=True)).is_relative_to(folder):
                    return path, folder
        return None

    def _inputs(self, call: str, kind: str) -> str:
        by_path = f", or {kind} within one that the operator lists" if self._service.settings.allowed_folders else ""
        return f"an id from {call}{by_path}."


def _invalid_body(reason: str) -> Invalid:
    return Invalid.of("body", f"The body {reason}.")


def _is_too_deep(value: object, room: int) -> bool:
    """A dotted key stands for as many levels as it has parts."""
    if isinstance(value, dict):
        return any(_is_too_deep(each, room - 1 - key.count(".")) for key, each in value.items()) if room >= 0 else True
    return room < 0 or (isinstance(value, list) and any(_is_too_deep(each, room - 1) for each in value))
