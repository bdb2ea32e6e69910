"""Jobs on images without labels, on models of no known task, and with the user's own score."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import otx_opt
from otx_opt import InputError
from otx_opt.data.unlabelled import holds_only_images
from otx_opt_tasks.generic import GenericTask
from tests.support import shapes, tiny


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(1)
    for number in range(90):
        tiny.picture(number % 3, random).save(folder / f"{number}.png")
    return folder


class Several(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        maps = self.model[:4](images)
        return {"depth": maps.mean(1, keepdim=True), "more": (maps.mean((2, 3)), None)}


@pytest.mark.parametrize(
    ("files", "is_plain"),
    [
        (["a.png", "b.jpg", "README.md"], True),
        (["holiday/a.png", "holiday/b.png"], True),
        (["train/a.png", "val/images/b.png"], True),
        (["cats/a.png", "dogs/b.png"], False),
        (["a.png", "a.txt"], False),
        (["a.png", "a.jpg"], False),
        (["images/a.png", "masks/a.png"], False),
    ],
)
def test_only_a_folder_without_any_sign_of_labels_is_plain(files, is_plain, tmp_path):
    for name in files:
        shapes.write(tmp_path / name, "")
    assert holds_only_images(tmp_path) == is_plain


def test_a_plain_folder_is_enough_and_the_report_says_so(weights, photos, data, tmp_path):
    flags = ["--model", tiny.SPEC, "--weights", weights, "--data", photos, "--max-drop", 5, *tiny.set_flags()]
    done = tiny.cli("optimize", *flags, "--out", tmp_path / "out")
    report = otx_opt.ModelEntity.load(tmp_path / "out").report
    assert "the budget bounds the disagreement" in " ".join(done.stdout.split())
    assert (report.metric, report.baseline.score, report.data.has_labels) == ("agreement", 100, False)
    assert otx_opt.evaluate(tmp_path / "out", photos)["score"] > 95
    assert otx_opt.export(tiny.SPEC, tmp_path / "export", weights=tmp_path / "out").within_budget
    with pytest.raises(InputError, match="Without labels"):
        otx_opt.evaluate(tiny.SPEC, photos, weights=weights)
    with pytest.raises(InputError, match="Training needs labels"):
        otx_opt.train(tiny.SPEC, photos)


def test_disagreement_counts_even_where_the_original_is_wrong(model, data):
    class Shifted(otx_opt.plugins.TASKS.load("classification")):
        def _optimize(self, job):
            job.network = job.network.cloned("shifted")
            job.network.module[6].bias.data[0] += 100
            super()._optimize(job)

    task = tiny.make_task(model, kind=Shifted)
    with pytest.raises(otx_opt.BudgetNotMet) as missed:
        task.optimize(otx_opt.OptimizationType.POT, otx_opt.read_unlabelled(data), otx_opt.ModelEntity())
    assert missed.value.report.drop == pytest.approx(200 / 3, abs=5)
    assert missed.value.report.expected_drop >= missed.value.report.drop


def test_further_images_serve_for_fitting_and_as_evidence(model, data, optimized, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "more")
    shutil.copytree(data / "val", tmp_path / "more/copies")
    options = tiny.OPTIONS | {
        "recipe.stages.qat": {"when": "always", "epochs": 1, "modifiers": {"distil": {"hardness": 0.5}}}
    }
    report = otx_opt.optimize(model, data, unlabelled=tmp_path / "more", options=options).report
    assert (report.data.train, report.data.unlabelled_evidence) == (optimized.report.data.train + 45, 45)
    assert (report.metric, report.baseline.score) == ("accuracy", optimized.report.baseline.score)
    assert report.data.validation == optimized.report.data.validation
    assert "qat-epoch1" in [each.name for each in report.candidates]


@pytest.mark.parametrize(("metric", "best"), [(None, 100), ("relative_error", 0)])
def test_generic_holds_every_output_close(metric, best, model, photos, tmp_path):
    options = tiny.OPTIONS | {"job.metric": metric, "job.exports": [{"format": "onnx"}]}
    entity = otx_opt.optimize(Several(model), photos, task="generic", max_drop=5, options=options, out=tmp_path / "out")
    assert entity.report.baseline.score == pytest.approx(best, abs=1e-3)
    assert entity.report.exports[0].within_budget

    images = np.concatenate(
        [otx_opt.to_input(otx_opt.open_picture(each), tiny.PREPROCESSING) for each in photos.iterdir()]
    )
    run = otx_opt.runtimes.openvino.CompiledModel(otx_opt.read_model(entity.folder / "openvino.xml")).outputs
    found = [
        np.concatenate(each).reshape(len(images), -1) for each in zip(*(run(one[None]) for one in images), strict=True)
    ]
    wanted = Several(model)(torch.from_numpy(images))
    pairs = [
        (torch.from_numpy(a), b.detach().flatten(1))
        for a, b in zip(found, (wanted["depth"], wanted["more"][0]), strict=True)
    ]
    errors = [
        (a - b).norm(dim=1).mean() / b.norm(dim=1).mean() if metric else 1 - torch.cosine_similarity(a, b).mean()
        for a, b in pairs
    ]
    assert abs(otx_opt.evaluate(entity, photos)["score"] - best) == pytest.approx(100 * float(max(errors)), rel=0.05)
    (prediction,) = otx_opt.predict(entity, [photos / "0.png"])
    assert [each["shape"] for each in json.loads(json.dumps(prediction))["outputs"]] == [[1, 1, 8, 8], [1, 96]]


def test_generic_prunes_a_hugging_face_backbone(photos, tmp_path):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[64, 64], depths=[1, 1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    options = {"job.latency_target_ms": 1e4, "recipe.stages.search.modifiers.pruning_search.distillation_epochs": 1}
    entity = otx_opt.optimize(f"hf:{tmp_path}", photos, task="generic", preset="nncf_pruning", options=options)
    assert any("-distilled" in each.name for each in entity.report.candidates)
    assert [each.shape[1] for each in otx_opt.load_module(entity)(torch.zeros(1, 3, 64, 64))] == [64, 64]


def test_a_validation_fn_as_written_for_nncf_gives_the_score(model, data, tmp_path):
    def confidence(compiled, pairs):
        values = [
            torch.tensor(compiled(images)[compiled.outputs[0]]).softmax(1)[0, label].item() for images, label in pairs
        ]
        return np.mean(values), values

    entity = otx_opt.optimize(model, data, validation_fn=confidence, options=tiny.OPTIONS, out=tmp_path / "out")
    images = [
        (otx_opt.to_input(otx_opt.open_picture(path), tiny.PREPROCESSING), tiny.CLASSES.index(path.parent.name))
        for path in data.glob("val/*/*")
    ]
    for folder, figures in (("baseline", entity.report.baseline), (".", entity.report.optimized)):
        compiled = otx_opt.runtimes.ir.CORE.compile_model(tmp_path / "out" / folder / "openvino.xml", "CPU")
        assert figures.score == pytest.approx(100 * confidence(compiled, images)[0], abs=0.1)
    assert entity.report.metric == "validation_fn"


def test_a_validation_fn_can_veto_and_sees_a_datasets_own_targets(model):
    random, seen = np.random.default_rng(0), []
    pairs = {name: [(tiny.picture(n % 3, random), n / 2) for n in range(24)] for name in ("train", "val")}

    def only_the_first(compiled, validation):
        seen.append([target for _, target in validation])
        return 90 if len(seen) == 1 else 80

    with pytest.raises(otx_opt.BudgetNotMet, match=r"drop of 10\.00"):
        otx_opt.optimize(
            model, pairs, task="generic", validation_fn=only_the_first, options=tiny.OPTIONS, post_training_only=True
        )
    assert seen[0] == [n / 2 for n in range(24)]


def test_a_generic_model_is_not_resized_if_its_outputs_would_change_shape():
    task = GenericTask(otx_opt.TaskEnvironment())
    network = task.load_network(
        otx_opt.ModelTemplate(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(2)))
    )
    task.count_classes(network)
    with pytest.raises(otx_opt.InputError, match="another shape"):
        network.resize_inside((192, 192), 1)
