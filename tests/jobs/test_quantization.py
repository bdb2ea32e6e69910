import json

import nncf
import numpy as np
import pytest
import timm
import torch
from torch import nn

import otx_opt
from otx_opt import BudgetNotMet, Network
from otx_opt.job.machine import sums_in_32_bits
from otx_opt.modifiers.quantization.channel_ranges import with_channel_ranges
from otx_opt.modifiers.quantization.float_layers import Rewiring, screened_harms
from otx_opt.modifiers.quantization.linear_layers import as_convolutions, token_layers
from otx_opt.modifiers.quantization.partial_runs import PartialRuns
from otx_opt.modifiers.quantization.post_training import is_transformer
from otx_opt.runtimes.ir import entity_model
from otx_opt.runtimes.openvino import CompiledModel, default_float_type, layer_name
from tests.support import tiny

INPUTS = list(np.random.default_rng(0).standard_normal((12, 1, 3, 32, 32), np.float32))


def quantized(graph, **options):
    return nncf.quantize(graph, nncf.Dataset(INPUTS), subset_size=len(INPUTS), **options)


def error(graph, original):
    expected = CompiledModel(original).run(INPUTS)
    return np.linalg.norm(CompiledModel(graph).run(INPUTS) - expected) / np.linalg.norm(expected)


def test_harmful_layer_is_found_and_kept_in_float(model, data):
    # A channel that the head ignores dwarfs the others, so their shared range rounds them to zero.
    model[3][1].bias.data[0] = 30_000
    model[6].weight.data[:, 0] = 0
    options = tiny.OPTIONS | {"recipe.stages.better_settings.when": "never"}
    report = otx_opt.optimize(model, data, options=options).report
    assert report.candidates[0].drop > 20
    assert "6" in report.lineage()[-1].details.float_layers
    assert [layer.precision for layer in report.inspection.layers] == ["INT8"] * 6 + [default_float_type()]


def test_impossible_budget_tries_every_step_and_is_not_met(model, data, tmp_path):
    options = tiny.OPTIONS | {"learning_parameters.num_iters": 1, "pot_parameters.stat_subset_size": 20}
    with pytest.raises(BudgetNotMet, match=r"keeps the budget of 0 on the 60 .* may lose (?!0.00)") as raised:
        otx_opt.optimize(model, data, max_drop=0, options=options, out=tmp_path / "out")
    report = raised.value.report
    names = [candidate.name for candidate in report.candidates]
    assert names[:2] == ["int8", "int8-channels"]
    assert ("int8-overflow" in names) != sums_in_32_bits()
    assert {"int8-minmax", "int8-bias"} < set(names)
    assert any("float" in name for name in names)
    assert names[-1] == "qat-epoch1"
    assert json.loads((tmp_path / "out/report.json").read_text())["verdict"] == "not_met"
    assert not {"openvino.xml", "model.json"} & {path.name for path in (tmp_path / "out").iterdir()}
    assert (tmp_path / "out/candidates" / report.candidate / "openvino.xml").exists()
    picked = otx_opt.pick(tmp_path / "out", report.candidate, max_drop=10)
    assert otx_opt.evaluate(picked, data)["score"] == report.optimized.score


def test_post_training_only_never_trains(model, data):
    stages = {"ptq": {"modifiers": {"quantize": {}}}, "qat": {"epochs": 1, "modifiers": {"distil": {}}}}
    options = tiny.OPTIONS | {"recipe": {"name": "both", "stages": stages}}
    report = otx_opt.optimize(model, data, options=options, post_training_only=True).report
    assert any("'qat' was skipped" in note for note in report.notes)


def test_qat_exits_early_and_reloads_with_quantizers_in_a_new_process(model, data, tmp_path):
    stages = {"recipe.stages.post_training.when": "never", "recipe.stages.qat.when": "always"}
    entity = otx_opt.optimize(model, data, max_drop=4, options=tiny.OPTIONS | stages, out=tmp_path / "out")
    assert [candidate.name for candidate in entity.report.candidates] == ["qat-epoch1"]
    assert entity.precision == [otx_opt.ModelPrecision.INT8]
    assert entity.report.optimized.size_bytes < entity.report.baseline.size_bytes / 2

    np.save(tmp_path / "inputs.npy", np.concatenate(INPUTS))
    code = """
import os, sys, numpy, torch, otx_opt
from tests.support import tiny
os.environ["TORCH_EXTENSIONS_DIR"] = sys.argv[1] + "/extensions"
module = otx_opt.load_module(sys.argv[1] + "/out", tiny.convnet())
outputs = module(torch.from_numpy(numpy.load(sys.argv[1] + "/inputs.npy")))
outputs.sum().backward()
numpy.save(sys.argv[1] + "/outputs.npy", outputs.detach().numpy())
print(sum("Quantizer" in type(layer).__name__ for layer in module.modules()))
"""
    assert int(tiny.python(code, tmp_path).split()[-1]) > 7
    assert not (tmp_path / "extensions").exists()
    deployed = CompiledModel(entity_model(entity)).run(INPUTS)
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), deployed, atol=0.05 * np.abs(deployed).max())


def test_channel_ranges_rescue_small_channels():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.widen, self.gate, self.head = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 4, 1)
            self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
            self.widen.weight.data[0] *= 300
            self.depthwise.weight.data[0] /= 300

        def forward(self, images):
            features = self.widen(images).relu()
            gate = self.gate(features.mean((2, 3), keepdim=True) * 0.01).sigmoid()
            return self.head(self.depthwise(features * gate).relu()).flatten(1)

    torch.manual_seed(0)
    graph = Network(Gated(), tiny.PREPROCESSING).export()
    options = {"preset": nncf.QuantizationPreset.MIXED}
    plain = error(quantized(graph, **options), graph)
    assert error(with_channel_ranges(quantized(graph, **options), graph, INPUTS), graph) < plain / 3


@pytest.mark.parametrize("transformer", [False, True])
def test_rewiring_every_layer_gives_the_original_back(transformer):
    torch.manual_seed(0)
    module = timm.create_model("test_vit", img_size=32, depth=1) if transformer else tiny.convnet()
    graph = Network(module, tiny.PREPROCESSING).export()
    assert is_transformer(graph) == transformer
    int8 = quantized(graph, model_type=nncf.ModelType.TRANSFORMER if transformer else None)
    rewiring = Rewiring(int8, graph)
    assert error(int8, graph) > 1e-3
    assert error(rewiring.in_float(set().union(*rewiring.layers.values())), graph) < 1e-5
    name = "blocks.0.mlp.fc2" if transformer else "2.first.0"
    layer = next(each for each in rewiring.layers if layer_name([each]) == name)
    assert 1e-5 < error(rewiring.only_quantized(layer), graph) < error(int8, graph)

    runs = PartialRuns(graph, INPUTS[:2])
    for layer, nodes in rewiring.layers.items():
        whole = CompiledModel(rewiring.only_quantized(layer)).run(INPUTS[:2])
        np.testing.assert_allclose(runs.outputs(rewiring.only_quantized(layer), nodes)[0], whole, atol=1e-3)


def test_screening_finds_the_harmful_layers_in_under_half_of_the_runs():
    true = {f"layer{place}": 0.01 for place in range(103)} | {"layer7": 3, "layer8": 1, "layer60": 2, "layer102": 0.5}
    runs = []

    def harms(groups):
        runs.extend(groups)
        return [sum(map(true.get, group)) for group in groups]

    assert screened_harms(list(true), harms, 5) == pytest.approx(true)
    assert len(runs) < len(true) / 2


def test_linear_layers_as_convolutions_give_the_same_outputs():
    torch.manual_seed(0)
    module = timm.create_model("test_vit", img_size=32, patch_size=4, depth=1)
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    graph = Network(module, tiny.PREPROCESSING).export()
    rewritten = as_convolutions(graph)
    assert (len(token_layers(graph)), token_layers(rewritten)) == (4, [])
    assert error(rewritten, graph) < 1e-5

    int8 = quantized(rewritten, model_type=nncf.ModelType.TRANSFORMER)
    kernels = {layer.name: (layer.kind, layer.precision) for layer in CompiledModel(int8).layers()}
    assert kernels["blocks.0.mlp.fc1"] == ("Convolution", "INT8")
    rewiring = Rewiring(int8, as_convolutions(graph))
    assert error(rewiring.in_float(set().union(*rewiring.layers.values())), graph) < 1e-5
