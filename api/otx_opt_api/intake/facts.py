"""What a list shows of a job, and the names that its user has for its inputs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.recipe.choosing import resolve_recipe, time_limit_of
from otx_opt_api.engine.order import Order
from otx_opt_api.schemas import ID_PATTERN, JobFacts


def named(order: Order, request: dict[str, Any], name_of: Callable[[str], str | None]) -> tuple[Order, JobFacts]:
    """`name_of` gives the name of an upload, or of an earlier job's model, by its id."""

    def name(field: str) -> str | None:
        if not (given := request.get(field)) or given == order.model_spec:
            return given
        return (name_of(given) or f"unnamed {field}") if re.fullmatch(ID_PATTERN, given) else Path(given).name

    model, weights, dataset = order.model_spec or name("model"), name("weights"), name("dataset") or ""
    names = {order.data: dataset, order.unlabelled: name("unlabelled"), order.weights: weights}
    names |= {order.model_path: weights or model}
    model_name = " with ".join(dict.fromkeys(filter(None, (model, weights))))
    facts = JobFacts(
        name=(request.get("name") or "").replace("\0", "").strip() or None, model_name=model_name, dataset_name=dataset
    )
    subject = {"name": facts.name, "model": model_name, "data": dataset}
    changes = {"names": {path: each for path, each in names.items() if path and each}, "subject": subject}
    return order.model_copy(update=changes), facts


def plan_of(order: Order) -> dict[str, Any]:
    options = Hyperparameters.parse(order.options)
    recipe = resolve_recipe(options, "optimize")
    return {"preset": recipe.options.name, "budget": options.budget, "time_limit": time_limit_of(options, recipe)}
