"""Finds the parameters that a recipe names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from otx_opt.entities.selectors import ALL, ALL_PRUNABLE, finds, refuse_unmatched, spellings

if TYPE_CHECKING:
    from torch import nn


def select_parameters(module: nn.Module, selectors: Iterable[str], *, strict: bool = True) -> dict[str, nn.Parameter]:
    """A selector is a dotted name, `re:` and a pattern for the start of names, `__ALL__` or `__ALL_PRUNABLE__`."""
    from torch import nn

    from otx_opt.network.quantizers import QUANTIZERS

    named = {name: each for name, each in module.named_parameters() if not name.startswith(QUANTIZERS)}
    layers = nn.modules.conv._ConvNd | nn.Linear | nn.Embedding
    prunable = {id(layer.weight) for layer in module.modules() if isinstance(layer, layers)}

    def matches(selector: str, name: str) -> bool:
        if selector.startswith("re:"):
            return any(finds(f"^(?:{selector[3:]})", each) for each in spellings(name))
        return selector in (ALL, *spellings(name)) or (selector == ALL_PRUNABLE and id(named[name]) in prunable)

    found = {selector: {name for name in named if matches(selector, name)} for selector in selectors}
    if strict:
        refuse_unmatched("parameter", [selector for selector, names in found.items() if not names], named)
    chosen = set().union(*found.values())
    return {name: each for name, each in named.items() if name in chosen}
