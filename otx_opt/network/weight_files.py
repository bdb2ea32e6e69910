"""Reading users' weight files, without running anything in them."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from otx_opt.errors import InputError, first_line, some_of
from otx_opt.files import is_torchscript, is_ultralytics_checkpoint

State = dict[str, torch.Tensor]
# timm and others keep a moving average beside the weights. It is what they validate, and what timm loads.
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")
_NO_WEIGHTS = re.compile(r"optim|^opt$|sched|scaler|callbacks|loops|rng|random|criterion|loss|metric", re.IGNORECASE)
# Files from before PyTorch 1.6 cannot be searched for the classes that they name.
_USUAL_OBJECTS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_MAPPINGS = re.compile(r"dict|CfgNode|Munch|\.Box$", re.IGNORECASE)
_DEEPEST = 6


class _Skipped(list):
    """Is built in place of an object of any class, and only keeps its attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def _skipped_mapping(*_: object) -> OrderedDict:
    """PyTorch's loader puts items only into the plain kinds of mapping."""
    return OrderedDict()


class _SkippedMapping:
    __new__ = _skipped_mapping  # type: ignore[assignment]


def read_weights(path: Path, notes: list[str] | None = None) -> State:
    """If the file holds more than one set of weights, `notes` gets a line that says which is taken."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    if is_ultralytics_checkpoint(path):
        raise InputError(
            f"{path} is Ultralytics' checkpoint, which holds code. Export it with `yolo export model=best.pt "
            "format=onnx`, and give that file. On the command line, --model best.pt does so."
        )
    if is_torchscript(path):
        raise InputError(
            f"{path} is TorchScript, which holds code. Export it to ONNX, and give that file. "
            "On the command line, it can be the model as it is."
        )
    try:
        content = safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
        return _weights_in(content, path, [] if notes is None else notes)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain checkpoint: it is damaged, or could run code if it were loaded. "
            "Save the tensors alone, with torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:
        raise InputError(
            f"Cannot read the weights in {path}: {first_line(error)}. "
            "Valid: a .safetensors file, or a PyTorch or Lightning checkpoint."
        ) from error


def _unpickled(path: Path) -> object:
    """No class or function that the file names is imported or called, beyond those that make tensors."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _USUAL_OBJECTS
    stand_ins: list[Any] = [(_SkippedMapping if _MAPPINGS.search(name) else _Skipped, name) for name in named]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _weights_in(content: object, path: Path, notes: list[str]) -> State:
    for _ in range(_DEEPEST):
        if not isinstance(entries := _entries(content), Mapping):
            break
        state = {key: each for key, each in entries.items() if isinstance(each, torch.Tensor) and isinstance(key, str)}
        groups = {key: _count_tensors(each) for key, each in entries.items() if key not in state}
        groups = {key: count for key, count in groups.items() if count and not _NO_WEIGHTS.search(str(key))}
        if len(state) > max(groups.values(), default=0) and not groups.keys() & _NESTING_KEYS:
            return _averaged_part(state, notes)
        if not groups:
            break
        content = entries[_best_group(groups, path, notes, is_swapped="meta" in entries)]
    raise InputError(f"{path} holds no tensors by name. Save them with torch.save(model.state_dict(), ...).")


def _best_group(counts: dict[Any, int], path: Path, notes: list[str], *, is_swapped: bool) -> Any:
    """mmengine swaps the two as it saves, so its `state_dict` already is the average."""
    averages = [key for key in counts if _AVERAGE.search(str(key))]
    others = {key: count for key, count in counts.items() if key not in averages}
    own = [key for key in _NESTING_KEYS if key in others][:1] or [
        key for key, count in others.items() if 2 * count > max(others.values())
    ]
    if averages and not (is_swapped and averages == ["ema_state_dict"] and own):
        average = max(averages, key=counts.__getitem__)
        is_whole = not own or counts[average] >= min(counts[key] for key in own)
        fate = "is used" if is_whole else "lacks some tensors, and is not used"
        notes.append(f"The checkpoint's moving average of the weights, '{average}', {fate}.")
        if is_whole:
            return average
    if len(own) > 1:
        raise InputError(
            f"{path} holds several models, under {some_of(own)}. Save the one to optimize by itself: "
            f"torch.save(checkpoint[{own[0]!r}], ...)."
        )
    return own[0]


def _averaged_part(state: State, notes: list[str]) -> State:
    """A LightningModule that keeps an average saves it among its other tensors."""
    averaged = {key: tensor for key, tensor in state.items() if _AVERAGE.search(key.partition(".")[0])}
    if not 0.45 * len(state) <= len(averaged) < len(state):
        return state
    notes.append(f"The checkpoint's moving average of the weights, '{min(averaged).partition('.')[0]}', is used.")
    return averaged


def _entries(content: object) -> object:
    """Of a module that was saved whole, what its `state_dict` would give."""
    return dict(_module_tensors(content, "")) if hasattr(content, "_modules") else content


def _module_tensors(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    passing = getattr(module, "_non_persistent_buffers_set", ())
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in passing:
            yield prefix + name, tensor.detach()
    for name, child in module._modules.items():
        yield from _module_tensors(child, f"{prefix}{name}.") if child is not None else ()


def _count_tensors(content: object) -> int:
    entries = _entries(content)
    return sum(map(_count_tensors, entries.values())) if isinstance(entries, Mapping) else torch.is_tensor(entries)
