"""Label files, and matching a dataset's classes to a model's outputs."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from otx_opt import DatasetEntity, InputError, LabelEntity, LabelSchemaEntity, label_key, read_text, some_of

_SEPARATORS = " \t,;:"
_ADVICE = "List the model's classes in order, a line each, in a file for --labels."


def read_labels(path: Path, folder_names: Collection[str]) -> LabelSchemaEntity:
    """Names may hold spaces, so the folders tell where a name ends and its description begins."""
    lines = [line.strip(_SEPARATORS) for line in read_text(path).replace("\xa0", " ").splitlines()]
    lines = [line for line in lines if line]
    folders = {label_key(name): name for name in folder_names}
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


def _named_by_folder(line: str, folders: dict[str, str], described_folders: dict[str, str]) -> LabelEntity | None:
    if name := folders.get(label_key(line.strip('"'))):
        return LabelEntity(name)
    for gap in reversed(list(re.finditer(f"[{_SEPARATORS}]+", line))):
        if name := described_folders.get(label_key(line[: gap.start()].strip('"'))):
            return LabelEntity(name, line[gap.end() :].strip('"'))
    return None


def reordered(dataset: DatasetEntity, order: LabelSchemaEntity, source: object) -> DatasetEntity:
    exact = {name: index for index, name in enumerate(order.names)}
    loose = {label_key(name): index for index, name in enumerate(order.names)}
    indices = {name: exact.get(name, loose.get(label_key(name))) for name in dataset.label_schema.names}
    if unknown := [name for name, index in indices.items() if index is None]:
        raise InputError(
            f"The data has classes that {source} does not name: {some_of(unknown)}. "
            f"It names: {some_of(order.names)}. {_ADVICE}"
        )
    moved = list(indices.values())
    items = [replace(item, target=moved[item.target]) for item in dataset]
    return replace(dataset, items=items, label_schema=order, in_model_order=True)


def in_model_order(dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
    if known and len(known.labels) != classes:
        raise InputError(f"The label schema has {len(known.labels)} classes, and the model has {classes}.")
    own = dataset.label_schema.labels
    if not dataset.in_model_order and known:
        shared = {label_key(name) for name in known.names} & {label_key(label.name) for label in own}
        if shared or len(own) != classes:
            return reordered(dataset, known, f"the model, with its {classes} classes,")
    if len(own) > classes or (len(own) < classes and not dataset.labels_are_partial):
        source = dataset.labels_file or dataset.folder or "The data"
        raise InputError(
            f"{source} has {len(own)} classes ({some_of(label.name for label in own if label.name)}), and the "
            f"model has {classes}. {_ADVICE} If the model was not trained on these classes, give its "
            "--weights, or train it with `otx-opt run --mode train`."
        )
    fallback = known.labels if known else [LabelEntity(str(index)) for index in range(classes)]
    labels = [
        own[index] if index < len(own) and own[index].name not in ("", spare.name) else spare
        for index, spare in enumerate(fallback)
    ]
    return replace(dataset, label_schema=LabelSchemaEntity(labels), in_model_order=True, labels_are_partial=False)
