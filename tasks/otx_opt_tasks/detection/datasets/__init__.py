"""Recognises a detection dataset's layout, and brings its classes into the model's order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from otx_opt import DataFolder, DatasetEntity, InputError, LabelEntity, LabelSchemaEntity, open_picture
from otx_opt_tasks.common import labels
from otx_opt_tasks.common.torch_data import read_pairs
from otx_opt_tasks.detection.boxes import Box, Objects
from otx_opt_tasks.detection.datasets import coco, labelme, table, voc, yolo
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

_LAYOUTS = {"COCO": coco, "Pascal VOC": voc, "YOLO": yolo, "LabelMe": labelme, "CSV": table}
_VALID = (
    "Valid: COCO (JSON files with boxes), Pascal VOC (an XML file for each image), YOLO (data.yaml, and a text "
    "file for each image), LabelMe, or a CSV file with the columns image, label, xmin, ymin, xmax and ymax."
)
_UNLABELLED = "To do without labels, give the folder as --unlabelled."


def read(source: Any, labels_file: Path | None, shapes: ShapeReader | None = None) -> DatasetEntity:
    is_folder = isinstance(source, str | Path)
    dataset = _read_folder(DataFolder(Path(source)), shapes) if is_folder else _from_torch(source, shapes)
    if shapes and _used(dataset) and not (dataset := _with_shapes(dataset, shapes)).has_labels:
        return dataset
    used = _used(dataset)
    if not used:
        raise InputError(f"{dataset.folder or 'The dataset'} has no boxes. {_VALID}")
    if not any(dataset.label_schema.names):
        return labels.numbered(dataset, max(used) + 1, {}, labels_file)
    if labels_file is None:
        return dataset
    order = labels.read_labels(labels_file, dataset.label_schema.names)
    moved = labels.positions(dataset.label_schema.names, used, order, labels_file)
    return replace(_moved(dataset, moved, order), labels_file=labels_file)


def layouts_in(folder: DataFolder) -> dict[str, list[Path]]:
    return {name: files for name, layout in _LAYOUTS.items() if (files := layout.files_in(folder))}


def in_model_order(dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
    """`classes` is 0 for an exported file that does not say how many it has."""
    own, used, ids = dataset.label_schema.labels, _used(dataset), dataset.class_ids
    classes = classes or len(own)
    labels.check_count(known, classes)
    if known and not dataset.in_model_order and labels.share_a_name((own[index].name for index in used), known):
        moved = labels.positions(dataset.label_schema.names, used, known, f"the model, with its {classes} classes,")
        return _moved(dataset, moved, known)

    places: Sequence[int]
    # torchvision counts the background first. Bare indices that leave 0 unused have done so already.
    background = len(own) + 1 == classes and not (ids and max(ids) + 1 == classes)
    if dataset.labels_are_partial:
        background = background and 0 in used and (not known or known.labels[0].is_placeholder)
    if background:
        places = range(1, classes)
    elif len(own) == classes or (len(own) < classes and dataset.labels_are_partial):
        places = range(len(own))
    elif len(own) - 1 == classes and 0 not in used:  # Roboflow lists a parent of all classes first
        places = range(-1, classes)
    elif ids and min(ids) >= 0 and max(ids) < classes:
        places = ids
    else:
        raise labels.other_count(dataset, classes)
    placed = dict(zip(places, own, strict=True))
    if not known and 0 not in placed:
        placed[0] = LabelEntity("background")
    spare = LabelEntity("" if known or dataset.labels_are_partial else "N/A")
    names = [placed.get(index, spare) for index in range(classes)]
    return _moved(dataset, places, labels.completed(names, known, classes))


def _with_shapes(dataset: DatasetEntity, shapes: ShapeReader) -> DatasetEntity:
    """An object that has only a box need not be found."""
    boxes = [box for item in dataset for box in item.target]
    if not any(shapes.counts(box.shape) for box in boxes):
        note = f"The data has boxes, but no {shapes.noun}."
        return DatasetEntity([replace(item, target=None) for item in dataset], folder=dataset.folder, notes=[note])
    if bare := sum(box.shape is None for box in boxes):
        dataset.notes.append(f"{bare} of the {len(boxes)} objects have no {shapes.noun}, and are not scored.")
    items = [
        replace(
            item, target=tuple(box if shapes.counts(box.shape) else box._replace(crowd=True) for box in item.target)
        )
        for item in dataset
    ]
    return replace(dataset, items=items)


def _read_folder(folder: DataFolder, shapes: ShapeReader | None) -> DatasetEntity:
    # Passing over such a file would lose a split, or the names of the classes.
    if empty := [path for path in folder.with_suffix(".json", ".yaml", ".yml") if not path.stat().st_size]:
        raise InputError(f"{empty[0]} is empty. Export it again, or delete it.")
    found = layouts_in(folder)
    found |= {"COCO": coco.files_in(folder, shapes)} if shapes and "COCO" in found else {}
    found = {name: files for name, files in found.items() if folder.chosen in files} or found
    if not found:
        raise InputError(f"No boxes were found. {folder.contents()} {_VALID} {_UNLABELLED}")
    if len(found) > 1:
        kinds = " and ".join(f"{name} ({folder.listing(files[:1])})" for name, files in found.items())
        raise InputError(f"{folder.root} holds boxes in several layouts: {kinds}. Name one of these files as --data.")
    ((name, files),) = found.items()
    return _LAYOUTS[name].read(folder, files, shapes)


def _from_torch(source: Any, shapes: ShapeReader | None) -> DatasetEntity:
    """As torchvision has it: each target maps `boxes` to corners in pixels, and `labels` to the model's indices."""

    def objects_at(dataset: Any, index: int) -> Objects:
        image, target = dataset[index]
        picture = open_picture(lambda: image)
        size = picture.shape[:0:-1] if isinstance(picture, np.ndarray) else picture.size
        corners = (np.asarray(target["boxes"], float).reshape(-1, 4) / (size * 2)).clip(0, 1).tolist()
        crowds = target.get("iscrowd", [0] * len(corners))
        more = target.get(shapes.torch_key) if shapes else None
        own = [
            None if more is None or not shapes else shapes.from_tensor(more[place], box, size)
            for place, box in enumerate(corners)
        ]
        return tuple(
            Box(left, top, right, bottom, int(label), bool(crowd), shape)
            for (left, top, right, bottom), label, crowd, shape in zip(
                corners, target["labels"], crowds, own, strict=True
            )
            if left < right and top < bottom
        )

    items, names = read_pairs(source, objects_at, "(image, {'boxes': ..., 'labels': ...})", ("boxes", "target"))
    dataset = DatasetEntity(items, LabelSchemaEntity.from_labels(names or ()))
    if (used := _used(dataset)) and (min(used) < 0 or max(used) >= len(names or range(labels.MOST_CLASSES))):
        raise InputError(f"The dataset's labels run from {min(used)} to {max(used)}, which its classes do not cover.")
    return dataset


def _used(dataset: DatasetEntity) -> set[int]:
    return {box.label for item in dataset for box in item.target}


def _moved(dataset: DatasetEntity, places: Sequence[int], schema: LabelSchemaEntity) -> DatasetEntity:
    return labels.with_targets(
        dataset, lambda each: tuple(box._replace(label=places[box.label]) for box in each), schema
    )
