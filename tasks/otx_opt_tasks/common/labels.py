"""Label files, and matching a dataset's classes to a model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx_opt import DatasetEntity, InputError, LabelEntity, LabelSchemaEntity, label_key, read_text, some_of

NAME_FILES = ("classes.txt", "labels.txt", "class_names.txt", "synsets.txt", "obj.names")
MOST_CLASSES = 100_000
_SEPARATORS = " \t,;:"
_ADVICE = "List the model's classes in order, a line each, in a file for --labels."


def read_labels(path: Path, folder_names: Collection[str]) -> LabelSchemaEntity:
    """Names may hold spaces, so the folders tell where a name ends and its description begins."""
    lines = [line.strip(_SEPARATORS) for line in read_text(path).replace("\xa0", " ").splitlines()]
    lines = [line for line in lines if line]
    folders = {label_key(name): name for name in folder_names}
    lines = _by_own_indices(lines, folders, path)
    whole_lines = {label_key(line.strip('"')) for line in lines}
    described_folders = {key: name for key, name in folders.items() if key not in whole_lines}
    found = [_named_by_folder(line, folders, described_folders) for line in lines]

    # A class with no folder is read as the others are.
    one_word_names = any(label and label.description for label in found) and not any(
        " " in name for name in folder_names
    )
    separator = f"[{_SEPARATORS}]+" if one_word_names else "\t+"
    parts = ([part.strip('"') for part in re.split(separator, line, maxsplit=1)] for line in lines)
    labels = [label or LabelEntity(name, "".join(rest)) for label, (name, *rest) in zip(found, parts, strict=True)]
    if not labels:
        raise InputError(f"{path} is empty. {_ADVICE}")
    claimed = Counter(label.name for label in found if label)
    if repeated := [name for name, count in claimed.items() if count > 1]:
        raise InputError(f"{path} lists {some_of(repeated)} more than once. Give each class one line.")
    return LabelSchemaEntity(labels)


def _by_own_indices(lines: list[str], folders: Collection[str], path: Path) -> list[str]:
    """If each line gives its index, after its name or before it, then that sets the order."""
    if any(label_key(line.strip('"')) in folders for line in lines):
        return lines
    readings = []
    for pattern in (rf"(?P<name>.*?)[{_SEPARATORS}]+(?P<index>\d+)", rf"(?P<index>\d+)[{_SEPARATORS}]+(?P<name>.*)"):
        found = [match for line in lines if (match := re.fullmatch(pattern, line))]
        found.sort(key=lambda match: int(match["index"]))
        counts_up = any(
            [int(match["index"]) for match in found] == list(range(first, first + len(lines))) for first in (0, 1)
        )
        if counts_up and len({match["name"] for match in found}) == len(lines):
            # Where the folders have the numbers for names, the rest of the line describes them.
            is_named = any(label_key(match["name"].strip('"')) in folders for match in found)
            is_described = not is_named and any(match["index"] in folders for match in found)
            readings.append(
                [f"{match['index']}\t{match['name']}" if is_described else match["name"] for match in found]
            )
    if len(readings) == 2 and readings[0] != readings[1]:
        raise InputError(f"{path} has two numbers in each line, and either could be the index. {_ADVICE}")
    return readings[0] if readings else lines


def _named_by_folder(line: str, folders: dict[str, str], described_folders: dict[str, str]) -> LabelEntity | None:
    if name := folders.get(label_key(line.strip('"'))):
        return LabelEntity(name)
    for gap in reversed(list(re.finditer(f"[{_SEPARATORS}]+", line))):
        if name := described_folders.get(label_key(line[: gap.start()].strip('"'))):
            return LabelEntity(name, line[gap.end() :].strip('"'))
    return None


def positions(names: Sequence[str], used: Collection[int], order: LabelSchemaEntity, source: object) -> list[int]:
    """Where each of the data's classes stands in `order`. One that is not used need not, and gets -1."""
    exact = {name: index for index, name in enumerate(order.names)}
    loose = {label_key(name): index for index, name in enumerate(order.names)}
    found = [exact.get(name, loose.get(label_key(name), -1)) for name in names]
    if unknown := [names[index] for index in sorted(used) if found[index] < 0]:
        raise InputError(
            f"The data has classes that {source} does not name: {some_of(unknown)}. "
            f"It names: {some_of(order.names)}. {_ADVICE}"
        )
    return found


def share_a_name(names: Iterable[str], known: LabelSchemaEntity) -> bool:
    real = {label_key(label.name) for label in known.labels if not label.is_placeholder}
    return any(label_key(name) in real for name in names)


def check_count(known: LabelSchemaEntity | None, classes: int) -> None:
    if known and len(known.labels) != classes:
        raise InputError(f"The label schema has {len(known.labels)} classes, and the model has {classes}.")


def other_count(dataset: DatasetEntity, classes: int) -> InputError:
    source, own = dataset.labels_file or dataset.folder or "The data", dataset.label_schema.names
    return InputError(
        f"{source} has {len(own)} classes ({some_of(filter(None, own))}), and the "
        f"model has {classes}. {_ADVICE} If the model was not trained on these classes, give its "
        "--weights, or train it with `otx-opt run --mode train`."
    )


def completed(own: Sequence[LabelEntity], known: LabelSchemaEntity | None, classes: int) -> LabelSchemaEntity:
    """The data's names, and the model's own or a number where the data has none."""
    fallback = known.labels if known else [LabelEntity(str(index)) for index in range(classes)]
    return LabelSchemaEntity(
        [
            own[index] if index < len(own) and own[index].name not in ("", spare.name) else spare
            for index, spare in enumerate(fallback)
        ]
    )


def with_targets(dataset: DatasetEntity, change: Callable[[Any], Any], schema: LabelSchemaEntity) -> DatasetEntity:
    """The dataset in the model's order."""
    items = [replace(item, target=change(item.target)) for item in dataset]
    return replace(
        dataset, items=items, label_schema=schema, in_model_order=True, labels_are_partial=False, class_ids=None
    )


def numbered(dataset: DatasetEntity, count: int, names: Mapping[int, str], labels_file: Path | None) -> DatasetEntity:
    """Names a dataset whose targets are already the model's indices, of which it uses the first `count`."""
    if labels_file is None:
        partial_names = LabelSchemaEntity.from_labels(names.get(index, "") for index in range(count))
        return replace(dataset, label_schema=partial_names, in_model_order=True, labels_are_partial=True)
    schema = read_labels(labels_file, list(names.values()))
    if count > len(schema.labels):
        raise InputError(
            f"The data uses class index {count - 1}, and {labels_file} lists {len(schema.labels)} classes. "
            "Indices start at 0."
        )
    for index, name in names.items():
        if name in schema.names and schema.names[index] != name:
            raise InputError(
                f"The lists give '{name}' the index {index}, and {labels_file} gives it "
                f"{schema.names.index(name)}. Both must be in the model's order."
            )
    return replace(dataset, label_schema=schema, in_model_order=True, labels_file=labels_file)


def first_spellings(names: Iterable[str]) -> dict[str, str]:
    """People vary the case of a name within one file."""
    first: dict[str, str] = {}
    return {name: first.setdefault(label_key(name), unicodedata.normalize("NFC", name)) for name in names}
