"""Scores a model of any spec as it stands, on its OpenVINO export."""

import threading

from otx_opt.data.loader import ImageLoader
from otx_opt.data.splits import shuffled
from otx_opt.entities.dataset import DatasetEntity, Subset
from otx_opt.entities.environment import OptimizationParameters, TaskEnvironment
from otx_opt.errors import NOTHING_TO_SCORE, InputError
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.job.control import Control
from otx_opt.network.finishing import to_openvino
from otx_opt.pipeline.loading import has_labels, load_inputs
from otx_opt.pipeline.preprocessing_check import settle_preprocessing, with_changes
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.problem import Problem


def score_as_it_stands(
    problem: Problem, environment: TaskEnvironment, dataset: DatasetEntity, subset: Subset = Subset.VALIDATION
) -> tuple[str, float]:
    """The metric and the score. The preprocessing is settled as a job would settle it."""
    if not has_labels(problem, dataset):
        raise InputError(NOTHING_TO_SCORE)
    inputs = load_inputs(problem, environment, dataset, quantizers=True)
    network, labels, items = inputs.network, inputs.dataset.label_schema, inputs.dataset.get_subset(subset).items
    control = Control(OptimizationParameters(), None, threading.Event())
    for note in network.notes + inputs.dataset.notes:
        control.note(note)
    evaluator = Evaluator(type(problem), ImageLoader(), control)
    steering = (Subset.VALIDATION, Subset.TRAINING, Subset.NONE)
    if sample := [item for each in steering for item in shuffled(inputs.dataset.get_subset(each).items)]:
        network = with_changes(network, control, *settle_preprocessing(problem, environment, inputs, evaluator, sample))
    run = CompiledModel(to_openvino(problem, network)).outputs
    outputs = evaluator.outputs(run, Description(problem.name, labels, network.preprocessing), items, "Scoring")
    metric = problem.metric_named(environment.hyper_parameters.job.metric, labels)
    return metric.name, metric.score(outputs, targets_of(items))
