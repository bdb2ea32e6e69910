"""SparseML's tagged recipes. Our scheduled modifiers have its field names, so most pass through as they are."""

from collections.abc import Iterator
from typing import Any

import yaml

from otx_opt.errors import InputError, unknown_name
from otx_opt.files import PlainLoader
from otx_opt.recipe.readers.sparseml_quantization import quantization_options

_TYPES: dict[str, dict[str, Any]] = {
    "EpochRangeModifier": {"type": "epoch_range"},
    "SetLearningRateModifier": {"type": "set_learning_rate"},
    "LearningRateFunctionModifier": {"type": "learning_rate_function"},
    "LearningRateModifier": {"type": "learning_rate_class"},
    "SetWeightDecayModifier": {"type": "set_weight_decay"},
    "TrainableParamsModifier": {"type": "trainable_params"},
    "GMPruningModifier": {"type": "gradual_sparsity"},
    "MagnitudePruningModifier": {"type": "gradual_sparsity"},
    "GlobalMagnitudePruningModifier": {"type": "gradual_sparsity", "global_sparsity": True},
    "StructuredPruningModifier": {"type": "structured_sparsity"},
    "ConstantPruningModifier": {"type": "constant_sparsity"},
    "DistillationModifier": {"type": "scheduled_distillation"},
    "QuantizationModifier": {"type": "scheduled_quantization"},
}
# They choose what SparseML logs. We always log the rate and the sparsity.
_LOGGING_FIELDS = ("constant_logging", "log_types")


class _Tagged(dict[str, Any]):
    tag: str


class TagLoader(PlainLoader):
    """Reads `!Name` as a mark on plain data."""


def _construct_tagged(loader: TagLoader, tag: str, node: yaml.Node) -> _Tagged:
    if not isinstance(node, yaml.MappingNode) and node.value:
        raise yaml.MarkedYAMLError(
            problem=f"!{tag} must be followed by `field: value` lines", problem_mark=node.start_mark
        )
    tagged = _Tagged(loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else {})
    tagged.tag = tag
    return tagged


TagLoader.add_multi_constructor("!", _construct_tagged)


def holds_modifiers(content: Any) -> bool:
    inner = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return isinstance(content, _Tagged) or any(map(holds_modifiers, inner))


def refuse_untagged(content: dict[str, Any], title: str) -> None:
    scopes = [content, *(value for key, value in content.items() if isinstance(value, dict) and key != "stages")]
    if any(str(key).endswith("_modifiers") and isinstance(scope[key], dict) for scope in scopes for key in scope):
        raise InputError(
            f"{title} is in SparseML's later, untagged dialect, which otx-opt does not read. Write each modifier "
            "as `- !NameModifier`, with start_epoch, end_epoch and params for start, end and targets."
        )


def read(content: Any, args: dict[str, Any]) -> dict[str, Any]:
    """`args` count only for the fields that are worked out here. The caller gives them to the variables."""
    if isinstance(content, _Tagged | list):
        content = {"modifiers": content if isinstance(content, list) else [content]}
    stages = {key: value for key, value in content.items() if isinstance(value, dict) and any(_groups(value))}
    top = _scope({key: value for key, value in content.items() if key not in stages and key != "version"}, {}, args)
    if not stages:
        return top
    if top.pop("modifiers"):
        raise InputError(f"The recipe has modifiers beside its stage '{next(iter(stages))}'. Move them into a stage.")
    return top | {"stages": {str(name): _scope(stage, top["variables"], args) for name, stage in stages.items()}}


def _groups(scope: dict[str, Any]) -> Iterator[str]:
    return (key for key, value in scope.items() if "modifiers" in str(key) and isinstance(value, list | None))


def _scope(scope: dict[str, Any], outer_variables: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    groups = list(_groups(scope))
    variables = {str(key): value for key, value in scope.items() if key not in groups and key != "__metadata__"}
    if stray := next((key for key, value in variables.items() if holds_modifiers(value)), None):
        raise InputError(f"'{stray}' holds a modifier. Modifiers belong in a list whose name contains `modifiers`.")
    modifiers: dict[str, Any] = {}
    for group in groups:
        for entry in scope[group] or ():
            if not isinstance(entry, _Tagged):
                raise InputError(f"An entry of '{group}' has no tag such as !EpochRangeModifier.")
            key = f"{entry.tag}_{len(modifiers) + 1}" if entry.tag in modifiers else entry.tag
            modifiers[key] = _modifier(entry, outer_variables | variables | args)
    return {"variables": variables, "metadata": scope.get("__metadata__") or {}, "modifiers": modifiers}


def _modifier(entry: _Tagged, variables: dict[str, Any]) -> dict[str, Any]:
    if entry.tag not in _TYPES:
        raise InputError(unknown_name("SparseML modifier", entry.tag, _TYPES))
    if "type" in entry:
        raise InputError(f"{entry.tag} has no field 'type'.")
    fields = {key: value for key, value in entry.items() if value is not None and key not in _LOGGING_FIELDS}
    if entry.tag == "QuantizationModifier":
        fields = quantization_options(fields, variables)
    if isinstance(targets := fields.get("final_sparsity"), dict):
        fields["final_sparsity"] = [{"sparsity": sparsity, "params": params} for sparsity, params in targets.items()]
    return _TYPES[entry.tag] | fields
