"""Reads recipe files, ours and other systems', into the data of one recipe model."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.errors import InputError, first_line, refuse_sparsezoo
from otx_opt.files import bounded, parse_yaml, read_text
from otx_opt.recipe.readers import mase, otx, sparseml
from otx_opt.recipe.variables import RecipeArgs, parse_args

_LONGEST = 1_000_000
_MARKER = re.compile(r"^(?:---|\+\+\+)[ \t]*$", re.MULTILINE)


def read_recipe(source: str | Path, hyperparameters: Hyperparameters, args: RecipeArgs | None) -> dict[str, Any]:
    """A string with a line break is the recipe itself, and never a path."""
    if isinstance(source, str) and "\n" in source:
        text = source.removeprefix("\ufeff").replace("\r\n", "\n")
        name, title, suffix = "custom", "The recipe", _suffix_for(text)
    else:
        refuse_sparsezoo(source)
        path = Path(source)
        text, name, title, suffix = read_text(path), path.stem, str(path), path.suffix.lower()
    if len(text) > _LONGEST:
        raise InputError(f"{title} is longer than the limit of {_LONGEST:,} characters.")

    if suffix == ".md":
        text = _front_matter(text, title)
    if suffix in (".json", ".toml"):
        content = _parse_strictly(text.replace("\xa0", " "), suffix, title)
    else:
        content = parse_yaml(text, title, sparseml.TagLoader)

    if sparseml.holds_modifiers(content):
        data = sparseml.read(content, parse_args(args))
    elif not isinstance(content, dict) or not content:
        raise InputError(f"{title} holds no modifiers. docs/recipes.md describes the formats.")
    elif suffix == ".toml" or "passes" in content:
        data = mase.read(content)
    elif content.keys() & {"base", "order_of_parts", "nncf_config"}:
        data = otx.read(content, hyperparameters)
    else:
        sparseml.refuse_untagged(content, title)
        data = content
    return {"name": name} | data


def _suffix_for(text: str) -> str:
    if len(_MARKER.findall(text)) > 1:
        return ".md"
    if re.match(r'\s*\{\s*"', text):
        return ".json"
    return ".toml" if re.search(r"^[ \t]*\[(passes|transform)[.\]]", text, re.MULTILINE) else ".yaml"


def _front_matter(text: str, title: str) -> str:
    """Blank lines stand for what comes before it, so that messages count the file's own lines."""
    before, *parts = _MARKER.split(text, maxsplit=2)
    if len(parts) < 2:
        raise InputError(f"{title} has no recipe between two `---` lines.")
    return "\n" * before.count("\n") + parts[0]


def _parse_strictly(text: str, suffix: str, title: str) -> Any:
    try:
        return bounded(tomllib.loads(text) if suffix == ".toml" else json.loads(text), title)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{title} is not valid {suffix[1:].upper()}: {first_line(error)}.") from error
