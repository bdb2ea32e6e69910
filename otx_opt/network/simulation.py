"""What passes put into a module to imitate other hardware. It is kept as data, and leaves the state dict as it is."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from otx_opt.errors import InputError
from otx_opt.network.tracing import trace
from otx_opt.plugins import MODIFIERS

Change = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class LayerStandIn:
    """A layer's `forward`, with its input and its parameters changed on the way in."""

    layer: nn.Module
    inputs: list[Change] = field(default_factory=list)
    parameters: dict[str, Change] = field(default_factory=dict)

    def __call__(self, inputs: Tensor, *others: Any, **options: Any) -> Any:
        for change in self.inputs:
            inputs = change(inputs)
        stand_in = copy.copy(self.layer)
        stand_in._parameters = self.layer._parameters | self.changed_parameters()  # type: ignore[assignment]
        return type(self.layer).forward(stand_in, inputs, *others, **options)

    def changed_parameters(self) -> dict[str, Tensor]:
        own = dict(self.layer.named_parameters(recurse=False))
        return {name: change(own[name]) for name, change in self.parameters.items() if name in own}


@dataclass(eq=False)
class _GraphStandIn:
    """A model's `forward`, as an edited graph of the same layers."""

    graph: fx.GraphModule
    root: nn.Module

    def __call__(self, images: Tensor) -> Any:
        for added in self.graph.get_submodule("simulation").modules():
            added.training = self.root.training
        if any(each.device != images.device for each in self.graph.buffers()):
            self.graph.to(images.device)  # it has its own hold on the buffers that forward() reads
        return self.graph.forward(images)


class Simulated:
    """What `Pass.simulate` works on."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._graph: fx.GraphModule | None = None

    def layer(self, name: str) -> LayerStandIn:
        layer = self.module.get_submodule(name)
        if not isinstance(vars(layer).get("forward"), LayerStandIn):
            layer.forward = LayerStandIn(layer)
        return vars(layer)["forward"]

    def graph(self, cf_args: Mapping[str, Any]) -> fx.GraphModule:
        """Edit it in place. The model then runs it."""
        if self._graph is None:
            self._graph = trace(self.module, cf_args)
            self._graph.add_module("simulation", nn.Module())
        return self._graph

    def call_before(self, node: fx.Node, layer: nn.Module, *inputs: fx.Node) -> fx.Node:
        """Adds a call of a layer without parameters to the `graph`."""
        assert self._graph is not None
        name = f"simulation.{len(self._graph.get_submodule('simulation')._modules)}"
        self._graph.add_submodule(name, layer)
        with self._graph.graph.inserting_before(node):
            return self._graph.graph.call_module(name, inputs)

    def finish(self) -> None:
        if self._graph is not None:
            self._graph.recompile()
            self.module.forward = _GraphStandIn(self._graph, self.module)


def graph_of(module: nn.Module, cf_args: Mapping[str, Any]) -> fx.GraphModule:
    """The graph that a module runs, with any edits."""
    stand_in = vars(module).get("forward")
    return stand_in.graph if isinstance(stand_in, _GraphStandIn) else trace(module, cf_args)


def apply_simulation(module: nn.Module, steps: Sequence[Mapping[str, Any]]) -> None:
    """In place of any that the module has."""
    clear_simulation(module)
    model = Simulated(module)
    for step in steps:
        try:
            MODIFIERS.load(step["type"]).simulate(model, step["data"])
        except (AttributeError, KeyError, NotImplementedError) as error:
            raise InputError(f"The stored pass {step['type']} does not fit this model: {error}.") from error
    model.finish()


def clear_simulation(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(vars(layer).get("forward"), LayerStandIn | _GraphStandIn):
            del layer.forward


@torch.no_grad()
def keep_rounded_weights(module: nn.Module) -> None:
    """Ends the simulation. The weights stay as it had them, since any training was for those values."""
    for layer in module.modules():
        if isinstance(stand_in := vars(layer).get("forward"), LayerStandIn):
            for name, values in stand_in.changed_parameters().items():
                layer.get_parameter(name).copy_(values)
    clear_simulation(module)
