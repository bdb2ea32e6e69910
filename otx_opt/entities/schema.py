"""The base of every schema of options, and validation that reports all problems at once."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from otx_opt.errors import InputError, some_of


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: object, info: ValidationInfo) -> object:
        """A choice may be in any letter case, and a switch is no number."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        choices = list(_choices(annotation))
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation), *map(type, choices)):
            raise ValueError("Input should not be true or false")
        spellings = {each.lower(): each for each in choices if isinstance(each, str)}

        def spelt(each: object) -> object:
            return spellings.get(each.strip().lower(), each) if isinstance(each, str) else each

        return list(map(spelt, value)) if choices and isinstance(value, list) else spelt(value)

    @classmethod
    def parse(cls, values: object, prefix: str = "") -> Self:
        """Validates plain data. `prefix` is the dotted place of these options, for messages."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(problem, prefix) for problem in error.errors())) from error

    @classmethod
    def problems(cls, values: object, prefix: str = "") -> list[tuple[str, str]]:
        """What `parse` would complain of, by dotted key."""
        try:
            cls.model_validate(values)
        except ValidationError as error:
            return [(".".join(map(str, problem["loc"])), cls._explain(problem, prefix)) for problem in error.errors()]
        return []

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
                yield from (f"{name}.{key}" for key in field.annotation.dotted_keys())

    @classmethod
    def _keyed_options(cls, place: tuple[int | str, ...]) -> list[str]:
        """The valid keys at `field.NAME.key`, where the field maps names of the user's choice to options."""
        field = cls.model_fields.get(str(place[0]))
        entry = get_args(field.annotation)[-1:] if field and len(place) == 3 else ()
        return list(getattr(entry[0], "model_fields", ())) if entry else []

    @classmethod
    def _explain(cls, problem: ErrorDetails, prefix: str) -> str:
        key = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "missing":
            return f"{prefix}{key} is required."
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "value_error" and isinstance(problem["input"], Mapping):  # of fields together
                return f"{(prefix + key).rstrip('.')}: {reason}."
            return f"{(prefix + key).rstrip('.')}: {reason}, but it is {str(problem['input'])[:80]!r}."
        group, _, leaf = key.rpartition(".")
        keys = [*cls.dotted_keys(), *(f"{group}.{name}" for name in cls._keyed_options(problem["loc"]))]
        in_other_group = [known for known in keys if known.rpartition(".")[2] == leaf]
        nearest = in_other_group or difflib.get_close_matches(key[:200], keys, n=1, cutoff=0.5)
        siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == group]
        hint = f" Did you mean '{prefix}{nearest[0]}'?" if nearest else ""
        valid = f" Valid here: {some_of(siblings, 12)}." if siblings else ""
        return f"Unknown key '{prefix}{key}'.{hint}{valid}"


def _choices(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        yield from (choice for part in get_args(annotation) for choice in _choices(part))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it. Mappings merge by key, and `a.b` is short for `a: {b: ...}`."""
    result = dict(base)
    for dotted, change in changes.items():
        key, _, rest = str(dotted).partition(".")
        value = {rest: change} if rest else change
        if isinstance(value, Mapping) and key != "metadata":  # whose keys are the user's own
            value = merged(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        result[key] = value
    return result
