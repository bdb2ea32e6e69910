"""Tells the task from the model and the data, where the caller names none."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from otx_opt.data.folder import DataFolder
from otx_opt.entrypoints.model_files import task_of_file
from otx_opt.errors import InputError
from otx_opt.plugins import TASKS, USUAL_TASK


def told_task(model: Any, data: Any) -> str:
    if stated := task_of_file(model):
        return stated
    if len(by_data := tasks_of_data(data)) == 1:
        return by_data[0]
    kind = _kind_of(model)
    by_model = _without_heirs({name: task for name, task in TASKS.loadable().items() if task.recognizes_model(kind)})
    if len(fitting := [name for name in by_model if name in by_data or not by_data]) == 1:
        return fitting[0]
    if by_data:
        raise InputError(
            f"{data} has labels for {' and '.join(by_data)}, and the model may be for either. Give --task."
        )
    return USUAL_TASK


def tasks_of_data(data: Any) -> list[str]:
    """Empty for plain images, and for what is not a folder or a file."""
    if not isinstance(data, str | Path) or not Path(data).exists():
        return []
    folder = DataFolder(Path(data), expects_masks=True)
    fitting = _without_heirs({name: task for name, task in TASKS.loadable().items() if task.recognizes_data(folder)})
    # Class folders may have files of boxes in them too.
    return [USUAL_TASK] if USUAL_TASK in fitting else fitting


def _without_heirs(tasks: dict[str, Any]) -> list[str]:
    """A task that extends another takes the same files, and is used only when it is named."""
    return [name for name, task in tasks.items() if not any(each in task.__mro__[1:] for each in tasks.values())]


def _kind_of(model: Any) -> str:
    """A spec, or the class of a live module or of a Hugging Face model."""
    if not isinstance(model, str | Path):
        return f"{type(model).__module__}.{type(model).__name__}"
    if str(model).lower().startswith("hf:"):
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # loading the model says what is wrong
            name = str(model)[3:]
            file = Path(name, "config.json") if Path(name).is_dir() else Path(hf_hub_download(name, "config.json"))
            return str(json.loads(file.read_bytes())["architectures"][0])
    return str(model)
