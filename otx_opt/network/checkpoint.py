"""A checkpoint file: tensors and plain data, from which a network is rebuilt before its weights load."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from otx_opt.errors import InputError, first_line
from otx_opt.files import atomic_path
from otx_opt.network.network import Network
from otx_opt.network.storage import network_state, restored
from otx_opt.runtimes.ir import Description
from otx_opt.task.problem import Problem

_MARK, _FORMAT_VERSION = "otx_opt_checkpoint", 2


def checkpoint_of(network: Network, task: str) -> dict[str, Any]:
    assert network.label_schema is not None
    return {
        _MARK: _FORMAT_VERSION,
        "model": network_state(network),
        "description": Description(task, network.label_schema, network.preprocessing).to_json(),
        "methods": network.methods,
    }


def write_checkpoint(content: dict[str, Any], file: Path) -> None:
    with atomic_path(file) as staging:
        torch.save(content, staging)


def find_checkpoint(file: Path) -> dict[str, Any] | None:
    """None for any other file."""
    try:
        content = torch.load(file, "cpu", weights_only=True) if zipfile.is_zipfile(file) else None
    except Exception:  # `read_weights` explains what is wrong with it
        return None
    if not isinstance(content, dict) or _MARK not in content:
        return None
    if content[_MARK] not in range(1, _FORMAT_VERSION + 1):
        raise InputError(f"{file} has format version {content[_MARK]}, and this release reads up to {_FORMAT_VERSION}.")
    return content


def read_checkpoint(file: Path) -> dict[str, Any]:
    if (content := find_checkpoint(file)) is None:
        raise InputError(
            f"{file} is damaged, or not one of otx-opt's checkpoints."
            if file.exists()
            else f"There is no checkpoint {file}."
        )
    return content


def network_in(
    checkpoint: dict[str, Any], problem: Problem, own_model: str | nn.Module | None, *, quantizers: bool
) -> Network:
    try:
        description = Description.from_json(checkpoint["description"])
        if description.task != problem.name:
            raise InputError(f"The checkpoint is for the task '{description.task}', not '{problem.name}'.")
        network = restored(
            checkpoint["model"], description, checkpoint["methods"], problem, own_model, quantizers=quantizers
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The checkpoint is damaged: {first_line(error)}.") from error
    if "nncf_config" in checkpoint["model"] and not quantizers:
        network.notes.append("The job starts from the checkpoint's float weights, without its quantizers.")
    return network
