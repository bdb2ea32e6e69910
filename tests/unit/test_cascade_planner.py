"""Cascades planned on simulated classifiers, whose truth is known."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch

from otx_opt import Hyperparameters, LabelSchemaEntity, Preprocessing
from otx_opt.data.transform import normalize
from otx_opt.entities.report import Candidate, CascadePath, CascadeStage
from otx_opt.gate.goal import Goal
from otx_opt.gate.scoring import Reference, Scoring
from otx_opt.gate.standings import Standings
from otx_opt.modifiers.cascade.joining import joined_irs
from otx_opt.network.resizing import Recolouring
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO, CompiledModel
from otx_opt.runtimes.timing import Timer, Workload
from otx_opt.search.cascade_planner import CascadePlanner, cascade_outputs
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.classification.accuracy import Accuracy
from otx_opt_tasks.classification.cascading import OneLabel
from otx_opt_tasks.common.calibration import softmax

SCORING = Scoring(ClassificationTask, LabelSchemaEntity([]), Hyperparameters().job, Accuracy())
BASELINE_MS = 40
# The noise on a model's logits, and its milliseconds.
MODELS = {"int8": (0.1, 20), "middle": (1.2, 4), "small": (3, 1), "other": (3.5, 0.8)}


def draw(random, images):
    logits = random.normal(0, 7, (images, 5)).astype(np.float32)
    labels = (softmax(logits).cumsum(1) < random.random((images, 1))).sum(1).clip(max=4)
    noisy = {
        name: logits + noise * random.standard_normal(logits.shape, np.float32) for name, (noise, _) in MODELS.items()
    }
    return Reference(SCORING, logits, labels, range(images)), noisy


def planner(reference, outputs, baseline_ms=BASELINE_MS):
    standings = Standings(Goal(1), images=len(reference.targets))
    for name, (_, ms) in MODELS.items():
        speed = {"latency_ms": ms, "speedup": baseline_ms / ms, "speedup_interval": (baseline_ms / ms,) * 2}
        figures, _ = reference.figures({"f32": outputs[name]}, "f32")
        details = {} if name == "int8" else {"borrowed": {"model": name}}
        rest = {"technique": "", "input_size": (1, 1), "weights": "", "size_bytes": 1, "details": details}
        standings.add(Candidate(name=name, **speed, **figures, **rest))
    return CascadePlanner(standings, reference, OneLabel(), lambda name: {"f32": outputs[name]})


def test_a_planned_cascade_keeps_the_budget_on_unseen_images_nine_times_in_ten():
    random = np.random.default_rng(0)
    truth, unseen = draw(random, 50_000)
    plans = [plan for _ in range(50) if (plan := planner(*draw(random, 500)).next_plan())]
    drops = [
        truth.score - SCORING.metric.score(cascade_outputs(each.stages, unseen, OneLabel()), truth.targets)
        for each in plans
    ]
    assert len(plans) > 35
    assert np.mean(np.greater(drops, 1)) <= 0.1
    assert np.median([each.latency_ms for each in plans]) < 15


def test_a_middle_stage_spares_the_last_one_most_of_its_images():
    reference, outputs = draw(np.random.default_rng(3), 3000)
    closer = {name: (outputs[name] + reference.outputs) / 2 for name in ("middle", "small")}
    plan = planner(reference, outputs | closer).next_plan()
    assert [each.candidate for each in plan.stages] == ["small", "middle", "int8"]
    assert np.mean(plan.paths == 2) < np.mean(plan.paths > 0) / 2


def test_there_is_no_plan_on_few_images_or_if_the_slowest_path_would_lose_to_the_original():
    random = np.random.default_rng(1)
    assert planner(*(drawn := draw(random, 3000))).next_plan()
    assert not planner(*drawn, baseline_ms=22).next_plan()
    reference, outputs = draw(random, 40)
    assert not planner(reference, dict.fromkeys(outputs, reference.outputs)).next_plan()


def test_bad_luck_of_the_last_stage_on_these_images_does_not_count_against_its_cascade():
    reference, outputs = draw(np.random.default_rng(2), 500)
    right = np.flatnonzero(reference.outputs.argmax(1) == reference.targets)
    for row in right[np.argsort(OneLabel().confidence(torch.from_numpy(reference.outputs[right])))[:3]]:
        outputs["int8"][row, reference.targets[row]] -= 0.5
    assert reference.drop(outputs["int8"]).interval[1] > 1
    assert planner(reference, outputs | {"middle": outputs["int8"]}).next_plan()


@pytest.mark.parametrize(("slowest_ms", "target", "is_fast"), [(9, None, True), (11, None, False), (9, 5, False)])
def test_the_slowest_path_is_what_must_be_fast_enough(slowest_ms, target, is_fast):
    paths = [CascadePath(stage="a", share=0.9, latency_ms=1), CascadePath(stage="b", share=0.1, latency_ms=slowest_ms)]
    rest = {"name": "", "technique": "", "input_size": (1, 1), "weights": "", "size_bytes": 1, "score": 0}
    cascade = Candidate(latency_ms=2, speedup=5, speedup_interval=(4.9, 5.1), paths=paths, **rest)
    assert Goal(1, latency_target_ms=target).fast_enough(cascade) == is_fast


def times(factor):
    scores = ops.parameter([1, 5], np.float32)
    return ov.Model([ops.multiply(scores, np.float32(factor))], [scores])


def test_three_joined_stages_give_what_the_planner_works_out_and_each_path_is_timed():
    stages = [
        CascadeStage(candidate="a", gain=2, threshold=3),
        CascadeStage(candidate="b", gain=0.5, threshold=1),
        CascadeStage(candidate="c"),
    ]
    factors, rows = {"a": 1, "b": -4, "c": 7}, np.random.default_rng(0).standard_normal((200, 1, 5), np.float32)
    joined = joined_irs(list(map(times, factors.values())), stages, OneLabel())
    found = CompiledModel(joined).run(rows)
    expected = cascade_outputs(stages, {name: factor * rows[:, 0] for name, factor in factors.items()}, OneLabel())
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    paths = [[2, -2, 7].index(each) for each in (found / rows[:, 0])[:, 0].round()]
    work = Workload(list(rows), paths, shares := np.bincount(paths) / len(paths))
    (timing,) = Timer().compare([Deployment(OPENVINO, joined)], 0.01, work=[work])
    assert len(timing.path_factors) == len(shares) == 3


@pytest.mark.parametrize(
    "given",
    [
        Preprocessing(mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7), channel_order="bgr"),
        Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3),
        Preprocessing(mean=(0.4,), std=(0.3,)),
    ],
)
def test_a_borrowed_backbone_gets_the_values_that_it_was_trained_on(given):
    pixels = np.random.default_rng(0).integers(0, 256, (len(given.mean), 4, 4), np.uint8)
    found = Recolouring.between(given, Preprocessing()).apply(torch.from_numpy(normalize(pixels, given))[None])
    np.testing.assert_allclose(found[0], normalize(np.broadcast_to(pixels, (3, 4, 4)), Preprocessing()), atol=1e-5)
    assert Recolouring.between(Preprocessing(), Preprocessing()) is None
