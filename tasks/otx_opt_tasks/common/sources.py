"""Model specs, and the libraries behind them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otx_opt import InputError, ModelTemplate, first_line, unknown_name

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")


def exported_file(template: ModelTemplate) -> Path | None:
    model = template.model
    if not isinstance(model, str | Path) or Path(model).suffix.lower() not in (".onnx", ".xml"):
        return None
    if template.weights:
        raise InputError(f"{model} holds its own weights. Leave --weights out.")
    return Path(model)


def split_spec(spec: object, kinds: Mapping[str, Any]) -> tuple[str, str]:
    kind, colon, name = str(spec).partition(":")
    if not colon or not name or Path(str(spec)).exists():
        valid = ", ".join(f"{each}:NAME" for each in kinds)
        raise InputError(
            f"Unknown model '{spec}'.{_likely_meant(str(spec), kinds)} "
            f"Valid: {valid}, an .onnx or .xml file, or an entity's folder."
        )
    if kind.lower() not in kinds:
        raise InputError(unknown_name("model source for this task", kind, kinds))
    return kind.lower(), name


def _likely_meant(spec: str, kinds: Mapping[str, Any]) -> str:
    if (suffix := Path(spec).suffix.lower()) in _WEIGHTS_SUFFIXES:
        state = "holds only weights" if Path(spec).exists() else "does not exist, and may be only weights"
        return f" That file {state}: give it as --weights, and its architecture as --model."
    if suffix == ".py":
        return f" Name the class or function in it, as {spec}:NAME. An mmpretrain config is mm:{spec}."
    if suffix in (".h5", ".keras", ".pb", ".tflite"):
        return " Convert it to ONNX."
    found = [f"{kind}:{spec}" for kind, family in kinds.items() if spec in family.names()]
    found += [f"hf:{spec}"] * bool("hf" in kinds and re.fullmatch(r"[\w-]+/[\w.-]+", spec))
    return f" Did you mean {' or '.join(found)}?" if found else ""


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
        is_missing = isinstance(error, OSError) or "hub" in type(error).__module__ or "http" in type(error).__module__
        advice = " Check the name and the connection, or give --weights." * is_missing
        raise InputError(f"Cannot load {spec}: {first_line(error)}{advice}") from error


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
