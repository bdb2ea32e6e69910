"""Builds classifiers from model specs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from otx_opt import (
    InputError,
    ModelTemplate,
    Network,
    load_weights,
    read_weights,
    unknown_name,
    without_prefix,
)
from otx_opt_tasks.classification.models.exported import load_exported
from otx_opt_tasks.classification.models.heads import head_sizes_in, last_head, resize_heads
from otx_opt_tasks.classification.models.sources import SOURCES, Source, own_network

_SPECS = "timm:NAME, torchvision:NAME, hf:ID, python:module:function, an .onnx or .xml file, or an entity's folder"


def load_network(template: ModelTemplate, new_head: int | None) -> Network:
    model, weights = template.model, template.weights
    if isinstance(model, str | Path) and Path(model).suffix.lower() in (".onnx", ".xml"):
        if weights:
            raise InputError(f"{model} holds its own weights. Leave --weights out.")
        return load_exported(Path(model))

    state = read_weights(Path(weights)) if weights else None
    if isinstance(model, nn.Module):
        source, network = Source(), own_network(model)
    else:
        source, name = _source_of(model)
        network = source.build(name, pretrained=state is None, training=new_head is not None)
    module = network.torch_module

    heads = {}
    if state is not None:
        state = without_prefix(source.translate(state, module), module, weights)
        heads = head_sizes_in(state, module)
        resize_heads(module, heads)
        load_weights(module, state, weights)
    if new_head and (changed := {name: new_head for name, size in last_head(module).items() if size != new_head}):
        resize_heads(module, changed)
        heads |= changed
    if heads or new_head:
        network.label_schema = None
    network.architecture["heads"] = heads
    _prepare(module)
    return network


def rebuild_module(architecture: Mapping[str, Any], own_model: str | nn.Module | None) -> nn.Module:
    if isinstance(own_model, nn.Module):
        module = own_network(own_model).torch_module
    elif own_model:
        source, name = _source_of(own_model)
        module = source.build(name, pretrained=False).torch_module
    else:
        module = SOURCES[architecture["source"]].rebuild(architecture)
    resize_heads(module, architecture["heads"])
    return _prepare(module)


def _source_of(spec: object) -> tuple[Source, str]:
    kind, colon, name = str(spec).partition(":")
    if not colon or not name:
        raise InputError(f"Unknown model '{spec}'. Valid: {_SPECS}.")
    if kind.lower() not in SOURCES:
        raise InputError(unknown_name("model source", kind, SOURCES))
    return SOURCES[kind.lower()], name


def _prepare(module: nn.Module) -> nn.Module:
    module.register_forward_hook(_logits_only)
    return module.float().cpu().eval()


def _logits_only(_module: nn.Module, _inputs: object, outputs: Any) -> Any:
    """Hugging Face's models return a mapping, and some others a tuple."""
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs
