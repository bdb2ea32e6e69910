"""A model's raw outputs are a tuple of tensors. A task whose model gives only one gets that tensor by itself."""

from collections.abc import Sequence
from typing import Any


def all_of(raw: Any) -> tuple[Any, ...]:
    """From a module or a task."""
    return tuple(raw) if isinstance(raw, tuple | list) else (raw,)


def one_or_all(raw: Sequence[Any]) -> Any:
    """For a task."""
    return raw[0] if len(raw) == 1 else tuple(raw)
