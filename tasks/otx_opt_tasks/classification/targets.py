"""An image's class or classes, and bringing them into the model's order."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from otx_opt import DatasetEntity, LabelSchemaEntity
from otx_opt_tasks.common import labels

Target = int | tuple[int, ...]
"""A tuple in multi-label data."""


def indexed(dataset: DatasetEntity, names: Mapping[int, str], labels_file: Path | None) -> DatasetEntity:
    """Names a dataset whose targets are already the model's indices."""
    count = max((index for item in dataset for index in _as_tuple(item.target)), default=0) + 1
    dataset = labels.numbered(dataset, count, names, labels_file)
    dataset.label_schema.multi_label = isinstance(dataset[0].target, tuple)
    return dataset


def ordered_by(dataset: DatasetEntity, labels_file: Path | None) -> DatasetEntity:
    if labels_file is None:
        return dataset
    order = labels.read_labels(labels_file, dataset.label_schema.names)
    return replace(_reordered(dataset, order, labels_file), labels_file=labels_file)


def in_model_order(dataset: DatasetEntity, known: LabelSchemaEntity | None, classes: int) -> DatasetEntity:
    labels.check_count(known, classes)
    own = dataset.label_schema
    if known and known.multi_label and not own.multi_label:
        own = replace(own, multi_label=True)
        dataset = replace(dataset, items=[replace(item, target=(item.target,)) for item in dataset], label_schema=own)
    if known and not dataset.in_model_order and (labels.share_a_name(own.names, known) or len(own.labels) != classes):
        return _reordered(dataset, known, f"the model, with its {classes} classes,")
    if len(own.labels) > classes or (len(own.labels) < classes and not dataset.labels_are_partial):
        raise labels.other_count(dataset, classes)
    schema = replace(labels.completed(own.labels, known, classes), multi_label=own.multi_label)
    return replace(dataset, label_schema=schema, in_model_order=True, labels_are_partial=False)


def _reordered(dataset: DatasetEntity, order: LabelSchemaEntity, source: object) -> DatasetEntity:
    names = dataset.label_schema.names
    moved = labels.positions(names, range(len(names)), order, source)

    def move(target: Target) -> Target:
        return tuple(sorted(moved[index] for index in target)) if isinstance(target, tuple) else moved[target]

    return labels.with_targets(dataset, move, replace(order, multi_label=dataset.label_schema.multi_label))


def _as_tuple(target: Target) -> tuple[int, ...]:
    return target if isinstance(target, tuple) else (target,)
