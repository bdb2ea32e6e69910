"""How a recipe names parameters, layers and operations."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Annotated

import regex
from pydantic import AfterValidator, BeforeValidator, Field

from otx_opt.errors import InputError, some_of, unknown_name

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


def refuse_unmatched(kind: str, unmatched: list[str], names: Collection[str]) -> None:
    if unmatched:
        rest = f" These match nothing either: {some_of(unmatched[1:], 3)}." if unmatched[1:] else ""
        message = unknown_name(kind, unmatched[0], names)
        raise InputError(message + ("" if " Valid: " in message else f" Valid: {some_of(names)}.") + rest)
