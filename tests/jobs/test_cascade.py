"""Whole jobs that end in a cascade, and all that can be done with the result."""

import json
import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image

import otx_opt
from otx_opt import Backbone, InputError, OptimizationMethod
from otx_opt.runtimes.ir import save_model, stages_of
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt_tasks.classification import cascading
from otx_opt_tasks.common.calibration import softmax
from tests.support import tiny

SPEC = "timm:test_resnet.r160_in1k"
BUDGET = 8
ALONE = tiny.OPTIONS | {"recipe.stages.search.when": "never", "recipe.stages.cascade.modifiers.cascade.epochs": 1}


@pytest.fixture(scope="module", autouse=True)
def small_backbones():
    """One that a hub would have, with random weights in place of its own, and one that cannot be had."""
    create = timm.create_model

    def without_a_hub(name, pretrained=False, **options):
        if pretrained and name != SPEC.removeprefix("timm:"):
            raise OSError("no connection")
        torch.manual_seed(0)
        return create(name, **options)

    backbones = (
        Backbone("absent", "timm:test_efficientnet.r160_in1k", (32,), 32, 1e6, False, None),
        Backbone("small", SPEC, (32, 48), 32, 1e6, True, 1e-4),
        Backbone("large", "timm:resnet50.a1_in1k", (32,), 32, 1e9, False, None),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", without_a_hub)
        for kind in (cascading.OneLabel, cascading.ManyLabels):
            patch.setattr(kind, "backbones", backbones)
        yield


def optimize(model, data, options=ALONE, **more):
    return otx_opt.optimize(model, data, preset="fastest", max_drop=BUDGET, options=options, **more)


def inputs(data):
    return [otx_opt.to_input(otx_opt.open_picture(path), tiny.PREPROCESSING) for path in sorted(data.glob("val/*/*"))]


def branches(path):
    return len(stages_of(otx_opt.read_model(path))) > 1


@pytest.fixture(scope="module")
def entity(tmp_path_factory, data, weights):
    out, steps = tmp_path_factory.mktemp("cascade") / "model", []

    def stop_once(name, *_):
        steps.append(name)
        if name.startswith("Training") and "stopped" not in steps:
            steps.append("stopped")
            raise otx_opt.JobCancelled

    job = {
        "weights": weights,
        "out": out,
        "parameters": otx_opt.OptimizationParameters(resume=True, update_step=stop_once),
    }
    options = ALONE | {"job.exports": [{"format": "torchscript"}]}
    with pytest.raises(otx_opt.JobCancelled):
        optimize(tiny.SPEC, data, options, **job)
    entity = optimize(tiny.SPEC, data, options, **job)
    assert "Fitting small-32" in steps[: steps.index("stopped")]
    assert "Fitting small-32" not in steps[steps.index("stopped") :]
    return entity


def test_the_result_is_one_drop_in_file_that_scores_as_reported(entity, data):
    report, graph = entity.report, otx_opt.read_model(entity.folder / "openvino.xml")
    assert OptimizationMethod.CASCADE in entity.optimization_methods
    assert (list(graph.input(0).shape), graph.input(0).any_name, graph.output(0).names) == (
        [1, 3, 32, 32],
        "image",
        {"logits"},
    )
    assert len(stages_of(graph)) == len(report.paths) == 2
    assert otx_opt.evaluate(entity.folder, data)["score"] == report.optimized.score
    assert report.drop + 3 < report.expected_drop <= BUDGET  # 60 images leave that much doubt


def test_the_report_names_the_backbones_and_the_time_of_each_path(entity):
    report, (quick, slow) = entity.report, entity.report.paths
    assert SPEC in report.lineage()[-1].technique
    assert [note for note in report.notes if "could not be downloaded" in note] == [
        "The cascade goes without timm:test_efficientnet.r160_in1k, which could not be downloaded."
    ]
    assert quick.share + slow.share == pytest.approx(1)
    assert quick.share * quick.latency_ms + slow.share * slow.latency_ms == pytest.approx(report.optimized.latency_ms)
    assert quick.latency_ms < report.lineage("int8")[-1].latency_ms < slow.latency_ms < report.baseline.latency_ms
    assert f"{slow.latency_ms:.2f} ms" in report.reason
    assert b"The cascade" in entity.get_data("report.html")
    assert any("-trained" in each.name for each in report.candidates)
    assert not any(each.within_budget or each.kept for each in report.candidates if each.details.borrowed)


def test_hard_images_get_the_last_stages_answer_and_scores_mean_the_same_on_both_paths(entity, data):
    whole, last, original = (
        CompiledModel(otx_opt.read_model(entity.folder / folder / "openvino.xml")).run(inputs(data))
        for folder in ("", "candidates/int8", "baseline")
    )
    passed_on = np.isclose(whole, last, atol=1e-4).all(1)
    assert passed_on.mean() == pytest.approx(entity.report.paths[1].share, abs=0.02)
    assert abs(softmax(whole[~passed_on]).max(1).mean() - softmax(original[~passed_on]).max(1).mean()) < 0.05


def test_the_module_and_a_further_job_are_those_of_the_best_plain_candidate(entity, model, data):
    assert entity.report.plain_candidate == "int8"
    image = torch.from_numpy(inputs(data)[0])
    torch.testing.assert_close(otx_opt.load_module(entity, tiny.convnet())(image), model(image))
    again = otx_opt.optimize(tiny.SPEC, data, weights=entity)
    assert again.optimization_methods == [OptimizationMethod.QUANTIZATION]
    assert otx_opt.pick(entity, "int8").report.paths == []
    with pytest.raises(InputError, match="already quantized"):
        otx_opt.optimize(entity.folder / "openvino.xml", data)


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16"}, {"embed_preprocessing": True}, {"format": "onnx", "embed_preprocessing": True}],
    ids=str,
)
def test_an_export_that_can_branch_is_the_cascade(entity, data, tmp_path, options):
    record = otx_opt.export(tiny.SPEC, tmp_path / "out", weights=entity, **options)
    facts = json.loads((tmp_path / "out/export.json").read_text())
    assert facts["is_cascade"] and record.plain_candidate is None
    assert branches(tmp_path / "out" / facts["file"])
    images = [next(data.glob(f"val/{name}/*")) for name in tiny.CLASSES]
    expected = [each["label"] for each in otx_opt.predict(entity, images)]
    assert [each["label"] for each in tiny.by_its_own_script(tmp_path / "out", images)] == expected


def test_an_export_that_cannot_branch_is_the_best_plain_candidate_and_says_so(entity, tmp_path):
    assert [each.plain_candidate for each in entity.report.exports] == ["int8"]
    assert any("torchscript file cannot branch" in note for note in entity.report.key_notes)
    assert otx_opt.export(tiny.SPEC, tmp_path / "out", weights=entity, batch=4).plain_candidate == "int8"
    assert not branches(tmp_path / "out/openvino.xml")


def test_in_onnx_runtime_the_onnx_file_branches(model, data, tmp_path):
    options = ALONE | {"recipe.stages.cascade.modifiers.cascade.epochs": 0}
    entity = optimize(model, data, options, runtime="onnxruntime", out=tmp_path / "out")
    onnx.checker.check_model(file := onnx.load(entity.folder / "model.onnx"))
    assert [node.op_type for node in file.graph.node].count("If") == 1
    assert otx_opt.evaluate(entity.folder, data)["score"] == entity.report.optimized.score


def test_an_ir_that_ends_in_a_softmax_and_takes_bgr_gets_a_cascade(model, data, tmp_path):
    model[0][0].weight.data = model[0][0].weight.data.flip(1)
    graph = otx_opt.Network(model.append(torch.nn.Softmax(1)), tiny.PREPROCESSING).export()
    save_model(graph, tmp_path)
    options = ALONE | {"preprocessing.channel_order": "bgr"}
    entity = optimize(tmp_path / "openvino.xml", data, options, out=tmp_path / "out")
    assert entity.report.paths[0].share > 0.5
    assert otx_opt.export(entity, tmp_path / "float", precision="fp32").drop <= BUDGET
    assert branches(tmp_path / "float/openvino.xml")


def test_a_multi_label_classifier_gets_a_cascade(model, data, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(data / split, tmp_path / "images" / split)
        rows = [(path, tiny.CLASSES.index(path.parent.name)) for path in sorted(data.glob(f"{split}/*/*"))]
        switches = [np.eye(3, dtype=int)[own] | (number == 0) for number, (_, own) in enumerate(rows)]
        lines = [
            f"images/{path.relative_to(data)},{a},{b},{c}" for (path, _), (a, b, c) in zip(rows, switches, strict=True)
        ]
        (tmp_path / f"{split}.csv").write_text("\n".join(["file,a,b,c", *lines]), encoding="utf-8")
    report = optimize(model, tmp_path).report
    assert report.metric == "mAP"
    assert report.paths[0].share > 0.5


def test_without_a_hub_the_searchs_own_candidates_are_first_stages(model, data):
    random, search = np.random.default_rng(0), "recipe.stages.search.modifiers.pruning_search"

    def half_and_half(index):
        """Its left has one class's colour and its right another's. The model sees the border less well when small."""
        left, right = (np.array(tiny.picture(each % 3, random, spread=5)) for each in (index, index + 1))
        border = random.integers(12, 36)
        left[:, border:] = right[:, border:]
        image = Image.fromarray(left)
        return image, int(model(torch.from_numpy(otx_opt.to_input(image, tiny.PREPROCESSING))).argmax())

    images = {split: list(map(half_and_half, range(count))) for split, count in {"train": 96, "val": 400}.items()}
    options = tiny.OPTIONS | {"recipe.stages.cascade.modifiers.cascade.borrow": False, "job.check_preprocessing": False}
    options |= {f"{search}.alignment": 128, f"{search}.distillation_epochs": 0, f"{search}.most_images": 48}
    report = otx_opt.optimize(model, images, preset="fastest", max_drop=2, options=options).report
    cascade = next(each for each in report.candidates if each.paths)
    first, last = (report.lineage(each.stage)[-1] for each in cascade.paths)
    assert first.is_from_search and not first.within_budget
    assert cascade.within_budget and cascade.speedup > last.speedup


def test_a_kept_cascade_is_picked_with_its_stages(model, data, tmp_path):
    options = ALONE | {"recipe.stages.cascade.modifiers.cascade.epochs": 0}
    entity = optimize(model, data, options)
    # A job that the test split fails keeps its cascade as a candidate; so does one that a plain model wins.
    report = entity.report.model_copy(deep=True)
    cascade = report.lineage()[-1]
    cascade.kept, report.test = True, None
    for name in ("openvino.xml", "openvino.bin"):
        entity.set_data(f"candidates/{cascade.name}/{name}", entity.get_data(name))
    entity.set_data(f"candidates/{cascade.name}/inspection.json", report.inspection.model_dump_json().encode())
    entity.set_data("report.json", report.model_dump_json().encode())
    picked = otx_opt.pick(entity, cascade.name, out=tmp_path / "picked")
    assert (picked.report.plain_candidate, picked.report.paths) == ("int8", cascade.paths)
    otx_opt.export(tiny.convnet(), tmp_path / "float", data, weights=picked, precision="fp32")
    assert branches(tmp_path / "float/openvino.xml")


@pytest.mark.parametrize("option", [{"job.cascade": False}, {"job.latency_target_ms": 1000}], ids=str)
def test_no_cascade_is_made_if_it_is_turned_off_or_the_slowest_path_is_what_counts(model, data, option):
    assert [each.name for each in optimize(model, data, ALONE | option).report.candidates] == ["int8"]
