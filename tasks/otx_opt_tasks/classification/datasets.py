"""Class folders, `path index` lists and torch datasets."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from otx_opt import (
    IMAGE_SUFFIXES,
    DatasetEntity,
    DatasetItemEntity,
    InputError,
    LabelSchemaEntity,
    Subset,
    label_key,
    read_text,
    some_of,
    subset_named,
)
from otx_opt_tasks.classification.labels import read_labels, reordered

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_NAME_FILES = ("synsets.txt", "classes.txt", "labels.txt")
_LIST_LINE = re.compile(r'"?(?P<path>.+?)"?[\s,;]+"?(?P<index>\d{1,6})"?')
_LAYOUTS = "Valid: DIR/CLASS/images, DIR/train|val|test/CLASS/images, or train.txt and val.txt of `path index` lines."


def read_folder(folder: Path, labels_file: Path | None) -> DatasetEntity:
    if not folder.is_dir():
        raise InputError(f"The data folder {folder} does not exist. {_LAYOUTS}")
    entries = _entries(folder)
    splits = _by_subset((path.name, path) for path in entries if path.is_dir())
    lists = _by_subset((path.stem, path) for path in entries if path.suffix.lower() == ".txt")
    # Lists give the model's own indices, so they outrank folders, unless they cover fewer splits.
    if lists and lists.keys() >= splits.keys():
        named = next((path for path in entries if path.name.lower() in _NAME_FILES), None)
        return _read_lists(folder, lists, labels_file or named)

    dataset = _read_class_folders(folder, splits or {Subset.NONE: folder})
    if splits and (others := [path.name for path in entries if path.is_dir() and path not in splits.values()]):
        dataset.notes.append(f"Only train, val and test are read. Passed over in {folder}: {some_of(others)}.")
    if labels_file:
        order = read_labels(labels_file, dataset.label_schema.names)
        return replace(reordered(dataset, order, labels_file), labels_file=labels_file)
    return dataset


def from_torch(source: Any, labels_file: Path | None) -> DatasetEntity:
    """Datasets of `(image, class index)` pairs: one, or a mapping of them by split."""
    by_name = source if isinstance(source, Mapping) else {"train": source}
    items, names = [], None
    for name, dataset in by_name.items():
        subset = subset_named(name)
        if subset is None:
            raise InputError(f"Unknown split '{name}'. Valid: train, val, test.")
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise InputError(
                f"The {name} data is a {type(dataset).__name__}. Valid: a folder, or a dataset with len() "
                "and indexing. Of a DataLoader, pass its .dataset."
            )
        if not len(dataset):
            raise InputError(f"The {name} dataset is empty.")
        classes = getattr(dataset, "classes", None)
        if names and classes and list(classes) != names:
            raise InputError(f"The {name} dataset has other classes than the one before it, so its indices differ.")
        names = list(classes) if classes else names
        items += [
            DatasetItemEntity(partial(_image_at, dataset, index), _class_at(dataset, index), subset)
            for index in range(len(dataset))
        ]
    if names:
        named = DatasetEntity(items, LabelSchemaEntity.from_labels(map(str, names)))
        if not labels_file:
            return named
        order = read_labels(labels_file, named.label_schema.names)
        return replace(reordered(named, order, labels_file), labels_file=labels_file)
    return _indexed(DatasetEntity(items), {}, labels_file)


def _image_at(dataset: Any, index: int) -> Any:
    return dataset[index][0]


def _class_at(dataset: Any, index: int) -> int:
    try:
        _, target = dataset[index]
        if int(target) < 0:
            raise ValueError(f"its index is {int(target)}")
        return int(target)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Item {index} of the dataset is not an (image, class index) pair: {error}.") from error


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_litter(path.name))


def _by_subset(named: Iterable[tuple[str, Path]]) -> dict[Subset, Path]:
    found: dict[Subset, Path] = {}
    for name, path in named:
        if (subset := subset_named(name)) and found.setdefault(subset, path) != path:
            raise InputError(f"{found[subset]} and {path} are both the {subset.name.lower()} split. Keep one.")
    return found


def _files_under(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        files += [Path(parent, name) for name in names if not _is_litter(name)]
    return sorted(files)


def _read_class_folders(root: Path, splits: Mapping[Subset, Path]) -> DatasetEntity:
    class_folders = {subset: [path for path in _entries(split) if path.is_dir()] for subset, split in splits.items()}
    spelling: dict[tuple[Subset, str], str] = {}
    first_spelling: dict[str, str] = {}
    for subset in sorted(class_folders):
        own = {path.name: unicodedata.normalize("NFC", path.name) for path in class_folders[subset]}
        # `Roses` in one split is `roses` in another, but `A` beside `a` in one split are two classes.
        distinct = len({label_key(name) for name in own}) == len(own)
        for name, composed in own.items():
            spelling[subset, name] = first_spelling.setdefault(label_key(name), composed) if distinct else composed
    # Sorted as torchvision's ImageFolder sorts, since that is what most models were trained with.
    names = sorted(set(spelling.values()))
    indices = {name: index for index, name in enumerate(names)}

    items: list[DatasetItemEntity] = []
    passed_over: list[Path] = []
    for subset, split in splits.items():
        count = len(items)
        passed_over += [path for path in _entries(split) if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()]
        for folder in class_folders[subset]:
            for path in _files_under(folder):
                if path.suffix.lower() in IMAGE_SUFFIXES:
                    items.append(DatasetItemEntity(path, indices[spelling[subset, folder.name]], subset))
                else:
                    passed_over.append(path)
        # A test folder of unlabelled images, as competitions ship, is no reason to stop.
        if len(items) == count and not (subset == Subset.TESTING and _entries(split) and not class_folders[subset]):
            raise InputError(f"{split} holds no images in class folders. {_LAYOUTS}")
    notes = [
        f"{len(passed_over)} files are not images in a class folder and were passed over: {some_of(passed_over, 3)}."
    ]
    return DatasetEntity(items, LabelSchemaEntity.from_labels(names), folder=root, notes=notes if passed_over else [])


def _read_lists(root: Path, lists: Mapping[Subset, Path], labels_file: Path | None) -> DatasetEntity:
    items = [item for subset, path in lists.items() for item in _read_list(root, path, subset)]
    parents: dict[int, set[str]] = defaultdict(set)
    for item in items:
        assert isinstance(item.media, Path)
        parents[item.target].add(item.media.parent.name)
    names = {index: min(folders) for index, folders in parents.items() if len(folders) == 1}
    folders_name_classes = len(set(names.values())) == len(parents) > 1
    return _indexed(DatasetEntity(items, folder=root), names if folders_name_classes else {}, labels_file)


def _read_list(root: Path, path: Path, subset: Subset) -> list[DatasetItemEntity]:
    items, missing = [], []
    for number, text in enumerate(read_text(path).splitlines(), 1):
        if not (line := text.strip(" \t,;\xa0")):
            continue
        if not (match := _LIST_LINE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: '{line[:80]}' is not `path index`, such as `cats/1.jpg 0`.")
        name = match["path"].replace("\\", "/")
        places = (base / name for base in (root, root / "images", root / path.stem))
        if image := next((place for place in places if place.is_file()), None):
            items.append(DatasetItemEntity(image, int(match["index"]), subset))
        else:
            missing.append(f"{name} (line {number})")
    if missing:
        raise InputError(f"{path} lists {len(missing)} images that are not under {root}: {some_of(missing, 3)}.")
    if not items:
        raise InputError(f"{path} is empty. {_LAYOUTS}")
    return items


def _indexed(dataset: DatasetEntity, names: Mapping[int, str], labels_file: Path | None) -> DatasetEntity:
    """Names a dataset whose targets are already the model's indices."""
    count = max(item.target for item in dataset) + 1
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
