"""Model specs, and the libraries behind them."""

import copy
import importlib
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from otx_opt import InputError, ModelTemplate, first_line, unknown_name


def exported_file(template: ModelTemplate) -> Path | None:
    model = template.model
    if not isinstance(model, str | Path) or Path(model).suffix.lower() not in (".onnx", ".xml"):
        return None
    if template.weights:
        raise InputError(f"{model} holds its own weights. Leave --weights out.")
    return Path(model)


def split_spec(spec: object, kinds: Collection[str]) -> tuple[str, str]:
    kind, colon, name = str(spec).partition(":")
    if not colon or not name:
        valid = ", ".join(f"{each}:NAME" for each in kinds)
        raise InputError(f"Unknown model '{spec}'. Valid: {valid}, an .onnx or .xml file, or an entity's folder.")
    if kind.lower() not in kinds:
        raise InputError(unknown_name("model source for this task", kind, kinds))
    return kind.lower(), name


def run_builder(name: str) -> nn.Module:
    """Calls the function of a `python:` spec."""
    module_name, _, function = name.rpartition(":")
    if not module_name:
        raise InputError(f"python:{name} names no function. Valid: python:package.module:function.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = getattr(importlib.import_module(module_name), function)()
    except Exception as error:
        raise InputError(f"python:{name} failed with {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if not isinstance(module, nn.Module):
        raise InputError(f"python:{name} returned a {type(module).__name__}. It must return a torch.nn.Module.")
    return module


def own_copy(module: nn.Module) -> nn.Module:
    """So that the caller's module stays as it is."""
    wrapped = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return copy.deepcopy(module.get_submodule("module") if wrapped else module)


def never_run(name: str) -> InputError:
    return InputError(
        f"This entity's model is your own code ({name}), which an entity never runs by itself. "
        "Pass it in: --model SPEC --weights ENTITY, or load_module(entity, model)."
    )


@contextmanager
def fetching(spec: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {spec}: {first_line(error)} Check the name and the connection, or give --weights."
        ) from error


def timm_names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_pretrained()]


def check_timm_name(name: str) -> None:
    """This also keeps out `hf-hub:` and `local-dir:`, whose configs a stored entity must not reach."""
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise InputError(unknown_name("timm model", architecture, timm.list_models()))
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(unknown_name("timm model", name, tagged))
