"""The base of every schema of options, and validation that reports all problems at once."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from otx_opt.errors import InputError, some_of

_UNION_MEMBER = re.compile(r"str|int|float|constrained-\w+|[\w-]+\[.*\]")
# By pydantic's type of error, or the first word of that.
_WANTED = {
    "int": "be a whole number",
    "float": "be a number",
    "finite_number": "be a number",
    "bool": "be true or false",
    "string_type": "be text",
    "string_pattern_mismatch": "be a plain name",
    "string_too_long": "have at most {max_length} characters",
    "list": "be a list",
    "tuple": "be a list",
    "dict": "be a mapping of names to values",
    "model_type": "be a mapping of names to values",
    "too_long": "have at most {max_length} values",
    "too_short": "have at least {min_length} values",
    "greater_than": "be greater than {gt}",
    "greater_than_equal": "be at least {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be at most {le}",
}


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
            return [(_dotted(problem), cls._explain(problem, prefix)) for problem in error.errors()]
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
        key = _dotted(problem)
        if problem["type"] == "missing":
            return f"{prefix}{key} is required."
        if problem["type"] != "extra_forbidden":
            reason = plain_reason(problem)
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


def plain_reason(problem: ErrorDetails) -> str:
    """In place of pydantic's own words."""
    context, kind = problem.get("ctx", {}), problem["type"]
    bounds = {key: f"{value:g}" if isinstance(value, float) else value for key, value in context.items()}
    if wanted := _WANTED.get(kind) or _WANTED.get(kind.partition("_")[0]):
        return "it should " + wanted.format(**bounds)
    return re.sub(r"^(Value error, )?(Input (?=should))?", lambda found: "it " if found[2] else "", problem["msg"])


def _dotted(problem: ErrorDetails) -> str:
    """Without the names that pydantic gives to the members of a union."""
    return ".".join(str(part) for part in problem["loc"] if not _UNION_MEMBER.fullmatch(str(part)))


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
