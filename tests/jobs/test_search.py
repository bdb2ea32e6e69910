"""Whole searches on a tiny model."""

import numpy as np
import pytest
import torch

import otx_opt
from otx_opt import BudgetNotMet, InputError, OptimizationMethod
from otx_opt.gate.goal import Goal
from otx_opt.gate.standings import Standings
from otx_opt.runtimes.openvino import CompiledModel
from tests.support import tiny

SEARCH = "recipe.stages.search.modifiers.pruning_search"
QUICK = tiny.OPTIONS | {"job.cascade": False, f"{SEARCH}.most_images": 48, f"{SEARCH}.distillation_epochs": 1}
FP32 = {"nncf_optimization": {"enable_quantization": False, "enable_pruning": True}}


@pytest.fixture(scope="module")
def fastest(tmp_path_factory, data, weights):
    out = tmp_path_factory.mktemp("fastest") / "model"
    steps = []

    def stop_once(name, *_):
        if name.startswith("Scoring") and "pruned" in name and "stopped" not in steps:
            steps.append("stopped")
            raise otx_opt.JobCancelled
        steps.append(name)

    parameters = otx_opt.OptimizationParameters(resume=True, update_step=stop_once)
    job = {"weights": weights, "preset": "fastest", "max_drop": 3, "options": QUICK, "parameters": parameters}
    with pytest.raises(otx_opt.JobCancelled):
        otx_opt.optimize(tiny.SPEC, data, out=out, **job)
    entity = otx_opt.optimize(tiny.SPEC, data, out=out, **job)
    assert not {"Scoring int8", "Ranking channels"} & set(steps[steps.index("stopped") :])
    return entity


@pytest.fixture(scope="module")
def smallest(fastest, tmp_path_factory):
    """The result, or another candidate on its front."""
    front = [each for each in fastest.report.candidates if each.on_front]
    name = min(front, key=lambda each: each.size_bytes).name
    out = tmp_path_factory.mktemp("smallest") / "model"
    return fastest if name == fastest.report.candidate else otx_opt.pick(fastest, name, max_drop=100, out=out)


def test_fastest_starts_from_plain_int8_and_its_result_takes_raw_images(fastest, data):
    report = fastest.report
    assert report.candidates[0].name == report.lineage()[0].name == "int8"
    assert {"size28", "size28-zoomed"} < {each.name for each in report.candidates}
    assert OptimizationMethod.INPUT_RESOLUTION in fastest.optimization_methods
    assert otx_opt.evaluate(fastest.folder, data)["score"] == report.optimized.score >= report.baseline.score - 3


def test_a_smaller_input_stays_inside_the_file(fastest, data, tmp_path):
    chosen, graph = fastest.report.lineage()[-1], otx_opt.read_model(fastest.folder / "openvino.xml")
    assert chosen.inner_size < chosen.input_size == (32, 32)
    assert (list(graph.input(0).shape), otx_opt.Description.read(graph).preprocessing) == (
        [1, 3, 32, 32],
        tiny.PREPROCESSING,
    )

    image = otx_opt.to_input(otx_opt.open_picture(next(data.glob("val/green/*"))), tiny.PREPROCESSING)
    otx_opt.export(tiny.SPEC, tmp_path / "float", weights=fastest, precision="fp32", max_drop=10)
    exported = CompiledModel(otx_opt.read_model(tmp_path / "float/openvino.xml"))(image)
    np.testing.assert_allclose(
        otx_opt.load_module(fastest, tiny.convnet())(torch.from_numpy(image)).detach(), exported, atol=1e-3
    )

    otx_opt.export(tiny.SPEC, tmp_path / "small", weights=fastest, image_size=chosen.inner_size, max_drop=10)
    small = otx_opt.read_model(tmp_path / "small/openvino.xml")
    assert tuple(small.input(0).shape)[2:] == chosen.inner_size
    assert "Interpolate" not in {node.get_type_name() for node in small.get_ops()}


def test_a_model_that_resizes_inside_trains_with_quantizers_and_takes_passes(fastest, data):
    stages = {"recipe.stages.post_training.when": "never", "recipe.stages.qat.when": "always"}
    trained = otx_opt.optimize(tiny.SPEC, data, weights=fastest, max_drop=20, options=stages)
    fused = otx_opt.transform(tiny.SPEC, data, "name: fuse\nmodifiers: {conv_bn_fusion: {}}\n", weights=fastest)
    for each in (trained, fused):
        assert each.report.lineage()[-1].inner_size == fastest.report.lineage()[-1].inner_size
        assert each.report.drop < 10


def test_all_figures_are_from_one_last_timing_and_one_last_estimate(fastest):
    report = fastest.report
    by_name = {each.name: each for each in report.candidates}
    assert by_name["size28-zoomed"].speedup == by_name["size28"].speedup
    standings = Standings(
        Goal(3), [each.model_copy() for each in report.candidates], report.data.independent_validation
    )
    for each in report.candidates:
        assert each.expected_drop == pytest.approx(standings.expected_drop_of(each))
        assert each.latency_ms * each.speedup == pytest.approx(report.baseline.latency_ms)


def test_pruned_then_quantized_entity_reloads_in_a_new_process(smallest, model):
    code = """
import sys, torch, otx_opt
from tests.support import tiny
module = otx_opt.load_module(sys.argv[1], tiny.convnet())
module(torch.zeros(2, 3, 32, 32)).sum().backward()
print(sum(map(torch.numel, module.parameters())))
"""
    assert OptimizationMethod.QUANTIZATION in smallest.optimization_methods
    assert int(tiny.python(code, smallest.folder)) < sum(map(torch.numel, model.parameters()))


def test_any_kept_candidate_becomes_an_entity(fastest, data, tmp_path):
    kept = [each for each in fastest.report.candidates if each.kept]
    assert kept
    for each in kept:
        picked = otx_opt.pick(fastest.folder, each.name, max_drop=100, out=tmp_path / each.name)
        assert otx_opt.evaluate(picked.folder, data)["score"] == picked.report.optimized.score == each.score
        assert otx_opt.load_module(picked, tiny.convnet())(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    with pytest.raises(BudgetNotMet, match="--max-drop"):
        otx_opt.pick(fastest, kept[0].name, max_drop=0)
    with pytest.raises(InputError, match="Unknown kept candidate"):
        otx_opt.pick(fastest, "other")


def test_fp32_pruning_to_a_latency_target_distils_the_best(model, data):
    entity = otx_opt.optimize(model, data, options=QUICK | FP32 | {"job.latency_target_ms": 1000})
    assert entity.precision == [otx_opt.ModelPrecision.FP32]
    assert OptimizationMethod.QUANTIZATION not in entity.optimization_methods
    assert entity.report.optimized.size_bytes < entity.report.baseline.size_bytes
    assert "most accurate one that meets 1000 ms" in entity.report.reason
    assert any("-distilled" in each.name for each in entity.report.candidates)


def test_a_job_repeated_from_its_config_still_distils_in_bfloat16_where_the_cpu_has_it(
    fastest, model, data, monkeypatch
):
    capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    seen = set()
    model[0].register_forward_hook(lambda unit, _, outputs: seen.add(outputs.dtype) if unit.training else None)
    stored = otx_opt.read_yaml(fastest.folder / "config.yaml")["learning_parameters"]
    assert stored["batch_size"] is None
    options = QUICK | FP32 | {"job.latency_target_ms": 1000, "learning_parameters": stored | {"device": "cpu"}}
    otx_opt.optimize(model, data, options=options)
    assert seen == {torch.bfloat16}


def test_smaller_candidates_keep_the_float_layers_that_int8_needed(model, data):
    # A channel that the head ignores dwarfs the others, so their shared range rounds them to zero.
    model[3][1].bias.data[0] = 30_000
    model[6].weight.data[:, 0] = 0
    stages = {f"recipe.stages.{name}.when": "never" for name in ("better_settings", "room")}
    options = QUICK | stages | {f"{SEARCH}.alignment": 128, f"{SEARCH}.distillation_epochs": 0}
    candidates = otx_opt.optimize(model, data, preset="fastest", max_drop=5, options=options).report.candidates
    by_name = {each.name: each for each in candidates}
    assert by_name["int8"].drop > 20
    assert by_name["size28"].drop < 5
    assert "6" in by_name[by_name["size28"].parent].details.float_layers


def test_nothing_to_prune_gives_plain_int8_and_says_so(model, data):
    options = QUICK | {f"{SEARCH}.alignment": 128, "job.objective": "throughput"}
    entity = otx_opt.optimize(model, data, preset="nncf_quantization_pruning", options=options)
    assert entity.optimization_methods == [OptimizationMethod.QUANTIZATION]
    assert any("no channels whose removal" in note for note in entity.report.notes)


def test_a_search_that_fails_keeps_the_result_in_hand(model, data):
    class NoBackward(torch.nn.Module):
        def forward(self, inputs):
            if torch.is_grad_enabled():
                raise NotImplementedError("inference only")
            return inputs

    entity = otx_opt.optimize(model.append(NoBackward()), data, preset="nncf_quantization_pruning", options=QUICK)
    assert entity.report.candidate == "int8"
    assert any("ended early" in note and "inference only" in note for note in entity.report.notes)
