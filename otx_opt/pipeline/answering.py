"""Lets the original's answers stand in for the labels that images lack."""

from dataclasses import replace
from functools import cache
from typing import Any

import openvino as ov

from otx_opt.data.duplicates import Items
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.errors import InputError
from otx_opt.job.job import Job
from otx_opt.network.finishing import to_openvino
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.openvino import CompiledModel


def answer_unlabelled(job: Job, ancestor: ov.Model | None) -> None:
    """`ancestor` is the first original, if the job goes on from an entity."""
    data, splits, problem = job.data, job.data.splits, job.problem
    if data.has_labels and not splits.evidence and not splits.unlabelled:
        return
    if job.terms.baseline_epoch:
        raise InputError("The model has yet to learn its classes, so it cannot answer for images without labels.")
    steps = job.network.preprocessing
    if ancestor is not None:
        steps = Description.read(ancestor).preprocessing.changed(bit_depth=steps.bit_depth)
    model = CompiledModel(
        to_openvino(problem, job.network, job.network.original_graph()) if ancestor is None else ancestor
    )
    description = Description(problem.name, data.label_schema, steps)

    @cache
    def answer(item: DatasetItemEntity) -> Any:
        outputs, size = model.outputs(next(data.loader.inputs([item], steps))), data.loader.sizes[item]
        return problem.own_target(problem.of_whole_image(outputs, description, size), description, size)

    def answered(items: Items) -> Items:
        found = [
            replace(item, target=answer(item)) for item in job.control.track("Asking the original", items, len(items))
        ]
        data.given_targets |= {new: old.target for new, old in zip(found, items, strict=True)}
        return found

    data.answer, splits.evidence = answer, answered(splits.evidence)
    if not data.has_labels:
        splits.validation, splits.test = answered(splits.validation), answered(splits.test)
