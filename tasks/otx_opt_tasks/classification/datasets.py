"""Class folders, `path index` lists and torch datasets."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from otx_opt import (
    IMAGE_SUFFIXES,
    DataFolder,
    DatasetEntity,
    DatasetItemEntity,
    InputError,
    LabelSchemaEntity,
    Subset,
    files_under,
    is_litter,
    label_key,
    leads_back,
    read_text,
    some_of,
    subset_named,
)
from otx_opt_tasks.classification.tables import read_tables
from otx_opt_tasks.classification.targets import Target, indexed, ordered_by
from otx_opt_tasks.common.labels import NAME_FILES
from otx_opt_tasks.common.torch_data import read_pairs
from otx_opt_tasks.detection.datasets import layouts_in

_LIST_LINE = re.compile(r'"?(?P<path>.+?)"?[\s,;]+"?(?P<index>\d{1,6})"?')
_LAYOUTS = (
    "Valid: DIR/CLASS/images, DIR/train|val|test/CLASS/images, train.txt and val.txt of `path index` lines, or "
    "a CSV file of images and labels. For boxes or masks, add --task detection or --task segmentation."
)
_NOT_A_CLASS = re.compile(r"(?<![a-z])(images?|imgs?|train|val|valid|test)(?![a-z])")
_TABLES = (".csv", ".tsv", ".jsonl")
_OTHER_TASKS_FOLDERS = {"annotations", "jpegimages", "labels", "masks"}


def read_folder(folder: Path, labels_file: Path | None) -> DatasetEntity:
    if folder.suffix.lower() in _TABLES and folder.is_file():
        return read_tables(DataFolder(folder), [folder.absolute()], labels_file)
    if not folder.is_dir():
        raise InputError(f"The data folder {folder} does not exist. {_LAYOUTS}")
    entries = _entries(folder)
    splits = _by_subset((path.name, path) for path in entries if path.is_dir())
    lists = _by_subset((path.stem, path) for path in entries if path.suffix.lower() == ".txt")
    # Lists give the model's own indices, so they outrank folders, unless they cover fewer splits.
    if lists and lists.keys() >= splits.keys():
        named = next((path for path in entries if path.name.lower() in NAME_FILES), None)
        return _read_lists(folder, lists, labels_file or named)

    inner = [path for split in splits.values() for path in _entries(split)]
    classes = {path.name.lower() for path in (inner if splits else entries) if path.is_dir()}
    tables = [path for path in entries + inner if path.suffix.lower() in _TABLES]
    if sum(not _NOT_A_CLASS.search(name) for name in classes - _OTHER_TASKS_FOLDERS) < 2:
        if tables:
            return read_tables(DataFolder(folder), tables, labels_file)
        _refuse_other_tasks(DataFolder(folder, expects_masks=True))
    if (foreign := classes & _OTHER_TASKS_FOLDERS) and classes & {"annotations", "images", "jpegimages"}:
        raise InputError(f"{folder} has a folder '{min(foreign)}', so its folders are not classes. {_LAYOUTS}")

    dataset = _read_class_folders(folder, splits or {Subset.NONE: folder})
    if splits and (others := [path.name for path in entries if path.is_dir() and path not in splits.values()]):
        dataset.notes.append(f"Only train, val and test are read. Passed over in {folder}: {some_of(others)}.")
    if tables:
        dataset.notes.append(f"The folders give the classes. To take them from {tables[0]}, name it as --data.")
    return ordered_by(dataset, labels_file)


def _refuse_other_tasks(folder: DataFolder) -> None:
    """Their one folder of images would otherwise pass for a class."""
    if layouts := layouts_in(folder):
        raise InputError(
            f"{folder.root} holds boxes ({', '.join(layouts)}), and no classes of images. Add --task detection."
        )
    if folder.masks and folder.images:
        raise InputError(f"{folder.root} holds masks, and no classes of images. Add --task segmentation.")


def from_torch(source: Any, labels_file: Path | None) -> DatasetEntity:
    """Datasets of `(image, class index)` pairs or, for multi-label data, of images and vectors of 0 and 1."""
    items, names = read_pairs(source, _target_at, "(image, class index)")
    # Hugging Face gives -1 for each image of a test split whose labels are kept secret.
    if all(item.target == -1 for item in items if item.subset == Subset.TESTING):
        items = [item for item in items if item.subset != Subset.TESTING]
    if not items or any(isinstance(item.target, int) and item.target < 0 for item in items):
        raise InputError("Some of the dataset's class indices are negative. Leave the images without a label out.")
    if len({type(item.target) for item in items}) > 1:
        raise InputError("Some of the dataset's targets are a class index, and others a vector.")
    if not names:
        return indexed(DatasetEntity(items), {}, labels_file)
    schema = replace(LabelSchemaEntity.from_labels(names), multi_label=isinstance(items[0].target, tuple))
    return ordered_by(DatasetEntity(items, schema), labels_file)


def _target_at(dataset: Any, index: int) -> Target:
    _, target = dataset[index]
    if np.size(values := np.asarray(target)) > 1:
        if values.ndim != 1 or not np.isin(values, (0, 1)).all():
            raise ValueError("its target is a vector, but not one of 0 and 1")
        return tuple(np.flatnonzero(values).tolist())
    if values.dtype.kind in "US":
        raise ValueError(f"its target is the text '{target}'")
    return int(values.item())


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name) and not leads_back(path))


def _by_subset(named: Iterable[tuple[str, Path]]) -> dict[Subset, Path]:
    found: dict[Subset, Path] = {}
    for name, path in named:
        if (subset := subset_named(name)) and found.setdefault(subset, path) != path:
            raise InputError(f"{found[subset]} and {path} are both the {subset.name.lower()} split. Keep one.")
    return found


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
            for path in files_under(folder):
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
    return indexed(DatasetEntity(items, folder=root), names if folders_name_classes else {}, labels_file)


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
