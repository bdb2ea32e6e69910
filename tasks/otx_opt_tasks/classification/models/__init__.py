"""Builds classifiers from model specs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov
import openvino.opset13 as ops
from torch import nn

from otx_opt import ModelTemplate, Network, load_weights, read_weights, without_prefix
from otx_opt_tasks.classification.models.heads import head_sizes_in, last_head, resize_heads
from otx_opt_tasks.classification.models.sources import SOURCES, Source, own_network
from otx_opt_tasks.common.exported import load_exported, only_output
from otx_opt_tasks.common.sources import exported_file, split_spec


def load_network(template: ModelTemplate, new_head: int | None) -> Network:
    model, weights = template.model, template.weights
    if path := exported_file(template):
        return load_exported(path, _exported_scores)

    notes: list[str] = []
    state = read_weights(Path(weights), notes) if weights else None
    if isinstance(model, nn.Module):
        source, network = Source(), own_network(model)
    else:
        source, name = _source_of(model)
        network = source.build(name, pretrained=state is None, training=new_head is not None)
    module = network.torch_module
    network.key_notes += notes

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


def _exported_scores(graph: ov.Model, path: Path, _size: object) -> ov.Output:
    """Some models end in (N, C, 1, 1)."""
    scores = only_output(graph, path, "logits")
    is_image = scores.partial_shape.rank == 4 and list(scores.partial_shape)[2:] == [1, 1]
    return ops.squeeze(scores, [2, 3]).output(0) if is_image else scores


def _source_of(spec: object) -> tuple[Source, str]:
    kind, name = split_spec(spec, SOURCES)
    return SOURCES[kind], name


def _prepare(module: nn.Module) -> nn.Module:
    module.register_forward_hook(_logits_only)
    return module.float().cpu().eval()


def _logits_only(_module: nn.Module, _inputs: object, outputs: Any) -> Any:
    """Hugging Face's models return a mapping, and some others a tuple."""
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs
