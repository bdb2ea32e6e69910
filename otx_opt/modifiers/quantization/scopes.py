"""Which operations a `Scope` leaves out, in a module and in the graphs that are exported from it."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otx_opt.entities.quantization import QuantizationSettings, Scope
from otx_opt.entities.selectors import finds, refuse_unmatched, spellings
from otx_opt.network.network import Network
from otx_opt.network.programs.program import FILE_NODES
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.runtimes.openvino import layer_name

_SYNONYMS = {"convolution": "conv2d", "folded": "conv2d", "iadd": "add", "imul": "mul", "radd": "add", "rmul": "mul"}
_OPERATORS = ("add", "sub", "mul", "matmul")


class Operation(NamedTuple):
    path: str
    """Of the module that calls it."""
    name: str


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.stack, self.seen = [""], set[Operation]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := function(*args, **(kwargs or {})), Tensor):
            self.seen.add(Operation(self.stack[-1], _plain(getattr(function, "__name__", ""))))
        return result

    def leave(self, *_: object) -> None:
        self.stack.pop()


def operations(module: nn.Module, example: Tensor) -> set[Operation]:
    recorder, modes = _Recorder(), {layer: layer.training for layer in module.modules()}
    with ExitStack() as watchers, torch.no_grad():
        for name, layer in module.named_modules():
            watchers.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: recorder.stack.append(name)))
            watchers.enter_context(layer.register_forward_hook(recorder.leave))
        example = example.to(next(module.parameters()).device)
        with recorder:
            module.eval()(example)
    for layer, training in modes.items():
        layer.training = training
    return {each for each in recorder.seen if not each.path.startswith(QUANTIZERS)}


def operations_outside(scope: Scope, module: nn.Module, example: Tensor, *, strict: bool = True) -> set[Operation]:
    if not scope.only and not scope.ignore:
        return set()
    everything = operations(module, example)
    found = {
        entry: {each for each in everything if _matches(entry, each, module)} for entry in scope.only + scope.ignore
    }
    return _outside(scope, everything, found, [name for name, _ in module.named_modules() if name], strict)


def nodes_outside(scope: Scope, network: Network, nodes: Collection[str], *, strict: bool = True) -> set[str]:
    """`nodes` are names in the network's OpenVINO or ONNX graph."""
    if not scope.only and not scope.ignore:
        return set()
    if not network.is_editable:
        found = {
            entry: {name for name in nodes if name == entry or (entry.startswith("re:") and finds(entry[3:], name))}
            for entry in scope.only + scope.ignore
        }
        return _outside(scope, set(nodes), found, nodes, strict)
    everything = operations(network.module, network.example_input())
    outside = operations_outside(scope, network.module, network.example_input(), strict=strict)
    # A converter may name an operation otherwise, so a module that is all outside counts whole.
    whole = {each.path for each in outside} - {each.path for each in everything - outside}
    return {name for name in nodes if (each := _operation_of(name)) and (each in outside or each.path in whole)}


def unquantized_nodes(settings: QuantizationSettings, network: Network, nodes: Collection[str]) -> set[str]:
    """Those outside the scope, and those of the `float_layers`, which a factored layer's halves belong to."""
    halves = [
        f"{name}.{half}"
        for name in settings.float_layers
        if name in network.edits.factored
        for half in ("vertical", "horizontal")
    ]
    in_float = {*settings.float_layers, *halves}
    return nodes_outside(settings, network, nodes, strict=False) | {
        name for name in nodes if layer_name([name]) in in_float
    }


def _outside(
    scope: Scope, everything: set[Any], found: dict[str, set[Any]], names: Collection[str], strict: bool
) -> set[Any]:
    if strict and scope.strict:
        # To ignore one of PyTorch's classes is no mistake, even in a model without it.
        harmless = {entry for entry in scope.ignore if isinstance(getattr(nn, entry, None), type)}
        refuse_unmatched(
            "layer", [entry for entry, matched in found.items() if not matched and entry not in harmless], names
        )
    if strict and not any(found[entry] for entry in scope.only):
        refuse_unmatched("layer", scope.only, names)
    inside = set().union(*(found[entry] for entry in scope.only)) if scope.only else everything
    return everything - inside.difference(*(found[entry] for entry in scope.ignore))


def _matches(entry: str, operation: Operation, module: nn.Module) -> bool:
    parts = operation.path.split(".") if operation.path else []
    paths = [".".join(parts[: depth + 1]) for depth in range(len(parts))]
    classes = [type(module.get_submodule(path)).__name__ for path in paths]
    in_file = [name for path in paths for name in getattr(module.get_submodule(path), FILE_NODES, ())]
    if entry in in_file:
        return True
    if entry.startswith("re:"):
        # NNCF 2 named a call like ResNet/Sequential[layer1]/BasicBlock[0]/NNCFConv2d[conv1]/conv2d_0.
        kinds = [f"NNCF{kind}" if kind in ("Conv2d", "Linear") else kind for kind in classes]
        call = f"__{operation.name}__" if operation.name in _OPERATORS else operation.name
        old_name = "/".join([type(module).__name__, *map("{}[{}]".format, kinds, parts), f"{call}_0"])
        return any(finds(entry[3:], name) for name in (old_name, *spellings(operation.path), *in_file))
    if "/" in entry:
        path, call = ".".join(re.findall(r"\[(.*?)\]", entry)), entry.rpartition("/")[2].rpartition("_")[0]
        return path in spellings(operation.path) and _plain(call) == operation.name
    return entry in classes or any(entry in spellings(path) for path in paths)


def _operation_of(node: str) -> Operation | None:
    found = re.match(r"(?:__module\.([^/]*)/(?:aten::)?|aten::)(\w+)", node)
    return Operation(found[1] or "", _plain(found[2])) if found else None


def _plain(name: str) -> str:
    return _SYNONYMS.get(name.strip("_"), name.strip("_"))
