"""Puts number formats into a model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from otx_opt.modifiers.passes.number_formats import NumberFormat, formats_in
from otx_opt.network.simulation import Simulated

# What a function's arguments are, in order.
_TWO_INPUTS, _WEIGHTED = ("data_in", "data_in"), ("data_in", "weight", "bias")
_ARGUMENTS = dict.fromkeys(("add", "sub", "mul"), _TWO_INPUTS) | dict.fromkeys(
    ("matmul", "bmm", "linear", "conv1d", "conv2d"), _WEIGHTED
)


class Rounding(nn.Module):
    """Gradients pass straight through."""

    def __init__(self, number_format: NumberFormat, owner: nn.Module | None = None) -> None:
        super().__init__()
        self.number_format, self._mode_of = number_format, [owner or self]

    def forward(self, values: Any) -> Any:
        if not isinstance(values, Tensor) or not values.is_floating_point():
            return values
        rounded = self.number_format.round(values.detach(), training=self._mode_of[0].training)
        return rounded + (values - values.detach()) if values.requires_grad else rounded


def simulate_formats(model: Simulated, data: Mapping[str, Any]) -> None:
    for entry in data["nodes"]:
        formats = formats_in(entry["config"])
        if "layer" in entry:
            stand_in = model.layer(entry["layer"])
            roundings = {operand: Rounding(each, stand_in.layer) for operand, each in formats.items()}
            stand_in.inputs += [roundings.pop("data_in")] if "data_in" in roundings else []
            stand_in.parameters |= roundings
            continue
        node = {each.name: each for each in model.graph(data["cf_args"]).graph.nodes}[entry["node"]]
        for place, operand in enumerate(_ARGUMENTS.get(entry["operation"], ("data_in",))[: len(node.args)]):
            if operand in formats and isinstance(source := node.args[place], fx.Node):
                node.update_arg(place, model.call_before(node, Rounding(formats[operand]), source))
