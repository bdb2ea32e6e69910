import io
import json
import os
import re
import shutil

import pytest
import torch
import yaml

import otx_opt
from otx_opt import InputError, LabelSchemaEntity, ModelEntity
from otx_opt.report.html import render_html
from otx_opt.runtimes.ir import read_model
from tests.support import tiny


def test_folder_holds_the_documented_files(optimized):
    names = {path.name for path in optimized.folder.iterdir() if path.is_file()}
    assert names == {
        *("model.json", "weights.pth", "label_schema.json", "config.yaml", "recipe.yaml"),
        *("openvino.xml", "openvino.bin", "report.json", "report.html"),
    }
    assert [path.name for path in optimized.folder.parent.iterdir()] == ["model"]


def test_every_file_is_flushed_before_the_folder_gets_its_name(optimized, tmp_path, monkeypatch):
    out, flushed = tmp_path / "copy", set()
    monkeypatch.setattr(os, "fsync", lambda file: out.exists() or flushed.add(os.fstat(file).st_ino))
    ModelEntity.load(optimized.folder).save(out)
    assert flushed == {path.stat().st_ino for path in out.rglob("*") if path.is_file()}


def test_fields_record_what_was_applied(optimized):
    entity = ModelEntity.load(optimized.folder)
    assert entity.id == optimized.id
    assert entity.optimization_type == otx_opt.ModelOptimizationType.NNCF
    assert entity.optimization_methods == [otx_opt.OptimizationMethod.QUANTIZATION]
    assert entity.precision == [otx_opt.ModelPrecision.INT8]
    assert entity.configuration.label_schema.names == tiny.CLASSES
    assert [layer.precision for layer in entity.report.inspection.layers] == ["INT8"] * 7
    assert entity.report.inspection.layers[1].name == "1.first.0"


def test_dense_entity_is_not_optimized(dense):
    assert not dense.is_optimized()
    assert dense.precision == [otx_opt.ModelPrecision.FP32]
    assert json.loads(dense.get_data("training.json"))["score"] > 90


def test_report_agrees_with_the_files(optimized, data):
    report = optimized.report
    assert report.verdict == "accepted"
    assert report.optimized.score == otx_opt.evaluate(optimized.folder, data)["score"]
    assert report.optimized.size_bytes == sum(path.stat().st_size for path in optimized.folder.glob("openvino.*"))
    assert report.optimized.size_bytes < report.baseline.size_bytes / 2
    assert report.drop_interval[0] < report.drop < report.drop_interval[1]
    assert "With this few validation images" in report.reason


def test_later_scores_on_the_test_split_are_repeats(optimized, dense, data):
    assert not optimized.report.test.repeat
    again = otx_opt.evaluate(optimized, data, split="test")
    assert again["repeat"]
    assert again["score"] == optimized.report.test.optimized
    assert not otx_opt.evaluate(dense, data, split="test")["repeat"]


def test_weights_have_otx_keys_and_no_objects(optimized):
    stored = torch.load(io.BytesIO(optimized.get_data("weights.pth")), weights_only=True)
    assert stored.keys() == {"model", "config", "labels", "VERSION", "meta", "input_size"}
    assert stored["meta"] == {"nncf_enable_compression": True}
    assert stored["config"]["nncf_optimization"]["maximal_accuracy_degradation"] == {"value": 1.0}
    assert list(stored["labels"]) == tiny.CLASSES


def test_ir_carries_what_model_api_reads(optimized):
    graph = read_model(optimized.folder / "openvino.xml")
    expected = {
        "model_type": "Classification",
        "labels": "blue_sky green красный",
        "mean_values": "127.5 127.5 127.5",
        "scale_values": "63.75 63.75 63.75",
        "resize_type": "crop",
        "reverse_input_channels": "False",
    }
    assert {key: graph.get_rt_info(["model_info", key]).astype(str) for key in expected} == expected
    assert graph.output(0).names == {"logits"}


def test_stored_python_spec_is_never_run(optimized, data):
    assert yaml.safe_load(optimized.get_data("config.yaml"))["model"] == tiny.SPEC
    with pytest.raises(InputError, match="never runs by itself"):
        otx_opt.load_module(optimized.folder)
    with pytest.raises(InputError, match="never runs by itself"):
        otx_opt.optimize(optimized.folder, data)


def test_a_changed_file_is_noticed(optimized, data, tmp_path):
    copy = shutil.copytree(optimized.folder, tmp_path / "copy")
    (copy / "openvino.bin").write_bytes((copy / "openvino.bin").read_bytes()[::-1])
    with pytest.raises(InputError, match=r"openvino\.bin differs"):
        otx_opt.evaluate(copy, data)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "Upgrade"), ({"files": {"../x": ""}}, "cannot name")]
)
def test_foreign_manifests_are_refused(optimized, tmp_path, change, message):
    (tmp_path / "model.json").write_text(json.dumps(json.loads((optimized.folder / "model.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        ModelEntity.load(tmp_path)


def test_own_data_survives_saving(optimized, tmp_path):
    entity = ModelEntity.load(optimized.folder)
    entity.set_data("notes/origin.txt", "line 4")
    entity.save(tmp_path / "copy")
    assert ModelEntity.load(tmp_path / "copy").get_data("notes/origin.txt") == b"line 4"
    with pytest.raises(InputError, match="already holds a model"):
        entity.save(tmp_path / "copy")


def test_failed_save_leaves_nothing(optimized, tmp_path):
    source = shutil.copytree(optimized.folder, tmp_path / "source")
    entity = ModelEntity.load(source)
    (source / "weights.pth").unlink()
    with pytest.raises(InputError, match="missing"):
        entity.save(tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_label_schema_is_in_otx_format():
    names = [f"class {number}" for number in range(12)]
    stored = json.loads(LabelSchemaEntity.from_labels(names).to_json())
    assert stored["label_tree"] == {"type": "tree", "directed": True, "nodes": [], "edges": []}
    assert stored["label_groups"][0]["name"] == "from_label_list"
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{6}", stored["all_labels"]["0"]["creation_date"])
    stored["label_groups"][0]["label_ids"].sort()
    assert LabelSchemaEntity.from_json(json.dumps(stored)).names == names


def test_report_page_is_self_contained_and_keeps_names_as_text(optimized):
    report = optimized.report
    report.inspection.classes[0].name = "<script>alert(1)</script>"
    page = render_html(report)
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    assert set(re.findall(r'src="([^,]*)', optimized.get_data("report.html").decode())) == {"data:image/jpeg;base64"}
    assert page.count("<circle") == len(report.candidates) + 1  # and the original
    assert report.environment["cpu"] in page
