import copy
import csv
import json
import tomllib
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import otx_opt
from otx_opt import InputError, OptimizationMethod, OptimizationParameters
from otx_opt.modifiers.passes.profiling import Statistic, Stream
from tests.support import shapes, tiny
from tests.support.recipes import EVERYTHING, FORMAT
from tests.support.tasks import LEARNING

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def transform(model, data, config, **arguments):
    return otx_opt.transform(model, data, config, **({"options": tiny.OPTIONS} | arguments))


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def changed_nodes(entity):
    rows = rows_of(entity.get_data("passes/quantize/quantize_table.csv").decode())
    return [row["Ori name"] for row in rows if row["Changed"] == "True"]


@pytest.fixture(scope="module")
def out(tmp_path_factory, data, weights):
    folder = tmp_path_factory.mktemp("passes")
    (folder / "passes.toml").write_text(EVERYTHING)
    flags = ["--model", tiny.SPEC, "--weights", weights, "--data", data, "--config", folder / "passes.toml"]
    done = tiny.cli("transform", *flags, "--out", folder / "out", *tiny.set_flags())
    assert done.returncode == 0, done.stderr
    assert "no claim about speed" in done.stdout
    assert "latency" not in done.stdout
    return folder / "out"


def test_the_result_is_a_scored_simulation(out, data):
    entity = otx_opt.ModelEntity.load(out / "transformed_ckpt")
    assert {each.name for each in entity.optimization_methods} == {"LAYER_FUSION", "SPARSITY", "SIMULATION"}
    assert entity.report.speedup is None
    assert otx_opt.evaluate(out, data)["score"] == entity.report.optimized.score > 80
    assert b">Simulation</h1>" in entity.get_data("report.html")


def test_reports_and_tables(out):
    histogram = {row["OP"]: row for row in rows_of((out / "quantize/quantize_histogram.csv").read_text())}
    assert [histogram[name]["Changed"] for name in ("conv2d", "add", "linear")] == ["6", "2", "0"]
    assert "batch_norm2d" not in histogram
    macs = 3 * 9 * 64 * 16 * 16 + 4 * 64 * 9 * 64 * 16 * 16 + 64 * 9 * 96 * 8 * 8 + 96 * 3
    assert f"MACs: {macs:,}" in (out / "report_graph.txt").read_text()
    assert "[1, 64, 16, 16] [1, 64, 16, 16]" in (out / "report_node_shape.txt").read_text()
    assert "software.weight.range_min_max.max" in (out / "report/node_meta_param.txt").read_text()
    nodes = tomllib.loads((out / "transformed_ckpt/node_meta_param.toml").read_text())["nodes"]
    statistic = nodes["add"]["software"]["data_in_1"]["variance_online"]
    assert (len(statistic["variance"]), statistic["count"]) == (64, 8 * 16 * 16)
    assert nodes["_6"]["common"]["parameters"] == {"weight": [3, 96], "bias": [3]}


def test_what_was_saved_gives_identical_outputs_in_another_process(out, model, data):
    saved = otx_opt.load_module(out, tiny.convnet())(IMAGES)
    here = transform(model, data, EVERYTHING.replace("[passes.save_mase_graph]", ""))
    assert torch.equal(otx_opt.load_module(here, tiny.convnet())(IMAGES), saved)
    assert not torch.allclose(model(IMAGES), saved, atol=1e-3)
    loaded = transform(
        model, data, f"[passes.load_mase_graph]\nload_dir = {json.dumps(str(out / 'saved_mase_graph'))}\n"
    )
    assert torch.equal(otx_opt.load_module(loaded, tiny.convnet())(IMAGES), saved)
    assert loaded.get_data("node_meta_param.toml") == (out / "transformed_ckpt/node_meta_param.toml").read_bytes()


def test_the_output_can_be_optimized(out, data):
    entity = otx_opt.optimize(tiny.SPEC, data, weights=out, max_drop=20)
    assert {each.name for each in entity.optimization_methods} == {"QUANTIZATION", "LAYER_FUSION", "SPARSITY"}
    assert entity.report.baseline.score == otx_opt.ModelEntity.load(out / "transformed_ckpt").report.baseline.score


class Branching(nn.Module):
    """It does not trace, and its first convolution has a second reader."""

    def __init__(self, body):
        super().__init__()
        self.convolution, self.norm, self.body = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), body
        self.norm.running_mean += 1

    def forward(self, images, mode=()):
        side = self.convolution(images)
        return self.body(images + 0.01 * (side + self.norm(side)) if mode != "off" else images)


def test_module_style_and_fixed_arguments_get_past_tracing(model, data):
    branching, passes = Branching(model).eval(), f"[passes.conv_bn_fusion]\n[passes.quantize.conv2d.config]\n{FORMAT}"
    with pytest.raises(InputError, match=r'test_passes.py, line \d+: `return self.body.*style = "module"'):
        transform(branching, data, passes)
    in_modules = transform(branching, data, f'[transform]\nstyle = "module"\n{passes}')
    in_graph = transform(
        branching, data, f'cf_args = {{ mode = "plain" }}\n{passes}[passes.quantize.add.config]\n{FORMAT}'
    )
    assert [changed_nodes(each)[-1] for each in (in_modules, in_graph)] == ["body.3.0", "body_3_0"]
    assert any("not fused" in note and note.endswith("norm.") for note in in_modules.report.notes)


def test_passes_can_lead_to_real_int8(model, data):
    recipe = otx_opt.Recipe.parse(
        {"name": "both", "modifiers": {"conv_bn_fusion": {}, "quantize": {}, "report_graph": {}}}
    )
    entity = otx_opt.optimize(model, data, recipe=recipe, options=tiny.OPTIONS, max_drop=10)
    assert {each.name for each in entity.optimization_methods} == {"QUANTIZATION", "LAYER_FUSION"}


def test_a_missed_budget_keeps_the_passes_files(model, data, tmp_path):
    with pytest.raises(otx_opt.BudgetNotMet):
        transform(model, data, "[passes.prune.weight]\nsparsity = 1\n", max_drop=1, out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert (tmp_path / "out/passes/prune/summary.csv").exists()


def test_a_segmenter_traces_and_rounded_layers_are_not_fused(tmp_path):
    data = shapes.write_masks(tmp_path)
    trained = otx_opt.train(shapes.segmenter(), data, task="segmentation", options=LEARNING)
    passes = f'[passes.quantize]\nby = "name"\n[passes.quantize.model_0_0_0.config]\n{FORMAT}[passes.conv_bn_fusion]\n'
    report = otx_opt.transform(shapes.segmenter(), data, passes, weights=trained).report
    assert any("not fused" in note and note.endswith(": model.0.0.1.") for note in report.notes)


def test_fusion_keeps_the_outputs(model, data):
    entity = transform(model, data, "[passes.conv_bn_fusion]\n")
    fused = otx_opt.load_module(entity, tiny.convnet())
    assert not [layer for layer in fused.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert (fused(IMAGES) - model(IMAGES)).abs().max() < 1e-4
    assert entity.report.speedup is not None


@pytest.mark.parametrize(
    ("by", "selector", "expected"),
    [
        ("name", "_3_0", ["_3_0"]),
        ("name", '"3.0"', ["_3_0"]),
        ("regex_name", '"_[12]_first_0|ad."', ["_1_first_0", "add", "_2_first_0"]),
    ],
)
def test_selecting_by_name(model, data, by, selector, expected):
    config = f'[passes.quantize]\nby = "{by}"\n[passes.quantize.{selector}.config]\n{FORMAT}'
    assert changed_nodes(transform(model, data, config)) == expected


def test_removing_the_wrappers_leaves_plain_sparse_weights(model, data):
    prune = "[passes.prune.weight]\nsparsity = 0.25\n[passes.prune.activation]\nsparsity = 0.5\n"
    masked, plain = transform(model, data, prune), transform(model, data, prune + "[passes.remove_prune_wrappers]\n")
    assert plain.optimization_methods == [OptimizationMethod.SPARSITY]
    modules = [otx_opt.load_module(each, tiny.convnet()) for each in (masked, plain)]
    assert [float((each[3][0].weight == 0).float().mean()) for each in modules] == [0.25, 0.25]
    ones = torch.ones(1, 96)
    assert not torch.allclose(modules[0][6](ones), modules[1][6](ones))


def test_a_recipe_fine_tunes_a_simulation(model, data):
    ternary = {"name": "ternary", "weight_scaling_factor": True}
    rounding = {"simulate_formats": {"selectors": [{"select": "conv2d", "config": ternary}]}}
    recipe = {"name": "ternary", "stages": {"round": {"modifiers": rounding}}}
    tuned = copy.deepcopy(recipe)
    tuned["stages"]["tune"] = {"modifiers": {"epoch_range": {"start_epoch": 0, "end_epoch": 1}}}
    before, after = (transform(model, data, otx_opt.Recipe.parse(each)) for each in (recipe, tuned))
    assert not torch.equal(*(tiny.stored_weights(each)["1.first.0.weight"] for each in (before, after)))
    assert len(otx_opt.load_module(after, tiny.convnet(), quantizers=False)[0][0].weight.unique()) == 3


def test_sensitivity_finds_the_fragile_layer(model, data):
    with torch.no_grad():  # one huge channel, which the next layer ignores, takes all of that layer's range
        model[1].first[1].bias[0] = 3000
        model[1].second[0].weight[:, 0] = 0
    entity = transform(model, data, "[passes.report_sensitivity]\n")
    rows = rows_of(entity.get_data("passes/sensitivity.csv").decode())
    assert rows[0]["Layer"] == "1.second.0"
    assert 50 < sum(float(row["Share of latency (%)"]) for row in rows) <= 101
    assert "1.second.0" in ElementTree.fromstring(entity.get_data("passes/sensitivity.svg")).itertext()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[passes.quantise]\n", "Unknown pass 'quantise'. Valid: conv_bn_fusion"),
        ("[passes.prune.weight]\ncriterion = 1\n", "Valid here: sparsity, scope"),
        ('[passes.prune.weight]\ngranularity = "channel"\n', "should be 'elementwise'"),
        (f'[passes.quantize]\nby = "regex"\n[passes.quantize.a.config]\n{FORMAT}', "'regex_name'"),
        (f"[passes.quantize.gelu.config]\n{FORMAT}", "Unknown node type 'gelu'.*Valid: add, batch_norm2d"),
        ('[passes.profile_statistics]\ntarget_weight_nodes = ["relu"]\n', "Unknown node type 'relu'"),
        ('[passes.save_mase_graph]\nsave_dir = "../up"\n', "relative path within the result"),
    ],
)
def test_mistakes_are_found_before_any_pass_runs(model, data, config, message):
    steps = []
    with pytest.raises(InputError, match=message):
        parameters = OptimizationParameters(update_step=lambda name, *_: steps.append(name))
        transform(model, data, "[passes.report_graph]\n" + config, parameters=parameters)
    assert not [step for step in steps if step.startswith("Running")]


def test_a_confined_job_reads_only_its_own_files(model, data, out):
    confined = {"parameters": OptimizationParameters(confined=True)}
    save_fuse_load = '[passes.save_mase_graph]\n[passes.conv_bn_fusion]\n[passes.load_mase_graph]\nload_dir = "{}"\n'
    assert not transform(model, data, save_fuse_load.format("saved_mase_graph"), **confined).optimization_methods
    with pytest.raises(InputError, match="reads no other files"):
        transform(model, data, save_fuse_load.format(out / "saved_mase_graph"), **confined)


@pytest.mark.parametrize("dims", ["all", [0, 2]])
def test_streamed_statistics_match_the_whole(dims):
    values = np.random.default_rng(0).normal(1000, 2, (50, 3, 2000)).astype(np.float32)
    whole, axes = values.astype(np.float64), None if dims == "all" else (0, 2)
    expected = {
        "variance_online": ("variance", whole.var(axes, ddof=1), 1e-5),
        "range_min_max": ("range", np.ptp(whole, axes), 1e-3),
        "range_n_sigma": ("max", whole.mean(axes) + 3 * whole.std(axes), 1e-3),
        "range_quantile": ("max", np.quantile(whole, 0.975, axes), 0.15),
        "abs_mean": ("abs_mean", whole.mean(axes), 1e-5),
    }
    for kind, (key, value, tolerance) in expected.items():
        stream = Stream(kind, Statistic(dims=dims), len(values))
        for image in values:
            stream.add(image[None])
        np.testing.assert_allclose(stream.result()[key], value, atol=tolerance)
