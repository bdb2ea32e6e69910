"""Lays a job's settings over each other: --config, then --recipe and --set, then the other flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from otx_opt.entities.schema import merged
from otx_opt.entrypoints.inputs import Download
from otx_opt.entrypoints.model_files import names_code
from otx_opt.errors import InputError
from otx_opt.files import parse_yaml, path_from, read_yaml

_PATHS = ("weights", "data", "unlabelled", "labels", "teacher")


def job_arguments(
    flags: Mapping[str, Any],
    config: Path | None,
    assignments: Sequence[str],
    *,
    exports: Sequence[str] = (),
    download: bool = False,
) -> dict[str, Any]:
    """The keyword arguments of `optimize` or `train`."""
    stored = merged({}, read_yaml(config)) if config else {}
    stored = {key: value for key, value in stored.items() if value is not None}  # a heading with nothing under it
    arguments = {key: stored.pop(key, None) for key in ("task", "model", *_PATHS, "post_training_only")}
    if config:
        for key in _PATHS:
            arguments[key] = arguments[key] and path_from(config.parent, str(arguments[key]))
        refuse_code(arguments["model"], config, flags["model"])
    if flags["model"] and flags["model"] != arguments["model"] and arguments["model"]:
        arguments["weights"] = None

    changes = assigned(assignments)
    if exports:
        pairs = (text.partition(":")[::2] for text in exports)
        changes = merged(
            changes, {"job.exports": [{"format": kind, "precision": bits or None} for kind, bits in pairs]}
        )
    switches = changes.get("nncf_optimization", {})
    chooses_preset = (
        flags.get("preset") or "preset" in changes.get("job", {}) or any("enable" in key for key in switches)
    )
    if flags.get("recipe") or (chooses_preset and "name" in stored.get("recipe", {})):
        stored.pop("recipe", None)

    arguments = {key: value for key, value in [*arguments.items(), *flags.items()] if value not in (None, "")}
    for required in ("model", "data")[: 1 if "unlabelled" in arguments else 2]:
        if required not in arguments:
            raise InputError(f"--{required} is required, as a flag or in the --config file.")
    if download:
        arguments["data"] = Download(str(arguments["data"]))
    return arguments | {"options": merged(stored, changes)}


def assigned(assignments: Sequence[str]) -> dict[str, Any]:
    return merged({}, dict(map(_assignment, assignments)))


def refuse_code(model: object, file: Path, flag: str | None) -> None:
    if names_code(model) and not flag:
        raise InputError(f"{file} names code to run. If you trust it, add --model {model}.")


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or "." not in key:
        raise InputError(f"--set '{text}' is not group.key=value, such as pot_parameters.stat_subset_size=100.")
    return key, parse_yaml(value, f"--set {key}")
