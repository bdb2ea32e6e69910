"""Turns the graph of a model file into a module, and checks that module against the graph."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import openvino as ov
import torch
from openvino._offline_transformations import apply_moc_transformations
from torch import nn

from otx_opt.data.transform import normalize
from otx_opt.errors import first_line
from otx_opt.network.network import ExportedNetwork, Network
from otx_opt.network.programs.builder import Builder, Unsupported
from otx_opt.network.programs.program import Program, ProgramModule, StepFailed
from otx_opt.network.programs.splitting import separate_splits
from otx_opt.network.programs.translation import feeding_layers, translate
from otx_opt.runtimes.ir import fold_constants
from otx_opt.task.raw_outputs import all_of

# A steep softmax can magnify rounding in a few values.
_TOLERANCE, _LEAST_CLOSE = 0.005, 0.998


class _Obstacle(Exception):
    """Its text completes "The file ..."."""


def with_module(network: ExportedNetwork, wrap: Callable[[nn.Module], nn.Module]) -> Network:
    """The same model in PyTorch or, if an operation defeats that, the network as it is, with a note.

    `wrap` is what the task puts around any module.
    """
    try:
        program, module = _converted(network.export())
        _check(module, network)
    except _Obstacle as obstacle:
        network.module = wrap(network.module)
        network.key_notes.append(
            f"The file {obstacle}. So the model is not pruned or trained, and gets post-training quantization."
        )
        return network
    values = {field.name: getattr(network, field.name) for field in fields(Network)}
    architecture = network.architecture | {"program": program.model_dump(mode="json", exclude_defaults=True)}
    changes = {"module": wrap(module), "architecture": architecture, "graph": None, "file_graph": network.export()}
    return Network(**(values | changes))


def module_of(architecture: dict[str, Any]) -> nn.Module:
    """Without weights. It is empty for a file that has no PyTorch form."""
    if "program" not in architecture:
        return nn.Module()
    return ProgramModule(Program.model_validate(architecture["program"]))


def _converted(graph: ov.Model) -> tuple[Program, nn.Module]:
    graph = graph.clone()
    try:
        fold_constants(graph)
        apply_moc_transformations(graph, cf=True, smart_reshape=False)  # fuses norms, activations and attention
    except RuntimeError as error:
        raise _Obstacle(f"cannot be simplified ({first_line(error)})") from error
    builder, feeding = Builder(graph), feeding_layers(graph)
    for node in graph.get_ordered_ops():
        if node.get_type_name() in ("Constant", "Result") or node.output(0) in builder:
            continue
        try:
            translate(builder, node, is_decoding=node not in feeding)
        except (Unsupported, LookupError, ValueError) as error:  # the last two for a rare form of a known one
            raise _Obstacle(
                f"has the operation {node.get_type_name()} ({node.get_friendly_name()}), which has no PyTorch form here"
            ) from error
    outputs = separate_splits(builder, [builder.value(each.node.input_value(0)) for each in graph.outputs])
    module = ProgramModule(program := Program(steps=builder.steps, outputs=outputs))
    module.load_state_dict(builder.tensors, strict=False)  # a norm's count of batches is not among them
    return program, module.eval()


def _check(module: nn.Module, network: ExportedNetwork) -> None:
    """On two images at once, since training needs batches."""
    steps = network.preprocessing
    coarse = torch.rand(2, len(steps.mean), 8, 8, generator=torch.Generator().manual_seed(0))
    # Smooth, as photos are. Noise can drive a model to values at which its rounding errors swamp all else.
    pixels = (255 * nn.functional.interpolate(coarse, steps.input_size, mode="bilinear")).byte().numpy()
    images = np.stack([normalize(each, steps) for each in pixels]).round(4)
    expected = [np.concatenate(each) for each in zip(*(network.outputs(one[None]) for one in images), strict=True)]
    for count, failure in ((1, "gives other outputs in PyTorch"), (2, "takes only one image at a time")):
        try:
            with torch.no_grad():
                found = all_of(module(torch.from_numpy(images[:count])))
        except StepFailed as error:
            raise _Obstacle(f"{failure}, at its operation {error.step.operation} ({error.step.nodes[0]})") from error
        if not all(map(_is_close, found, (each[: len(each) * count // 2] for each in expected))):
            raise _Obstacle(failure)


def _is_close(found: torch.Tensor, expected: np.ndarray) -> bool:
    """Each channel by itself, since a detector's scores stand beside its coordinates."""
    if found.shape != expected.shape:
        return False
    others: Sequence[int] = [axis for axis in range(expected.ndim) if axis != 1 or expected.ndim < 3]
    scale = np.abs(expected).max(tuple(others), keepdims=True) + 1e-4 * np.abs(expected).max()
    return bool((np.abs(found.numpy() - expected) <= _TOLERANCE * scale).mean() >= _LEAST_CLOSE)
