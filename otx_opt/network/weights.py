"""Reading users' weight files, without running anything in them, and fitting them to a module."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from otx_opt.errors import InputError, first_line, some_of
from otx_opt.files import is_ultralytics_checkpoint

State = dict[str, torch.Tensor]
_MMENGINE_LOG = "mmengine.logging.history_buffer.HistoryBuffer"
# timm and others keep a moving average beside the weights. It is what they validate, and what timm loads.
_AVERAGE_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "model_ema_state_dict", "ema")
_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")


class _Skipped:
    """Is built in place of an object that we have no use for, and does nothing with what it is given."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _stand_ins(path: Path) -> list[Any]:
    """mmengine saves its training logs beside the weights, as objects."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    return [(_Skipped, name) for name in named] if _MMENGINE_LOG in named else []


def read_weights(path: Path, notes: list[str] | None = None) -> State:
    """If the file holds more than one set of weights, `notes` gets a line that says which is taken."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if is_ultralytics_checkpoint(path):
        raise InputError(
            f"{path} is Ultralytics' checkpoint, which holds code. Export it with `yolo export model=best.pt "
            "format=onnx`, and give that file. On the command line, --model best.pt does so."
        )
    content: object
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(_stand_ins(path)):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain checkpoint: it is damaged, or holds Python objects, which could run code "
            "if they were loaded. Save the tensors alone, with torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot read the weights in {path}: {first_line(error)}. "
            "Valid: a .safetensors file, or a PyTorch or Lightning checkpoint."
        ) from error
    while isinstance(content, Mapping):
        nested = next((key for key in _NESTING_KEYS if isinstance(content.get(key), Mapping)), None)
        average = next((key for key in _AVERAGE_KEYS if _count_tensors(content.get(key))), None)
        # mmengine swaps the two as it saves, so its `state_dict` already is the average.
        if average and not (average == "ema_state_dict" and "meta" in content):
            is_whole = _count_tensors(content[average]) >= _count_tensors(content.get(nested))
            nested, fate = (average, "is used") if is_whole else (nested, "lacks some tensors, and is not used")
            if notes is not None:
                notes.append(f"The checkpoint's moving average of the weights, '{average}', {fate}.")
        if nested is None:
            if state := {key: value for key, value in content.items() if isinstance(value, torch.Tensor)}:
                return state
            break
        content = content[nested]
    raise InputError(f"{path} holds no tensors by name, at its top or under {some_of(_NESTING_KEYS)}.")


def _count_tensors(content: object) -> int:
    return (
        sum(map(_count_tensors, content.values()))
        if isinstance(content, Mapping)
        else isinstance(content, torch.Tensor)
    )


def without_prefix(state: State, module: nn.Module, source: object) -> State:
    """Takes off what wrappers put before each name: `module.`, `_orig_mod.`, Lightning's attribute."""
    wanted = module.state_dict().keys()
    prefixes = {".".join(key.split(".")[:depth]) + "." for key in state for depth in (1, 2, 3)} | {""}
    matches = {prefix: sum(prefix + key in state for key in wanted) for prefix in prefixes}
    most = max(matches.values())
    best = sorted(prefix for prefix, count in matches.items() if count == most)
    if best[0] and len(best) > 1:
        raise InputError(f"{source} holds this model more than once, under {some_of(best)} Save just one.")
    return {key.removeprefix(best[0]): tensor for key, tensor in state.items() if key.startswith(best[0])}


def load_weights(module: nn.Module, state: State, source: object) -> None:
    """Loads every tensor, or names those that do not fit. No layer is ever left random."""
    own = module.state_dict(keep_vars=True)
    # safetensors stores a shared tensor under one of its names.
    supplied = {id(tensor) for key, tensor in own.items() if key in state}
    missing = [key for key, tensor in own.items() if id(tensor) not in supplied and "num_batches_tracked" not in key]
    unused = [key for key in state if key not in own and key not in dict(module.named_buffers())]
    misshapen = [
        f"{key} is {list(state[key].shape)} and must be {list(tensor.shape)}"
        for key, tensor in own.items()
        if key in state and state[key].shape != tensor.shape
    ]
    problems = [
        f"{len(names)} {what} ({some_of(names, 3)})"
        for what, names in (
            ("missing", missing),
            ("not in the model", unused),
            ("of another shape", misshapen),
        )
        if names
    ]
    if problems:
        raise InputError(
            f"The weights in {source} do not fit the model. Tensors: {'; '.join(problems)}. "
            "Name the architecture that they were trained with."
        )
    module.load_state_dict(state, strict=False)
