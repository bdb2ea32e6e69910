"""MASE's transform files. Each pass is a modifier, and they run in the file's order."""

from typing import Any

from otx_opt.errors import InputError, some_of, unknown_name
from otx_opt.modifiers.base import Pass
from otx_opt.plugins import MODIFIERS

# Our own `quantize` makes real INT8.
_RENAMED = {"quantize": "simulate_formats", "prune_detach_hook": "remove_prune_wrappers"}


def read(content: dict[str, Any]) -> dict[str, Any]:
    content = _without_na(content)
    passes, transform = content.get("passes"), content.get("transform", {})
    if not isinstance(passes, dict) or not passes:
        raise InputError("The file has no passes. Each is a table such as [passes.report_graph].")
    if not isinstance(transform, dict) or transform.keys() - {"style", "cf_args"}:
        raise InputError("[transform] may hold only style and cf_args.")
    shared = {key: content[key] for key in ("cf_args",) if key in content} | transform
    others = [key for key in content if key not in ("passes", "transform", "cf_args")]
    return {
        "notes": [f"These keys are not about passes, and were passed over: {some_of(others, 20)}."] if others else [],
        "modifiers": {name: _pass(name, options, shared) for name, options in passes.items()},
    }


def _pass(name: str, options: object, shared: dict[str, Any]) -> dict[str, Any]:
    kind = _RENAMED.get(name, name)
    if kind not in MODIFIERS.names() or not issubclass(MODIFIERS.load(kind), Pass):
        valid = [each for each, loaded in MODIFIERS.loadable().items() if issubclass(loaded, Pass)]
        raise InputError(f"Unknown pass '{name}'. Valid: {', '.join(sorted(['quantize', *valid]))}.")
    if not isinstance(options, dict):
        raise InputError(f"passes.{name} must be a table.")
    return shared | (_quantize_options(options) if name == "quantize" else options) | {"type": kind}


def _quantize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Selectors become a list, since their order counts and their names may hold dots."""
    converted: dict[str, Any] = {"selectors": []}
    for key, value in options.items():
        if not isinstance(value, dict):
            if key not in ("by", "report"):
                raise InputError(f"passes.quantize: {unknown_name('field', key, ('by', 'report'))}")
            converted |= {"by": value} if key == "by" else {}  # the tables are always written
        elif value.keys() != {"config"} or not isinstance(value["config"], dict):
            raise InputError(
                f"passes.quantize.{key} must hold just the table `config`. Put a name with dots in quotes."
            )
        elif key == "default":
            converted["default"] = value["config"]
        else:
            converted["selectors"].append({"select": key, "config": value["config"]})
    return converted


def _without_na(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_na(each) for key, each in value.items() if each != "NA" or key == "name"}
    return value
