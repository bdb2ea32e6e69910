"""Images with masks, and bringing their classes into the model's order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from otx_opt import (
    DataFolder,
    DatasetEntity,
    InputError,
    LabelEntity,
    LabelSchemaEntity,
    label_key,
    some_of,
)
from otx_opt_tasks.common import labels
from otx_opt_tasks.common.torch_data import LABEL_KEYS, read_pairs
from otx_opt_tasks.segmentation.folders import read_folder
from otx_opt_tasks.segmentation.legends import Legend
from otx_opt_tasks.segmentation.masks import IGNORED, VOID, Mask, have_soft_edges, mask_values

_FEW_INDICES = 48
_VOID_NAMES = {"void", "unlabelled", "unlabeled", "ignore", "ignored"}


def read(source: Any, labels_file: Path | None) -> DatasetEntity:
    if isinstance(source, str | Path):
        dataset, legend = read_folder(DataFolder(Path(source), expects_masks=True))
    else:
        items, names = read_pairs(
            source, _torch_mask, "(image, mask)", ("mask", "annotation", "segmentation", *LABEL_KEYS)
        )
        dataset, legend = DatasetEntity(items), Legend([LabelEntity(name) for name in names or ()])

    if len(legend.labels) <= 2 and have_soft_edges([item.target for item in dataset]):
        dataset = replace(dataset, items=[replace(item, target=item.target.black_and_white()) for item in dataset])
        dataset.notes.append("The masks are black and white with soft edges. Grey levels from 128 count as white.")
    masks = [{*item.target.values} for item in dataset]
    # Two-class masks are usually saved black and white.
    binary = (
        len(legend.labels) <= 2 and not legend.is_drawn and all(each <= {0, 1} or each <= {0, VOID} for each in masks)
    )
    if binary and len(legend.labels) == 1:
        legend.labels.insert(0, LabelEntity("background"))
    if len(legend.labels) <= VOID and any(VOID in each for each in masks):
        dataset = _mapped(dataset, lambda value: value if value != VOID else 1 if binary else IGNORED)
        dataset.notes += [] if binary else [f"Pixels with the value {VOID} are neither trained on nor scored."]
    if not _used(dataset):
        raise InputError(f"The masks of {dataset.folder or 'the dataset'} give no pixel a class.")
    if not legend.labels and not labels_file:
        return labels.numbered(dataset, max(_used(dataset)) + 1, {}, None)
    order = labels.read_labels(labels_file, [label.name for label in legend.labels]) if labels_file else None
    dataset.label_schema = LabelSchemaEntity(legend.labels) if legend.labels or not order else order
    names = dataset.label_schema.names
    dataset = _ignoring(dataset, [index for index, name in enumerate(names) if label_key(name) in _VOID_NAMES])
    if order and legend.labels:
        named = _used(dataset) & set(range(len(names)))
        moved = dict(enumerate(labels.positions(dataset.label_schema.names, named, order, labels_file)))
        # A value that has no name stays out of range, for the check that follows `ignore_value`.
        dataset = _mapped(dataset, lambda index: moved.get(index, len(order.labels)))
        dataset.label_schema = order
    return replace(dataset, labels_file=labels_file, in_model_order=bool(labels_file))


def configured(dataset: DatasetEntity, ignore_value: int | None) -> DatasetEntity:
    if ignore_value is not None:
        masks = [item.target for item in dataset]
        classes = {mask.classes[mask.values.index(ignore_value)] for mask in masks if ignore_value in mask.values}
        dataset = _ignoring(dataset, list(classes - {IGNORED}))
        if dataset.labels_are_partial:
            dataset = labels.numbered(dataset, max(_used(dataset), default=0) + 1, {}, None)
    count, used = len(dataset.label_schema.labels), _used(dataset)
    if used and min(used) == 1 and max(used) == count and not dataset.labels_are_partial:
        return _counted_from_one(dataset)
    if dataset.labels_are_partial and count > max(_FEW_INDICES, 8 * len(used)):
        raise InputError(
            f"The masks hold the values {some_of(sorted(used))}, which look like grey levels rather than class "
            "indices. Name them in a labelmap.txt, with a line such as `road:128,128,128` for each class, "
            "or set task_options.ignore_value."
        )
    for item in dataset:
        if (largest := max(item.target.classes)) >= count:
            value = item.target.values[item.target.classes.index(largest)]
            raise InputError(
                f"The mask of {item.media if isinstance(item.media, Path) else 'an image'} has the value {value}, "
                f"and there are {count} classes, counted from 0. To leave such pixels out, "
                f"set task_options.ignore_value={value}."
            )
    return dataset


def in_model_order(dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
    labels.check_count(known, classes)
    own, used = dataset.label_schema.labels, _used(dataset)
    real = [index for index, label in enumerate(own) if label_key(label.name) not in _VOID_NAMES]
    if known and not dataset.in_model_order and labels.share_a_name((own[index].name for index in used), known):
        names = dataset.label_schema.names
        moved, schema = labels.positions(names, used, known, f"the model, with its {classes} classes,"), known
    elif len(own) == classes or (len(own) < classes and dataset.labels_are_partial):
        moved, schema = list(range(len(own))), labels.completed(own, known, classes)
    elif dataset.labels_are_partial and len(own) - 1 == classes and 0 not in used:
        dataset, moved, schema = _counted_from_one(dataset), list(range(classes)), labels.completed([], known, classes)
    elif len(real) == classes:  # the model has no output for the void
        moved = [real.index(index) if index in real else IGNORED for index in range(len(own))]
        schema = LabelSchemaEntity([own[index] for index in real])
    elif len(own) + 1 == classes and any(IGNORED in item.target.classes for item in dataset):
        moved, schema = (
            list(range(len(own))),
            LabelSchemaEntity([*own, known.labels[-1] if known else LabelEntity("void")]),
        )
    else:
        raise labels.other_count(dataset, classes)
    return labels.with_targets(_mapped(dataset, moved.__getitem__), lambda mask: mask, schema)


def _torch_mask(dataset: Any, index: int) -> Mask:
    def read_item() -> np.ndarray:
        _, mask = dataset[index]
        if not isinstance(mask, Image.Image):
            values = np.asarray(mask, np.float32)
            values = values[0] if values.ndim == 3 and len(values) == 1 else values
            mask = Image.fromarray(np.where(values < 0, np.float32(VOID), values))
        return mask_values(mask, {}, f"of item {index}")

    stored = read_item()
    if not np.array_equal(stored, read_item()):
        raise InputError("The dataset augments its masks at random. Give it without that: otx-opt does its own.")
    return Mask.of(read_item, stored)


def _counted_from_one(dataset: DatasetEntity) -> DatasetEntity:
    dataset.notes.append("The masks count their classes from 1, so the value 1 is taken for the first.")
    return _mapped(dataset, lambda index: index - 1)


def _ignoring(dataset: DatasetEntity, classes: Sequence[int]) -> DatasetEntity:
    """A last class that is ignored needs no output, so it leaves the list."""
    kept = list(dataset.label_schema.labels)
    while len(kept) - 1 in classes:
        kept.pop()
    dataset = _mapped(dataset, lambda index: IGNORED if index in classes else index)
    return replace(dataset, label_schema=LabelSchemaEntity(kept))


def _mapped(dataset: DatasetEntity, change: Callable[[int], int]) -> DatasetEntity:
    def changed(mask: Mask) -> Mask:
        return replace(mask, classes=tuple(index if index == IGNORED else change(index) for index in mask.classes))

    return replace(dataset, items=[replace(item, target=changed(item.target)) for item in dataset])


def _used(dataset: DatasetEntity) -> set[int]:
    return {index for item in dataset for index in item.target.classes} - {IGNORED}
