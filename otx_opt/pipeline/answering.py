"""Lets the original's answers stand in for the labels that images lack."""

import time
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import openvino as ov

from otx_opt.data.duplicates import Items
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.errors import InputError
from otx_opt.gate.evaluator import without_blas_threads
from otx_opt.job.job import Job
from otx_opt.network.finishing import to_openvino
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.problem import Outputs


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

    def ask(item: DatasetItemEntity, batch: np.ndarray) -> tuple[Any, Outputs]:
        outputs = problem.of_whole_image(model.outputs(batch), description, size := data.loader.sizes[item])
        return problem.own_target(outputs, description, size), outputs

    def answered(items: Items) -> Items:
        found, inputs = [], job.control.track("Asking the original", data.loader.inputs(items, steps), len(items))
        for item, batch in zip(items, inputs, strict=True):
            target, outputs = ask(item, batch)
            found.append(new := replace(item, target=target))
            data.given_targets[new] = item.target
            data.answered_rows[new] = problem.summarize([outputs], [target], description)[0]
        return found

    data.answer, started = cache(lambda item: ask(item, next(data.loader.inputs([item], steps)))[0]), time.monotonic()
    with without_blas_threads():
        splits.evidence = answered(splits.evidence)
        if not data.has_labels:
            splits.validation = answered(splits.validation)
            data.answering_seconds = time.monotonic() - started
            splits.test = answered(splits.test)
