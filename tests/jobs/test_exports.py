import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import yaml
from torch import nn

import otx_opt
from otx_opt import BudgetNotMet, InputError, ModelEntity
from otx_opt.runtimes.openvino import CompiledModel
from tests.support import tiny

SPARSIFY = """\
- !GMPruningModifier
  {params: [re:1.*0.weight], init_sparsity: 0, final_sparsity: SHARE, start_epoch: 1, end_epoch: 9, update_frequency: 1}
"""


def export(entity, out, **options):
    record = otx_opt.export(tiny.SPEC, out, weights=entity, **({"max_drop": 5} | options))
    return record, json.loads((out / "export.json").read_text())


def test_an_int8_entity_exports_as_it_is_with_its_jobs_data(optimized, tmp_path):
    record, described = export(optimized, tmp_path / "out")
    assert (record.name, record.score) == ("openvino-int8", optimized.report.optimized.score)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "openvino.xml",
        "openvino.bin",
        "export.json",
        "labels.txt",
        "predict.py",
    }
    assert [name for name, _ in described["labels"]] == tiny.CLASSES


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_openvino_with_any_batch_and_size(optimized, tmp_path, precision):
    record, described = export(optimized, tmp_path / "out", precision=precision, batch="dynamic", dynamic_size=True)
    assert described["input_shape"] == [-1, 3, -1, -1]
    assert record.size_bytes < 0.6 * optimized.report.baseline.size_bytes
    model = CompiledModel(otx_opt.read_model(tmp_path / "out/openvino.xml"))
    assert model(np.zeros((5, 3, 40, 48), np.float32)).shape == (5, 3)


def test_a_transformer_trains_and_exports_at_other_sizes_than_its_own(data, tmp_path):
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(64, 8, num_classes=3, embed_dim=32, depth=1, num_heads=2)
    options = tiny.OPTIONS | {"learning_parameters.learning_rate": 1e-3}
    trained = otx_opt.train(model, data, epochs=4, options=options, out=tmp_path / "trained")
    assert (model.pos_embed.shape[1], otx_opt.load_module(trained, model).pos_embed.shape[1]) == (1 + 8**2, 1 + 4**2)
    record = otx_opt.export(model, tmp_path / "out", weights=trained, image_size=24, max_drop=10)
    assert list(otx_opt.read_model(tmp_path / "out/openvino.xml").input(0).shape) == [1, 3, 24, 24]
    assert record.score > 80


def test_onnx_int8_is_standard_qdq_that_names_no_paths(optimized, tmp_path):
    export(optimized, tmp_path / "out", format="ONNX", batch=4, image_size=40)
    file = tmp_path / "out/model.onnx"
    onnx.checker.check_model(file, full_check=True)
    nodes = onnx.load(file).graph.node
    assert {node.domain for node in nodes} == {""}
    assert {"QuantizeLinear", "DequantizeLinear"} < {node.op_type for node in nodes}
    assert onnxruntime.InferenceSession(file).get_inputs()[0].shape == [4, 3, 40, 40]
    assert str(tiny.ROOT).encode() not in file.read_bytes()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("torchscript", "torch.jit.load(folder + '/model.pt')"),
        ("torch_export", "torch.export.load(folder + '/model.pt2').module()"),
    ],
)
def test_pytorch_formats_run_without_otx_opt(optimized, model, tmp_path, name, load):
    record, _ = export(optimized, tmp_path / "out", format=name, batch="dynamic")
    assert (record.name, record.drop) == (f"{name}-fp32", 0)
    with zipfile.ZipFile(next((tmp_path / "out").glob("model.*"))) as archive:
        assert not [each for each in archive.namelist() if str(tiny.ROOT).encode() in archive.read(each)]
    code = f"import sys, torch; folder = sys.argv[1]; print({load}(torch.ones(5, 3, 32, 32))[4].tolist())"
    assert json.loads(tiny.python(code, tmp_path / "out")) == pytest.approx(
        model(torch.ones(1, 3, 32, 32))[0].tolist(), abs=1e-4
    )


def test_a_recipe_is_applied_at_once_and_a_hub_folder_starts_a_job(dense, data, tmp_path):
    (tmp_path / "recipe.yaml").write_text(SPARSIFY.replace("SHARE", "0.3"))
    flags = ["--weights", dense.folder, "--recipe", tmp_path / "recipe.yaml", "--layout", "hub", "--max-drop", 10]
    done = tiny.cli("export", tiny.SPEC, *flags, "--out", tmp_path / "out")
    assert "openvino-fp32 scores" in done.stdout, done.stderr
    card = (tmp_path / "out/README.md").read_text()
    assert "sparsity" in yaml.safe_load(card.split("---")[1])["tags"]
    weights = otx_opt.read_weights(tmp_path / "out/model.safetensors")
    assert float((weights["1.first.0.weight"] == 0).float().mean()) == pytest.approx(0.3, abs=1e-3)
    otx_opt.load_weights(tiny.convnet(), weights, "the hub folder")


def test_an_export_past_the_budget_is_not_written(dense, tmp_path):
    with pytest.raises(BudgetNotMet, match="does not keep the budget of 5"):
        export(dense, tmp_path / "out", recipe=SPARSIFY.replace("SHARE", "1").replace("re:1", "re:"))
    assert not list(tmp_path.iterdir())


def test_a_size_that_the_model_cannot_take_is_refused(model, data, tmp_path):
    model[4] = nn.AvgPool2d(8)
    with pytest.raises(InputError, match="no dynamic shape"):
        otx_opt.export(model, tmp_path / "out", data, format="torchscript", dynamic_size=True, options=tiny.OPTIONS)
    with pytest.raises(InputError, match="torchscript has no int8"):
        otx_opt.export(model, tmp_path / "out", data, format="torchscript", precision="int8")


def test_the_gate_can_measure_onnx_runtime_and_a_job_can_export(weights, data, tmp_path):
    flags = ["--model", tiny.SPEC, "--weights", weights, "--data", data, "--out", tmp_path / "out", "--max-drop", 5]
    flags += ["--runtime", "onnxruntime", "--export", "openvino:fp16", "--export", "torchscript"]
    # A recipe with an aim of its own is accepted whether or not this CPU runs so small a model faster.
    (tmp_path / "recipe.yaml").write_text("- !QuantizationModifier {start_epoch: 0, num_calibration_steps: 2}\n")
    done = tiny.cli("optimize", *flags, "--recipe", tmp_path / "recipe.yaml", *tiny.set_flags())
    assert done.returncode == 0, done.stderr
    entity = ModelEntity.load(tmp_path / "out")
    assert (entity.report.runtime, entity.precision) == ("onnxruntime", [otx_opt.ModelPrecision.INT8])
    assert entity.report.optimized.size_bytes == len(entity.get_data("model.onnx"))
    assert otx_opt.evaluate(entity, data)["score"] == entity.report.optimized.score
    assert [each.name for each in entity.report.exports] == ["openvino-fp16", "torchscript-fp32"]
    assert "exports/torchscript-fp32/model.pt" in entity.data_keys


def test_the_search_runs_in_onnx_runtime(model, data):
    search = {"lower_resolution": False, "most_images": 48, "distillation_epochs": 0}
    options = tiny.OPTIONS | {"recipe.stages.search.modifiers.pruning_search": search, "job.latency_target_ms": 1e4}
    entity = otx_opt.optimize(model, data, preset="nncf_pruning", runtime="onnxruntime", options=options)
    assert otx_opt.OptimizationMethod.QUANTIZATION not in entity.optimization_methods
    assert entity.report.optimized.size_bytes < entity.report.baseline.size_bytes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"embed_preprocessing": True},
        {"format": "onnx", "precision": "fp32", "embed_preprocessing": True},
        {"format": "torchscript", "batch": 2},
    ],
    ids=str,
)
def test_an_exports_script_agrees_with_predict(optimized, data, tmp_path, options):
    record, described = export(optimized, tmp_path / "out", **options)
    images = sorted(data.glob("val/*/*"))[::6]
    for theirs, ours in zip(
        tiny.by_its_own_script(tmp_path / "out", images), otx_opt.predict(optimized, images), strict=True
    ):
        assert theirs["label"] == ours["label"]
        assert theirs["score"] == pytest.approx(ours["score"], abs=0.05 if "format" in options else 0.005)
    if options.get("embed_preprocessing"):
        file = tmp_path / "out" / described["file"]
        assert (described["input_shape"], otx_opt.read_model(file).input(0).element_type.get_type_name()) == (
            [1, -1, -1, 3],
            "u8",
        )
        assert otx_opt.evaluate(file, data)["score"] == record.score
        with pytest.raises(InputError, match="has its preprocessing embedded"):
            otx_opt.optimize(file, data)
