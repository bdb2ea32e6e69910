"""An ONNX or IR file gets every technique, and its result is called as it was."""

import numpy as np
import onnx
import onnxruntime
import openvino as ov
import pytest
import timm
import torch
from torch import nn

import otx_opt
from otx_opt import InputError
from otx_opt.pipeline.conclusion import seconds_to_conclude
from otx_opt_tasks.classification import ClassificationTask
from tests.support import shapes, tasks, tiny

SEARCH = "recipe.stages.search.modifiers.pruning_search"


class FromKeras(nn.Module):
    """It takes bytes with their channels last, and gives probabilities."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model((pixels.permute(0, 3, 1, 2).float() / 255 - 0.5) / 0.25).softmax(1)


def exported(module, path, example=None, **options):
    example = torch.zeros(1, 3, 32, 32) if example is None else example
    torch.onnx.export(module.eval(), (example,), path, dynamo=False, **options)
    return path


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_onnx_in_onnx_out(runtime, model, data, tmp_path):
    names = {"input_names": ["image"], "output_names": ["softmax"], "dynamic_axes": {"image": {0: "n"}}}
    path = exported(FromKeras(model), tmp_path / "m.onnx", torch.zeros(1, 32, 32, 3, dtype=torch.uint8), **names)
    onnx.helper.set_model_props(proto := onnx.load(path), {"owner": "the lab"})
    onnx.save(proto, path)
    entity = otx_opt.optimize(path, data, runtime=runtime, max_drop=5, out=tmp_path / "out")
    assert (entity.report.runtime, entity.precision) == (runtime, [otx_opt.ModelPrecision.INT8])

    random = np.random.default_rng(0)
    pixels = np.stack([tiny.picture(index, random, spread=0).resize((32, 32)) for index in range(3)])
    ours, theirs = map(onnxruntime.InferenceSession, (tmp_path / "out/exports/onnx-int8-original/model.onnx", path))
    assert ours.get_modelmeta().custom_metadata_map == {"owner": "the lab"}
    np.testing.assert_allclose(*(each.run(["softmax"], {"image": pixels})[0] for each in (ours, theirs)), atol=0.05)


def test_an_ir_segmenter_keeps_its_names_and_its_argmax(tmp_path):
    data, own = shapes.write_masks(tmp_path / "data"), tasks.Segmentation
    module = otx_opt.load_module(
        otx_opt.train(own.model, data, task=own.task, epochs=4, options=own.options), own.model
    )

    class Deciding(nn.Sequential):
        def forward(self, images):
            return super().forward(images).argmax(1)

    example, names = torch.zeros(1, 3, shapes.HEIGHT, shapes.WIDTH), {"input_names": ["x"], "output_names": ["classes"]}
    ov.save_model(
        ov.convert_model(exported(Deciding(module), tmp_path / "m.onnx", example, **names)), tmp_path / "m.xml"
    )
    entity = otx_opt.optimize(tmp_path / "m.xml", data, task=own.task, max_drop=10, out=tmp_path / "out")
    image = otx_opt.to_input(
        shapes.scenes()[0][2], otx_opt.Preprocessing(input_size=example.shape[2:], resize="stretch", crop_pct=1)
    )
    files = tmp_path / "out/exports/openvino-int8-original/openvino.xml", tmp_path / "m.xml"
    ours, theirs = (ov.compile_model(each, "CPU")({"x": image})["classes"] for each in files)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours == theirs).mean() > 0.97
    assert entity.report.exports[0].score == pytest.approx(entity.report.optimized.score, abs=0.01)


def test_it_is_factored_resized_distilled_and_opened_again(model, data, tmp_path):
    search = {"lower_resolution": True, "most_images": 48, "distillation_epochs": 1}
    options = tiny.OPTIONS | {"job.latency_target_ms": 1e4, SEARCH: search}
    entity = otx_opt.optimize(exported(model, tmp_path / "m.onnx"), data, preset="nncf_pruning", options=options)
    made = {method for each in entity.report.candidates for method in each.methods}
    assert made >= {"LOW_RANK_FACTORIZATION", "INPUT_RESOLUTION"}
    assert any("-distilled" in each.name for each in entity.report.candidates)
    (tmp_path / "m.onnx").unlink()
    record = otx_opt.export(entity, tmp_path / "out", data, format="onnx", interface="original", max_drop=100)
    assert record.score == pytest.approx(entity.report.optimized.score)


def test_it_is_trained_with_quantizers_and_scopes_name_its_nodes(model, data, tmp_path):
    path = exported(model, tmp_path / "m.onnx")
    plain = tiny.OPTIONS | {"job.original_interface": False}
    options = plain | {"recipe.stages.post_training.when": "never", "recipe.stages.qat.when": "always"}
    assert otx_opt.optimize(path, data, options=options, max_drop=10).report.candidate == "qat-epoch1"
    options = plain | {"recipe.stages.post_training.modifiers.quantize.ignore": ["re:/3/3.0/Conv"]}
    layers = otx_opt.optimize(path, data, options=options, max_drop=10).report.inspection.layers
    assert [each.precision == "INT8" for each in layers if each.kind == "Convolution"] == [True] * 5 + [False]


def test_a_file_without_a_pytorch_form_is_still_quantized(model, data, tmp_path):
    class Sorting(nn.Sequential):
        def forward(self, images):
            logits = super().forward(images)
            return logits - logits.cumsum(1)[:, -1:]

    path = exported(Sorting(model), tmp_path / "m.onnx")
    entity = otx_opt.optimize(path, data, preset="fastest", options=tiny.OPTIONS | {"job.cascade": False})
    assert (entity.report.candidate, [each.name for each in entity.report.exports]) == (
        "int8",
        ["openvino-int8-original"],
    )
    assert "CumSum" in entity.report.key_notes[0]
    assert otx_opt.optimize(entity, data).report.baseline.score == entity.report.baseline.score
    with pytest.raises(InputError, match="holds no PyTorch model"):
        otx_opt.load_module(entity)
    with pytest.raises(InputError, match=r"CumSum.*Leave --runtime out"):
        otx_opt.optimize(path, data, runtime="onnxruntime", options=tiny.OPTIONS)


def test_onnx_runtime_gets_smooth_quant_and_float_layers(data, tmp_path, monkeypatch):
    torch.manual_seed(0)
    module = timm.create_model("test_vit", img_size=32, depth=2, num_classes=0)
    for block in module.blocks:  # outliers, as trained transformers have
        block.norm2.weight.data[:2] *= 60
        block.mlp.fc1.weight.data[:, :2] /= 60
        block.mlp.fc2.weight.data *= 20
    path = exported(module, tmp_path / "m.onnx")

    def candidates(budget):
        stages = {"int8": {"modifiers": {"quantize": {"smooth_quant_alpha": 0.5}}}}
        stages |= {"float": {"when": "over_budget", "modifiers": {"keep_float_layers": {"tries": 1}}}}
        options = {"recipe": {"name": "own", "stages": stages}, "job.original_interface": False}
        try:
            report = otx_opt.optimize(
                path, data, task="generic", runtime="onnxruntime", max_drop=budget, options=options
            ).report
        except otx_opt.BudgetNotMet as error:
            report = error.report
        return report.candidates

    (smoothed,) = candidates(100)
    monkeypatch.setattr("otx_opt.modifiers.quantization.onnx_qdq._smoothed", lambda model, *_: model)
    plain, partly_float = candidates(1e-4)
    assert smoothed.drop < plain.drop / 3
    assert partly_float.details.float_layers
    assert partly_float.drop < 0.8 * plain.drop


def test_an_export_that_nobody_asked_for_takes_little_of_the_time_limit(model, data, tmp_path):
    reserves = []

    class Watched(ClassificationTask):
        def _optimize(self, job):
            job.control.baseline_seconds = 100
            reserves.append(seconds_to_conclude(job))

    task = tiny.make_task(exported(model, tmp_path / "m.onnx"), kind=Watched, **{"job.time_limit": 200})
    with pytest.raises(otx_opt.BudgetNotMet):
        task.optimize(otx_opt.OptimizationType.POT, task.read_dataset(data), otx_opt.ModelEntity())
    assert 40 < reserves[0] < 50
