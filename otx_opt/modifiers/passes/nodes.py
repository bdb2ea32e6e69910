"""A model as the nodes that passes select, and changing it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from otx_opt.errors import InputError, some_of
from otx_opt.job.job import Job
from otx_opt.network.edits import FusedNorm, is_inside
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.network.resizing import inner_input
from otx_opt.network.simulation import apply_simulation, clear_simulation, graph_of
from otx_opt.network.tracing import is_whole

if TYPE_CHECKING:
    from otx_opt.modifiers.base import Pass

_LAYER_OPERATIONS: dict[type, str] = {
    nn.Linear: "linear",
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.ConvTranspose2d: "convtranspose2d",
    nn.ReLU: "relu",
    nn.BatchNorm2d: "batch_norm2d",
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.InstanceNorm2d: "instance_norm2d",
    nn.RMSNorm: "rms_norm",
    FusedNorm: "identity",
}
Watch = Callable[["Node", list[Tensor], Tensor], None]


@dataclass
class Node:
    name: str
    fx_op: str
    operation: str
    """As MASE names it: conv2d, relu, add."""
    layer: str | None
    """The submodule that it calls, if it calls one."""
    target: str
    """That submodule's class, or the function."""
    parameters: dict[str, list[int]]
    input_shapes: list[list[int]]
    output_shape: list[int]
    dtype: str
    macs: int
    """Multiply-adds for one image."""

    @property
    def mase_type(self) -> str:
        return "builtin_func" if self.layer is None else "module" if self.parameters else "module_related_func"

    def is_named(self, name: str) -> bool:
        """By its own name, or its submodule's with dots or underscores."""
        return name in (self.name, self.layer, (self.layer or "").replace(".", "_"))


def nodes_of(network: Network, options: Pass) -> list[Node]:
    """Those that give a tensor, in the order that they run."""
    nodes: dict[str, Node] = {}
    watch_nodes(network, options, [network.example_input()], lambda node, *_: nodes.__setitem__(node.name, node))
    return list(nodes.values())


@torch.no_grad()
def check_nodes(job: Job, options: Pass) -> None:
    """Refuses a graph that is not the model, and names the weights that no node has."""
    module, images = job.network.module.eval(), job.network.example_input()
    nodes = nodes_of(job.network, options)
    if options.style == "graph" and not options.cf_args:
        traced = graph_of(module, {}).forward(inner_input(module, images))
        if isinstance(traced, Tensor) and not torch.allclose(
            traced, module.forward(inner_input(module, images)), 1e-3, 1e-4
        ):
            raise InputError('The graph that torch.fx traces gives other outputs than the model. Set style = "module".')
    covered = {node.layer for node in nodes if node.macs}
    weighted = nn.Linear | nn.Conv1d | nn.Conv2d | nn.MultiheadAttention
    if hidden := [
        name for name, layer in module.named_modules() if isinstance(layer, weighted) and name not in covered
    ]:
        job.control.note(
            f"Passes do not see the weights of these, which are not called as layers: {some_of(hidden, 4)}."
        )


@torch.no_grad()
def watch_nodes(network: Network, options: Pass, batches: Iterable[Tensor], watch: Watch) -> None:
    """Calls `watch` with each node, its inputs and its output."""
    module = network.module.eval()
    if hasattr(module, QUANTIZERS):
        raise InputError("A pass cannot follow quantization-aware training. Put it in an earlier stage.")
    with ExitStack() as stack:
        if options.style == "graph":
            run = _Watcher(graph_of(module, options.cf_args), watch).run
            batches = (inner_input(module, batch) for batch in batches)
        else:
            run = module
            for name, layer in _layers(module):
                stack.enter_context(_watching(name, layer, watch))
        for batch in batches:
            run(batch)


@contextmanager
def changing(job: Job) -> Iterator[Network]:
    """Yields a plain copy of the job's network, which takes its place. Its `simulation` is then put in again."""
    revision = "pass-" + hashlib.sha256(job.network.revision.encode()).hexdigest()[:12]
    network = job.network.cloned(revision, simulation=list(job.network.simulation))
    clear_simulation(network.module)
    yield network
    apply_simulation(network.module, network.simulation)
    job.network = network


class _Watcher(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, watch: Watch) -> None:
        super().__init__(graph)
        self._watch = watch

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_") or str(node.target).startswith("simulation."):
            return super().run_node(node)
        inputs = _kept([self.env[each] for each in node.all_input_nodes])
        output = super().run_node(node)
        if isinstance(output, Tensor):
            layer = self.module.get_submodule(str(node.target)) if node.op == "call_module" else None
            self._watch(_described(node.name, node.op, node.target, layer, inputs, output), inputs, output)
        return output


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    last = None
    for name, layer in module.named_modules():
        if name and not (last and is_inside(name, last)) and (is_whole(layer) or not list(layer.children())):
            last = name
            yield name, layer


@contextmanager
def _watching(name: str, layer: nn.Module, watch: Watch) -> Iterator[None]:
    inputs: list[Tensor] = []

    def before(_: nn.Module, given: tuple[Any, ...]) -> None:
        inputs[:] = _kept(given)

    def after(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor):
            watch(_described(name, "call_module", name, layer, inputs, output), inputs, output)

    with layer.register_forward_pre_hook(before), layer.register_forward_hook(after):
        yield


def _kept(values: Iterable[Any]) -> list[Tensor]:
    """Copies, since a layer may work in place."""
    return [each.clone() for each in values if isinstance(each, Tensor)]


def _described(name: str, fx_op: str, target: Any, layer: Any, inputs: list[Tensor], output: Tensor) -> Node:
    if layer is None:
        title = getattr(target, "__name__", str(target))
        operation, parameters = re.sub(r"^i(?=add|sub|mul)", "", title.strip("_")), {}
    else:
        title, parameters = type(layer).__name__, dict(layer.named_parameters(recurse=False))
        operation = next((each for kind, each in _LAYER_OPERATIONS.items() if isinstance(layer, kind)), title.lower())
    macs = 0
    if operation in ("linear", "conv1d", "conv2d", "convtranspose2d"):
        weight = parameters["weight"] if parameters else inputs[1]
        macs = (inputs[0] if operation == "convtranspose2d" else output).numel() * weight[0].numel()
    elif operation in ("matmul", "bmm"):
        macs = output.numel() * inputs[0].shape[-1]
    return Node(
        name=name,
        fx_op=fx_op,
        operation=operation,
        layer=None if layer is None else str(target),
        target=title,
        parameters={key: list(each.shape) for key, each in parameters.items()},
        input_shapes=[list(each.shape) for each in inputs],
        output_shape=list(output.shape),
        dtype=str(output.dtype).removeprefix("torch."),
        macs=macs,
    )
