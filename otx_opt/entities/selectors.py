"""How a recipe names parameters, layers and operations."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated

import regex
from pydantic import AfterValidator, BeforeValidator, Field

from otx_opt.errors import InputError, some_of, unknown_name

if TYPE_CHECKING:
    from torch import nn

ALL, ALL_PRUNABLE = "__ALL__", "__ALL_PRUNABLE__"
_MATCH_SECONDS = 0.2
_MOST_REPEATS = 100


def check_pattern(pattern: str) -> str:
    # Compiling unrolls counted repeats, and nested ones multiply.
    counts = regex.findall(r"\{(?:\d{0,2},)?(\d{1,2}),?\}", pattern)
    if len(counts) < pattern.count("{") or math.prod(max(int(count), 1) for count in counts) > _MOST_REPEATS:
        raise ValueError(
            f"Input should have only counts such as {{2}} or {{1,3}}, with a product of at most {_MOST_REPEATS}"
        )
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"Input should be a regular expression ({error})") from error
    return pattern


def _check_selector(selector: str) -> str:
    return "re:" + check_pattern(selector[3:]) if selector.startswith("re:") else selector


Selector = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_check_selector)]
Params = Annotated[
    list[Selector], Field(max_length=5000), BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


def finds(pattern: str, name: str) -> bool:
    """`re.search`, for a pattern that may be slow by accident or design."""
    try:
        return regex.search(pattern, name, timeout=_MATCH_SECONDS) is not None
    except TimeoutError:
        raise InputError(f"The pattern {pattern[:80]} takes too long to match. Simplify it.") from None


def spellings(name: str) -> set[str]:
    """A detector's or segmenter's wrapper holds the model that a recipe was written for as `model`."""
    return {name, name.removeprefix("model.")}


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


def refuse_unmatched(kind: str, unmatched: list[str], names: Collection[str]) -> None:
    if unmatched:
        rest = f" These match nothing either: {some_of(unmatched[1:], 3)}." if unmatched[1:] else ""
        message = unknown_name(kind, unmatched[0], names)
        raise InputError(message + ("" if " Valid: " in message else f" Valid: {some_of(names)}.") + rest)
