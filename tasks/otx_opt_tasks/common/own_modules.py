"""The user's own modules, as a training script leaves them."""

import copy
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openvino as ov
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from otx_opt import InputError, first_line, is_torchscript

_SCRIPT_SUFFIXES = (".pt", ".pth", ".ts", ".torchscript")


def run_builder(name: str) -> nn.Module:
    """Calls the function or class of a `python:` spec, from a module or a file."""
    place, _, function = name.rpartition(":")
    if not place:
        raise InputError(
            f"python:{name} names no function. Valid: python:package.module:function, or python:file.py:Class."
        )
    is_file = place.lower().endswith(".py")
    if is_file and not Path(place).is_file():
        raise InputError(f"The file {place} does not exist.")
    before = sys.path
    sys.path = [*([str(Path(place).resolve().parent)] if is_file else []), str(Path.cwd()), *before]
    try:
        module = getattr(_run_file(Path(place)) if is_file else importlib.import_module(place), function)()
    except Exception as error:
        needs = " It is called without arguments, so add a function that gives them." * (
            isinstance(error, TypeError) and "required" in str(error)
        )
        raise InputError(f"python:{name} failed with {type(error).__name__}: {first_line(error)}{needs}") from error
    finally:
        sys.path = before
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"python:{name} returned TorchScript. Save it with torch.jit.save, and give that file.")
    if not isinstance(module, nn.Module):
        raise InputError(f"python:{name} returned a {type(module).__name__}. It must return a torch.nn.Module.")
    return module


def _run_file(file: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"_otx_opt_own_{file.stem}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def own_copy(module: nn.Module) -> nn.Module:
    """Without what parallel training and torch.compile put around it. The caller's module stays as it is."""
    module = _unwrapped(module)
    # Masks and weight norms keep a computed weight, which deepcopy refuses.
    computed = (each for layer in module.modules() for each in vars(layer).values() if isinstance(each, Tensor))
    module = copy.deepcopy(module, {id(each): each.detach().clone() for each in computed if not each.is_leaf})
    for name, layer in reversed(list(module.named_modules())):
        if (inner := _unwrapped(layer)) is not layer:
            module.set_submodule(name, inner)
        if hasattr(type(layer), "_jit_is_scripting"):  # else Lightning's `trainer` raises when tracing looks at it
            layer._jit_is_scripting = True
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(inner) if (inner := module._modules.get("_orig_mod")) else module


def fold_reparametrizations(module: nn.Module) -> list[Tensor]:
    """Makes plain parameters of the weights that are computed at each call. Returns those that had a mask."""
    masked = []
    for layer in list(module.eval().modules()):
        if parametrize.is_parametrized(layer):
            # A copy shares its class with the caller's layer, and the class holds the property that is to go.
            layer.__class__ = type(type(layer).__name__, type(layer).__bases__, dict(vars(type(layer))))
            for name in list(layer.parametrizations):  # type: ignore[arg-type]
                parametrize.remove_parametrizations(layer, name)
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                masked.append(getattr(prune.remove(layer, hook._tensor_name), hook._tensor_name))
            elif isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(layer, hook.name)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(layer, hook.name)
    return masked


def is_script(model: object) -> bool:
    if isinstance(model, str | Path):
        return Path(model).suffix.lower() in _SCRIPT_SUFFIXES and is_torchscript(Path(model))
    return isinstance(model, torch.jit.ScriptModule)


@contextmanager
def script_as_ir(model: Any, size: tuple[int, int] | None) -> Iterator[Path]:
    """TorchScript takes no hooks and no edits, so it goes the way of a model file."""
    try:
        script = torch.jit.load(model, "cpu") if isinstance(model, str | Path) else copy.deepcopy(model).cpu()
        channels = next((each.shape[1] for each in script.parameters() if each.ndim == 4), 3)
        graph = ov.convert_model(script.float().eval(), input=[([1, channels, *(size or (-1, -1))], ov.Type.f32)])
    except Exception as error:
        raise InputError(f"The TorchScript model cannot be converted to OpenVINO: {first_line(error)}") from error
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ov.save_model(graph, file := Path(folder, "TorchScript.xml"), compress_to_fp16=False)
        yield file
