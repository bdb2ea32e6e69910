"""A module that is built from plain data: a list of steps, each a layer or a function of earlier values."""

from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from otx_opt.errors import InputError, first_line
from otx_opt.network.programs.operations import FUNCTIONS, LAYERS
from otx_opt.task.raw_outputs import one_or_all

IMAGE, CONSTANT = "image", "constant"
FILE_NODES = "file_nodes"
"""The attribute in which a submodule keeps the names of the file's nodes that it stands for."""


class Step(BaseModel):
    name: str
    """Of its submodule, and of its value. `name:1` is the second of several values."""
    operation: str
    inputs: list[str] = []
    like: list[str] = []
    """Earlier values whose shapes it needs."""
    settings: dict[str, Any] = {}
    nodes: list[str] = []


class Program(BaseModel):
    steps: list[Step]
    outputs: list[str]


class StepFailed(RuntimeError):
    def __init__(self, step: Step, error: Exception) -> None:
        super().__init__(f"{first_line(error)} (at {step.name})")
        self.step = step


class Operation(nn.Module):
    """A submodule for each function gives it a name in exports, and in a recipe's scopes."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.operation, self.settings = step.operation, step.settings

    def forward(self, *inputs: Tensor, **shapes: Any) -> Any:
        return FUNCTIONS[self.operation](*inputs, **self.settings, **shapes)


class ProgramModule(nn.Module):
    """Its layers are PyTorch's own, which can be pruned, factored and replaced as in any model."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        for step in program.steps:
            if step.operation == CONSTANT:
                kind = torch.long if step.settings["is_index"] else torch.float
                self.register_buffer(step.name, torch.zeros(step.settings["shape"], dtype=kind))
                continue
            if step.operation not in LAYERS | FUNCTIONS:
                raise InputError(f"The stored model has the operation '{step.operation}', which this release lacks.")
            layer = LAYERS[step.operation](**step.settings) if step.operation in LAYERS else Operation(step)
            setattr(layer, FILE_NODES, step.nodes)
            self.add_module(step.name, layer)
        self._last_reader = {name: step.name for step in program.steps for name in step.inputs}
        self._last_reader |= dict.fromkeys(program.outputs, "")
        self._measured = {name for step in program.steps for name in step.like}

    def forward(self, images: Tensor) -> Any:
        values: dict[str, Any] = {IMAGE: images}
        shapes = {IMAGE: images.shape}
        for step in self._program.steps:
            result = getattr(self, step.name)
            if step.operation != CONSTANT:
                like = {"like": [shapes[name] for name in step.like]} if step.like else {}
                try:
                    result = result(*(values[name] for name in step.inputs), **like)
                except (RuntimeError, IndexError) as error:
                    raise StepFailed(step, error) from error
            if step.operation == "split":
                values |= {f"{step.name}:{place}": result[place] for place in range(len(step.settings["sizes"]))}
            else:
                values[step.name] = result
            if step.name in self._measured:
                shapes[step.name] = result.shape
            for name in {name for name in step.inputs if self._last_reader[name] == step.name}:
                del values[name]
        return one_or_all([values[name] for name in self._program.outputs])
