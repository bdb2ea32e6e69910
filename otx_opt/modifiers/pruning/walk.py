"""Runs a model one stretch at a time over many images, so that a layer can be changed before the next sees it."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

_aten = torch.ops.aten


class Walk:
    def __init__(self, module: nn.Module, example: Tensor) -> None:
        """All batches have the example's shape. Weights are read from `module` as they are at each moment."""
        program = torch.export.export(module.eval(), (example,), strict=False)
        signature = program.graph_signature
        self._module, self._constants = module, program.constants
        self._stored = {
            **signature.inputs_to_parameters,
            **signature.inputs_to_buffers,
            **signature.inputs_to_lifted_tensor_constants,
        }
        self._nodes = [node for node in program.graph.nodes if node.op == "call_function"]
        self._places = {node: place for place, node in enumerate(self._nodes)}
        (self._image,) = (node for node in program.graph.nodes if node.name in signature.user_inputs)
        self._batches: list[tuple[int, dict[fx.Node, Any]]] = []
        """How far each batch has come, and the values that the rest of the model needs."""
        self.layers = {name: node for node in self._nodes if (name := self._layer_of(node))}
        """The call of each convolution and linear layer, in the order that they run."""

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Tensor) -> None:
        self._batches.append((0, {self._image: batch.bfloat16()}))

    def advance(self, stop: fx.Node, check: Callable[[], None]) -> Iterator[Callable[[fx.Node], Tensor]]:
        """Runs up to `stop`. For each batch, yields a function that gives the value of it or of a live node.

        A batch moves past `stop` if its value was asked for.
        """
        end = self._places[stop]
        for index, (start, stored) in enumerate(self._batches):
            check()
            values = {node: _as(value, torch.float32) for node, value in stored.items()}
            for place in range(start, end):
                self._value(self._nodes[place], values)
                values = {node: value for node, value in values.items() if self._is_needed(node, place + 1)}
            yield partial(self._value, values=values)
            # Half the memory, and far more precision than INT8 will leave.
            after = end + (stop in values)
            live = {node: _as(value, torch.bfloat16) for node, value in values.items() if self._is_needed(node, after)}
            self._batches[index] = after, live

    def most_bytes_from(self, stop: fx.Node) -> int:
        """What one batch takes to store, at the largest of the layers from `stop` on."""
        stops = [place for layer in self.layers.values() if (place := self._places[layer]) >= self._places[stop]]
        return max(self._live_bytes[place] for place in stops)

    @cached_property
    def _live_bytes(self) -> list[int]:
        sizes = [0] * len(self._nodes)
        for node in [self._image, *self._nodes]:
            if isinstance(value := node.meta.get("val"), Tensor):
                last = max((self._places.get(user, len(sizes) - 1) for user in node.users), default=-1)
                for place in range(self._places.get(node, -1) + 1, last + 1):
                    sizes[place] += 2 * value.numel()
        return sizes

    def norm_after(self, layer: fx.Node) -> nn.Module | None:
        norm = _only_user(layer)
        if norm is None or norm.target != _aten.batch_norm.default or not isinstance(norm.args[3], fx.Node):
            return None
        return self._module.get_submodule(self._stored[norm.args[3].name].removesuffix(".running_mean"))

    def shortcut_of(self, layer: fx.Node) -> fx.Node | None:
        """What the layer's output is added to, if that is known before the layer runs."""
        branch = _only_user(layer) if self.norm_after(layer) else layer
        while (user := _only_user(branch)) and user.target == _aten.dropout.default:
            branch = user
        if user is None or user.target not in (_aten.add.Tensor, _aten.add_.Tensor) or user.kwargs:
            return None
        other: Any = user.args[0] if user.args[1] is branch else user.args[1]
        earlier = other in self._places and self._places[other] < self._places[layer]
        return other if earlier and other.meta["val"].shape == layer.meta["val"].shape else None

    def _layer_of(self, node: fx.Node) -> str | None:
        """Only a call that is all of its layer's work, and nothing else, shows what the layer should give."""
        if node.target not in (_aten.conv2d.default, _aten.linear.default):
            return None
        inputs, weight, bias = [*node.args, None][:3]
        if getattr(inputs, "name", "") in self._stored:
            return None
        name, _, attribute = self._stored.get(getattr(weight, "name", ""), "").rpartition(".")
        if attribute != "weight" or sum(weight in other.args[1:2] for other in self._nodes) > 1:
            return None
        has_bias = getattr(self._module.get_submodule(name), "bias", None) is not None
        own_bias = self._stored.get(getattr(bias, "name", "")) == f"{name}.bias" if has_bias else bias is None
        return name if own_bias else None

    def _is_needed(self, node: fx.Node, place: int) -> bool:
        return any(self._places.get(user, place) >= place for user in node.users)

    def _value(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node not in values:
            operation: Any = node.target
            arguments, options = fx.node.map_arg(
                (node.args, node.kwargs), lambda each: values[each] if each in values else self._tensor(each.name)
            )
            values[node] = operation(*arguments, **options)
        return values[node]

    def _tensor(self, input_name: str) -> Tensor:
        name = self._stored[input_name]
        if name in self._constants:
            return self._constants[name]
        owner, _, attribute = name.rpartition(".")
        return getattr(self._module.get_submodule(owner), attribute)


def _only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _as(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
