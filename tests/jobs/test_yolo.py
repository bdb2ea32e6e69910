"""Files as Ultralytics exports them, from a tiny model with the same outputs."""

import ast
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import otx_opt
from otx_opt import InputError
from otx_opt.modifiers.pruning.groups import find_groups
from otx_opt.plugins import TASKS
from otx_opt.runtimes.ir import entity_model
from otx_opt.runtimes.openvino import CompiledModel
from tests.support import shapes, tasks, tiny, yolo

BOXED = otx_opt.Preprocessing(
    input_size=yolo.SIZE, mean=(0,) * 3, std=(1,) * 3, resize="letterbox", crop_pct=1, antialias=False, pad_value=114
)
IMAGE = otx_opt.to_input(shapes.scenes({"val": 1})[0][2], BOXED)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return yolo.write_coco(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def module(scenes):
    spec, options = "python:tests.support.yolo:detector", tasks.InstanceSegmentation.options
    return otx_opt.load_module(otx_opt.train(spec, scenes, task="detection", epochs=24, options=options), spec).model


@pytest.fixture(scope="module")
def file(module, tmp_path_factory):
    return yolo.write_onnx(module, tmp_path_factory.mktemp("yolo") / "best.onnx", yolo.metadata("detect"))


@pytest.fixture(scope="module")
def result(file, scenes, tmp_path_factory):
    return otx_opt.optimize(file, scenes, max_drop=15, out=tmp_path_factory.mktemp("result") / "out")


def load(path, task="detection"):
    return TASKS.load(task)(otx_opt.TaskEnvironment()).load_network(otx_opt.ModelTemplate(path))


def outputs_of(path, images=IMAGE):
    return CompiledModel(otx_opt.read_model(path)).outputs(images)


def test_task_names_and_preprocessing_come_from_the_metadata(result):
    described = otx_opt.Description.read(entity_model(result))
    assert (result.task, described.label_schema.names, described.preprocessing) == ("detection", tiny.CLASSES, BOXED)
    assert result.report.baseline.score > 40


def test_the_result_is_called_as_the_file_was_and_ultralytics_gets_its_folder(result, file):
    assert [each.name for each in result.report.exports if each.within_budget] == [
        "onnx-int8-original",
        "best_openvino_model",
    ]
    ours, theirs = (onnx.load(each) for each in (result.folder / "exports/onnx-int8-original/model.onnx", file))
    assert [*ours.graph.input, *ours.graph.output] == [*theirs.graph.input, *theirs.graph.output]
    properties = {each.key: each.value for each in ours.metadata_props}
    assert (properties["task"], ast.literal_eval(properties["names"])[2]) == ("detect", tiny.CLASSES[2])

    folder = result.folder / "exports/best_openvino_model"
    assert yaml.safe_load((folder / "metadata.yaml").read_text(encoding="utf-8"))["names"] == dict(
        enumerate(tiny.CLASSES)
    )
    (found,), (expected,) = outputs_of(folder / "openvino.xml"), outputs_of(file)
    best = [each[0, :, each[0, 4:].max(0).argsort()[-5:]].mean(0) for each in (found, expected)]
    assert found.shape == expected.shape
    assert found[0, 4:].max() == pytest.approx(expected[0, 4:].max(), abs=0.1), best
    assert result.report.exports[1].score == pytest.approx(result.report.optimized.score, abs=0.01)


def test_padding_is_left_out_and_an_image_without_any_is_seen_whole(result, scenes):
    report = result.report
    assert (report.candidate, report.lineage()[-1].details.trims) == ("int8-unpadded", [(32, 0)])
    assert report.speedup > 1.3 * report.lineage()[0].speedup
    tall = Image.new("RGB", yolo.SIZE[::-1], (120,) * 3)
    tall.paste(tiny.COLORS[1], (30, 2, 60, 30))
    (found,) = otx_opt.predict(result, [tall])
    assert found["objects"][0]["label"] == tiny.CLASSES[1]
    np.testing.assert_allclose(found["objects"][0]["box"], (30, 2, 60, 30), atol=8)


@pytest.mark.parametrize("form", ["folder", "xml", "batch of 2", "dynamic", "no metadata"])
def test_every_form_of_the_file_scores_the_same(form, module, file, result, scenes, tmp_path):
    described, task = yolo.metadata("detect"), None
    if form in ("folder", "xml"):
        path = yolo.write_folder(file, tmp_path / "best_openvino_model", described) / ("best.xml" * (form == "xml"))
    elif form == "no metadata":
        path, task = yolo.write_onnx(module, tmp_path / "m.onnx", {}), "detection"
    else:
        options = {"batch": 2} if form != "dynamic" else {"dynamic_axes": {"images": {0: "n", 2: "h", 3: "w"}}}
        path = yolo.write_onnx(module, tmp_path / "m.onnx", described, **options)
    score = otx_opt.evaluate(path, scenes, task=task, options={"job.check_preprocessing": False})["score"]
    assert score == pytest.approx(result.report.baseline.score, abs=0.5)


@pytest.mark.parametrize("nms", [True, False])
def test_a_file_that_chooses_its_boxes_goes_on_doing_so(nms, module, scenes, tmp_path):
    described = yolo.metadata("detect", **({"args": {"nms": True}} if nms else {"end2end": True}))
    path = yolo.write_onnx(yolo.Choosing(module, nms), tmp_path / "m.onnx", described)
    assert load(path).module.selection == ((0.3, 0.6, yolo.ROWS) if nms else (0, 1, yolo.ROWS))
    record = otx_opt.export(path, tmp_path / "out", scenes, interface="original")
    (found,), (expected,) = outputs_of(tmp_path / "out/openvino.xml"), outputs_of(path)
    assert (record.drop, found.shape) == (pytest.approx(0, abs=0.01), expected.shape)
    np.testing.assert_allclose(found[0, 0], expected[0, 0], atol=0.01)
    assert not nms or np.count_nonzero(found[..., 4]) == np.count_nonzero(expected[..., 4])


def test_yolov5s_layout_has_objectness_and_its_places_first(module, result, scenes, tmp_path):
    class Anchored(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, images):
            rows = self.model(images).transpose(1, 2)
            roots = rows[..., 4:].amax(2, keepdim=True).sqrt() + 1e-9
            rows = torch.cat([rows[..., :4], roots, rows[..., 4:] / roots], 2)
            return torch.cat([rows, 0 * rows, 0 * rows], 1)

    path = yolo.write_onnx(Anchored(), tmp_path / "m.onnx", {"stride": 32, "names": dict(enumerate(tiny.CLASSES))})
    assert otx_opt.evaluate(path, scenes)["score"] == pytest.approx(result.report.baseline.score, abs=0.1)


def test_rt_detr_is_stretched_and_gives_shares(module, scenes, tmp_path):
    class Queries(yolo.Choosing):
        def forward(self, images):
            rows = super().forward(images)
            corners = rows[..., :4] / rows.new_tensor(yolo.SIZE[::-1] * 2)
            return torch.cat(
                [(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2], rows[..., 4:]], 2
            )

    network = load(
        yolo.write_onnx(Queries(module, False), tmp_path / "m.onnx", yolo.metadata("detect", head="RTDETRDecoder"))
    )
    assert (network.preprocessing.resize, network.is_editable) == ("stretch", False)
    assert "operation TopK" in network.key_notes[0]
    expected = yolo.Choosing(module, False)(torch.from_numpy(IMAGE)).detach()[0, 0]
    np.testing.assert_allclose(network.run(IMAGE)[0, 0] * (*yolo.SIZE[::-1] * 2, 1, 1), expected, atol=0.01)


def test_split_and_joined_channels_are_pruned_and_a_smaller_input_is_distilled(file, scenes):
    groups, skipped = find_groups(load(file))
    assert not skipped
    assert sum("_part" in group.name for group in groups) >= 1
    search = {"lower_resolution": True, "most_images": 48, "distillation_epochs": 1, "alignment": 8}
    options = {
        "job.latency_target_ms": 1e4,
        "job.original_interface": False,
        "recipe.stages.search.modifiers.pruning_search": search,
    }
    entity = otx_opt.optimize(file, scenes, preset="nncf_pruning", options=options, max_drop=100)
    report = entity.report
    assert not [note for note in report.notes if "ended early" in note]
    assert any("-distilled" in each.name for each in report.candidates)
    assert max(each.score for each in report.candidates if each.inner_size) > report.baseline.score / 3
    assert any("FILTER_PRUNING" in each.methods for each in report.candidates)
    assert otx_opt.load_module(entity)(torch.from_numpy(IMAGE)).shape == outputs_of(file)[0].shape


@pytest.mark.parametrize(("task", "name"), [("segment", "instance_segmentation"), ("pose", "keypoints")])
def test_positions_stay_in_the_inputs_pixels_when_padding_is_cut(task, name, tmp_path):
    torch.manual_seed(0)
    network = load(yolo.write_onnx(yolo.Yolo(task), tmp_path / "m.onnx", yolo.metadata(task)), name)
    whole, *maps = network.outputs(IMAGE)
    network.resize_inside(yolo.SIZE, 1, (32, 0))
    cut, *cut_maps = network.outputs(IMAGE)
    # The finest level has 12 cells in a row, and has lost 4 rows.
    np.testing.assert_allclose(cut[..., 5 * 12 : 7 * 12], whole[..., 9 * 12 : 11 * 12], atol=0.02)
    assert not cut[..., -1].any()
    for ours, theirs in zip(cut_maps, maps, strict=True):
        np.testing.assert_allclose(ours[..., 10:-10, :], theirs[..., 10:-10, :], atol=1e-4)


def test_what_does_not_fit_is_named(module, file, scenes, tmp_path):
    with pytest.raises(InputError, match=r"oriented boxes \(OBB\)"):
        otx_opt.optimize(yolo.write_onnx(module, tmp_path / "obb.onnx", yolo.metadata("obb")), scenes)
    with pytest.raises(InputError, match="for the task 'detection', not 'keypoints'"):
        otx_opt.optimize(file, scenes, task="keypoints")
    with pytest.raises(InputError, match=r"outputs output0 \[1,32,40,24\].*`generic`"):
        otx_opt.optimize(yolo.write_onnx(module.stem, tmp_path / "m.onnx", {}), scenes, task="detection")


def test_a_checkpoint_is_exported_by_the_users_own_ultralytics(file, result, scenes, tmp_path, monkeypatch):
    with zipfile.ZipFile(checkpoint := tmp_path / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", b"cultralytics.nn.tasks\nDetectionModel\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(InputError, match="yolo export model="):
        otx_opt.evaluate(checkpoint, scenes)
    with pytest.raises(InputError, match="Ultralytics' checkpoint"):
        otx_opt.evaluate("timm:resnet18", scenes, task="detection", weights=checkpoint)

    code = f"import shutil, sys; shutil.copy({str(file)!r}, sys.argv[2].removeprefix('model=')[:-2] + 'onnx')"
    shapes.write(program := tmp_path / "bin/yolo", f"#!{sys.executable}\n{code}")
    program.chmod(0o755)
    assert otx_opt.evaluate(checkpoint, scenes)["score"] == pytest.approx(result.report.baseline.score)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["best.pt", "bin", "cache"]
