"""Opens a job in a child process before it is queued, so that its mistakes are answered at once."""

import hashlib
import json
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from otx_opt.errors import InputError, concerning
from otx_opt.plugins import TASKS
from otx_opt_api.engine.order import Order
from otx_opt_api.processes import give_way, read_in_child
from otx_opt_api.schemas import Invalid
from otx_opt_api.wording import in_users_words

# A hub model's download may take longer, and is then left to the job.
_SECONDS = 50
_MOST_REMEMBERED = 1000


class Rehearsals:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir, self._passed, self._one_at_a_time = data_dir, dict[str, None](), threading.Lock()

    def check(self, order: Order, *, has_recipe: bool) -> None:
        """Raises `Invalid` for what is sure to fail. If the rehearsal itself fails, the job may still work."""
        if (key := _without_what_always_works(order)) in self._passed:
            return
        with self._one_at_a_time:
            try:
                if key not in self._passed:
                    self._run(["recipe" if has_recipe else "preset"], order.model_dump_json().encode())
            except Invalid:
                raise
            except HTTPException:
                return
            self._passed = dict.fromkeys([*self._passed, key][-_MOST_REMEMBERED:])

    def models_for(self, task: str, weights: str) -> list[str]:
        with self._one_at_a_time, suppress(HTTPException):
            return self._run([task, weights], b"")["models"]
        return []

    def _run(self, arguments: list[str], given: bytes) -> dict[str, Any]:
        return read_in_child(__name__, [str(self._data_dir), *arguments], given, _SECONDS)


def _without_what_always_works(order: Order) -> str:
    """So that a job with another name, budget or time limit is not rehearsed again."""
    content = order.model_dump(exclude={"subject", "names"})
    content["options"].setdefault("job", {}).pop("time_limit", None)
    content["options"].setdefault("nncf_optimization", {}).pop("maximal_accuracy_degradation", None)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _rehearse(order: Order, root: Path, folder: Path) -> None:
    from otx_opt.entities.environment import OptimizationParameters, OptimizationType
    from otx_opt.entrypoints.inputs import make_task, open_dataset
    from otx_opt_api.engine.inputs import model_in, open_data

    task = make_task(**model_in(order, root), task=order.task, data=None, options=order.options)
    with concerning("data"):
        dataset = open_dataset(type(task), **open_data(order, root, folder))
    kind = OptimizationType.POT if order.post_training_only else OptimizationType.NNCF
    task.rehearse(kind, dataset, OptimizationParameters(confined=True))


def _refusal(error: InputError, order: Order, recipe_field: str) -> dict[str, Any] | None:
    if not error.about or _is_for_want_of_a_hub(error):
        return None
    fields = {"data": "labels" if order.labels else "dataset", "recipe": recipe_field, "weights": "weights"}
    fields["model"] = "weights" if order.model_path and "uploads" in Path(order.model_path).parts[:1] else "model"
    suggestions = [{"model": each} for each in error.fitting_models]
    return {"field": fields.get(error.about, f"hyperparameters.{error.about}"), "suggestions": suggestions}


def _is_for_want_of_a_hub(error: BaseException) -> bool:
    """A worker may reach the hub where the server does not. That a model does not exist there is sure."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return "the connection" in str(error) and not any("RepositoryNotFound" in type(each).__name__ for each in causes)


def main() -> None:
    from otx_opt_api.engine.inputs import names_in

    give_way()
    warnings.simplefilter("ignore")
    root, found = Path(sys.argv[1]), dict[str, Any]()
    if len(sys.argv) > 3:
        found["models"] = TASKS.load(sys.argv[2]).models_for(root / sys.argv[3])
    else:
        order = Order.model_validate_json(sys.stdin.buffer.read())
        with tempfile.TemporaryDirectory() as folder:
            try:
                _rehearse(order, root, Path(folder))
            except InputError as error:
                if refusal := _refusal(error, order, sys.argv[2]):
                    found = refusal | {"refusal": in_users_words(str(error), names_in(order, root, Path(folder)))}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
