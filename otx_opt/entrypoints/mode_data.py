"""The data of a run mode: from its params, or from the user's functions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx_opt.data.splits import make_splits
from otx_opt.entities.dataset import DatasetEntity, Subset
from otx_opt.entities.params import InputSection, Params
from otx_opt.entrypoints.inputs import Download, open_dataset
from otx_opt.errors import InputError
from otx_opt.pipeline.base_task import BaseTask

ParamsFunction = Callable[[dict[str, Any]], Any]


def data_source(function: ParamsFunction | None, given: dict[str, Any], section: InputSection) -> Any:
    if function is None:
        return Download(section.data_dir) if section.download and section.data_dir else section.data_dir
    from torch.utils import data

    if not isinstance(source := function(given), data.DataLoader):
        return source
    whole = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    if not isinstance(source.dataset, data.IterableDataset) and not (
        source.batch_size and type(source.sampler) in whole
    ):
        raise InputError("The DataLoader has a sampler of its own, which the runner cannot follow. Give a Subset.")
    section.batch_size = source.batch_size
    return source.dataset


def dataset_for(task: type[BaseTask], params: Params, training: Any, evaluation: Any, seed: int) -> DatasetEntity:
    config, labels = params.runconfig, params.model.labels
    if training is None and (config.trains or evaluation is None):
        raise InputError(f"The mode {config.mode} needs {'train' if config.trains else 'eval'}_input.data_dir.")
    if evaluation is None:
        dataset = open_dataset(task, training, labels)
        if not dataset.get_subset(Subset.VALIDATION).items and (config.eval_steps or not config.trains):
            aside = set(
                make_splits(dataset, seed, lambda hashes, _: hashes).validation
            )  # the very ones that training took
            items = [replace(item, subset=Subset.VALIDATION) if item in aside else item for item in dataset]
            dataset = replace(dataset, items=items)
    elif training is None:
        dataset = _as_validation(open_dataset(task, _named("val", evaluation), labels))
    elif isinstance(training, str | Path | Download):
        dataset = open_dataset(task, training, labels)
        known = dataset.label_schema
        other = task.match_labels(
            _as_validation(open_dataset(task, _named("val", evaluation), labels)), known, len(known.labels)
        )
        dataset = replace(dataset, items=[item for item in dataset if item.subset != Subset.VALIDATION] + other.items)
    else:
        dataset = open_dataset(task, {"train": training, "val": evaluation}, labels)

    if config.eval_steps:
        items, size = (
            dataset.get_subset(Subset.VALIDATION).items,
            params.eval_input.batch_size or params.train_input.batch_size or 1,
        )
        if config.eval_steps > (available := math.ceil(len(items) / size)):
            raise InputError(
                f"runconfig.eval_steps is {config.eval_steps}, but the evaluation data makes only {available}."
            )
        count = min(config.eval_steps * size, len(items))
        spread = [items[number * len(items) // count] for number in range(count)]  # they are often sorted by class
        dataset = replace(dataset, items=[item for item in dataset if item.subset != Subset.VALIDATION] + spread)
    return dataset


def _named(split: str, source: Any) -> Any:
    return source if isinstance(source, str | Path | Download | DatasetEntity | Mapping) else {split: source}


def _as_validation(dataset: DatasetEntity) -> DatasetEntity:
    items = dataset.get_subset(Subset.VALIDATION).items or dataset.get_subset(Subset.NONE).items
    if not items:
        raise InputError(f"{dataset.folder or 'The evaluation data'} has no validation split.")
    return replace(dataset, items=[replace(item, subset=Subset.VALIDATION) for item in items])
