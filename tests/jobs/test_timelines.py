"""Scheduled recipes at work: in a job, and in a loop of the user's."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import otx_opt
from otx_opt import BudgetNotMet, InputError, ModelPrecision, OptimizationMethod, OptimizationParameters, Recipe
from otx_opt.modifiers.sparsity.masks import magnitude_masks, structured_masks
from otx_opt.network.quantizers import QUANTIZERS
from otx_opt.runtimes.ir import entity_model
from otx_opt.runtimes.openvino import CompiledModel, default_float_type
from tests.support import tiny

RECIPE = """\
epochs: 4
modifiers:
  - !EpochRangeModifier {start_epoch: 0, end_epoch: eval(epochs)}
  - !SetLearningRateModifier {learning_rate: 1e-3}
  - !GlobalMagnitudePruningModifier
    params: ['re:[12]\\..*0\\.weight']
    init_sparsity: 0.2
    final_sparsity: 0.8
    start_epoch: 1
    end_epoch: 1.5
    update_frequency: 0.25
  - !DistillationModifier {start_epoch: 1, hardness: 0.3}
  - !QuantizationModifier {start_epoch: 2.5, ignore: [Linear], freeze_bn_stats_epoch: 3, num_calibration_steps: 2}
"""


def zero_shares(entity):
    """Of the 64x64x3x3 tensors in the exported file."""
    constants = [node.data for node in entity_model(entity).get_ops() if node.get_type_name() == "Constant"]
    return [float((each == 0).mean()) for each in constants if each.shape == (64, 64, 3, 3)]


def optimize(model, data, recipe, **arguments):
    arguments["options"] = tiny.OPTIONS | arguments.get("options", {})
    return otx_opt.optimize(model, data, recipe=recipe, **({"max_drop": 10} | arguments))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory, data, weights):
    return optimize(tiny.SPEC, data, RECIPE, weights=weights, out=tmp_path_factory.mktemp("sparse") / "model")


def test_sparsity_and_quantizers_reach_the_exported_file(sparse, data):
    assert sparse.optimization_methods == [OptimizationMethod.QUANTIZATION, OptimizationMethod.SPARSITY]
    assert np.mean(zero_shares(sparse)) == pytest.approx(0.8, abs=0.01)
    assert len(set(np.round(zero_shares(sparse), 3))) > 1, "the tensors are ranked together"
    assert {layer.kind: layer.precision for layer in sparse.report.inspection.layers} == {
        "Convolution": "INT8",
        "FullyConnected": default_float_type(),
    }
    assert otx_opt.evaluate(sparse, data)["score"] == sparse.report.optimized.score
    assert any("saves bytes" in note and "but no time" in note for note in sparse.report.notes)


def test_best_checkpoints_are_kept_apart_and_rebuild_their_structure(sparse, data):
    saved = {key: torch.load(io.BytesIO(sparse.get_data(key))) for key in sparse.data_keys if "checkpoints/" in key}
    epochs = {key.removeprefix("checkpoints/best_"): each["epoch"] for key, each in saved.items()}
    assert epochs == {"dense.pth": 1, "pruned.pth": 2, "pruned_quantized.pth": pytest.approx(3.5, abs=0.5)}
    assert Recipe.load(saved["checkpoints/best_dense.pth"]["recipe"]).timeline == Recipe.load(RECIPE).timeline

    again = otx_opt.optimize(tiny.SPEC, data, weights=sparse.folder / "checkpoints/best_pruned.pth", max_drop=10)
    assert again.report.lineage()[-1].sparsity == pytest.approx(0.8, abs=0.001)


def test_optimizing_again_composes_the_recipes_and_holds_the_zeros(sparse, data):
    tune = "- !EpochRangeModifier {start_epoch: 0, end_epoch: 1}\n"
    again = optimize(tiny.SPEC, data, tune, weights=sparse)
    history = Recipe.load(again.get_data("recipe.yaml").decode())
    assert ([stage.name for stage in history.stages], history.max_epochs) == (["stage_0", "stage_1"], 5)
    assert again.precision == [ModelPrecision.FP32]
    assert np.mean(zero_shares(again)) == pytest.approx(0.8, abs=0.001)
    assert again.report.baseline.score == sparse.report.baseline.score


def test_a_resumed_recipe_gives_the_same_weights(sparse, data, weights, tmp_path):
    def interrupt(name, done, total):
        if (name, done) == ("Training main, epoch 4", 2):
            raise KeyboardInterrupt

    job = {"weights": weights, "out": tmp_path / "model"}
    with pytest.raises(KeyboardInterrupt):
        optimize(tiny.SPEC, data, RECIPE, **job, parameters=OptimizationParameters(resume=True, update_step=interrupt))
    resumed, unbroken = tiny.stored_weights(optimize(tiny.SPEC, data, RECIPE, **job)), tiny.stored_weights(sparse)
    assert all(torch.equal(resumed[key], unbroken[key]) for key in unbroken)


def test_a_sparse_entity_transfers_to_other_classes(sparse, tmp_path):
    other = tiny.write_dataset(tmp_path, {"train": 16, "val": 8})
    for split in ("train", "val"):
        shutil.rmtree(other / split / "green")
        for name, folder in zip("ab", sorted((other / split).iterdir()), strict=True):
            folder.rename(folder.with_name(name))
    entity = otx_opt.train(tiny.SPEC, other, weights=sparse, epochs=3)
    assert entity.configuration.label_schema.names == ["a", "b"]
    assert np.mean(zero_shares(entity)) == pytest.approx(0.8, abs=0.001)


def test_a_quantized_checkpoint_exports_with_its_scope(sparse, data, tmp_path):
    job = {"weights": sparse.folder / "checkpoints/best_pruned_quantized.pth", "max_drop": 10}
    for name, batch in (("same", 1), ("other", 2)):
        assert otx_opt.export(tiny.SPEC, tmp_path / name, data, batch=batch, **job).name == "openvino-int8"
        layers = CompiledModel(otx_opt.read_model(tmp_path / name / "openvino.xml")).layers()
        assert [layer.precision == "INT8" for layer in layers[-2:]] == [True, False]


def test_an_average_ends_with_the_last_mask(model, data):
    recipe = RECIPE.partition("  - !Distil")[0].replace("end_epoch: 1.5", "end_epoch: 2").replace("0.25", "1")
    entity = optimize(
        model, data, recipe, recipe_args="epochs=2", options={"learning_parameters.ema_decay": 0.9}, max_drop=100
    )
    assert np.mean(zero_shares(entity)) == pytest.approx(0.8, abs=0.001)


def test_the_later_start_wins(model):
    recipe = """\
- !LearningRateModifier {lr_class: ExponentialLR, lr_kwargs: {gamma: 0.5}, init_lr: 0.8, start_epoch: 0}
- !SetLearningRateModifier {learning_rate: 0.01, start_epoch: 2}
- !TrainableParamsModifier {params: __ALL__, trainable: false}
- !TrainableParamsModifier {params: [6.bias], trainable: true, start_epoch: 1, end_epoch: 3}
"""
    optimizer, seen = torch.optim.SGD(model.parameters()), []
    Recipe.load(recipe).attach(model, optimizer, 1)
    for _ in range(4):
        seen.append((optimizer.param_groups[0]["lr"], model[6].bias.requires_grad))
        optimizer.step()
    assert seen == [(0.8, False), (0.4, True), (0.01, True), (0.01, False)]


def test_a_recipe_that_would_lose_its_candidates_is_refused(model, data):
    modifiers = {"quantize": {}, "epoch_range": {"start_epoch": 0, "end_epoch": 1}}
    with pytest.raises(InputError, match="would be lost"):
        optimize(model, data, Recipe.parse({"name": "mixed", "modifiers": modifiers}))


def test_a_new_head_is_trained_before_the_baseline_is_scored(data):
    recipe = RECIPE.partition("  - !Quantization")[0].replace("1e-3", "5e-3")
    torch.manual_seed(0)
    options = {"learning_parameters.batch_size": 4}
    report = optimize(
        tiny.convnet(classes=10), data, recipe, recipe_args="epochs=2", options=options, max_drop=50
    ).report
    assert report.baseline.score > 60
    assert any("new head" in note for note in report.notes)
    assert any("trains with SGD" in note for note in report.notes)


def test_a_recipe_that_the_time_limit_cuts_short_is_not_met(model, data, tmp_path, slow_training):
    endless = RECIPE.replace("end_epoch: 1.5", "end_epoch: 90000")
    with pytest.raises(BudgetNotMet, match="cut the recipe short"):
        optimize(model, data, endless, time_limit=600, out=tmp_path / "model")
    assert (tmp_path / "model/candidates/unfinished/openvino.xml").exists()
    assert not (tmp_path / "model/openvino.xml").exists()


def test_a_recipe_is_held_to_the_budget(model, data):
    with pytest.raises(BudgetNotMet, match="The recipe's model loses"):
        optimize(model, data, RECIPE.replace("0.8", "1").replace("[12]", "[0-3]"), post_training_only=True)


@pytest.mark.parametrize(
    ("old", "new", "message"), [("re:[12]", "re:x", "Unknown parameter"), ("[Linear]", "[Lineal]", "Unknown layer")]
)
def test_names_are_checked_before_any_work(model, data, old, new, message):
    steps = []
    with pytest.raises(InputError, match=message):
        parameters = OptimizationParameters(update_step=lambda name, *_: steps.append(name))
        optimize(model, data, RECIPE.replace(old, new), parameters=parameters)
    assert "Scoring the original" not in steps


def test_training_learns_from_a_teacher(data, dense):
    recipe = "- !EpochRangeModifier {start_epoch: 0, end_epoch: 3}\n- !DistillationModifier {hardness: 1}\n"
    options = tiny.OPTIONS | {"learning_parameters.learning_rate": 3e-3}
    with pytest.raises(InputError, match="--teacher"):
        otx_opt.train(tiny.SPEC, data, recipe=recipe, options=options)
    student = otx_opt.train(tiny.SPEC, data, recipe=recipe, options=options, teacher=dense)
    assert json.loads(student.get_data("training.json"))["score"] > 80


def test_an_otx_config_keeps_its_ignored_scopes_in_float(model, data):
    scopes = [r"{re}Residual\[2\].*conv2d", "Sequential/Sequential[3]/NNCFConv2d[0]/conv2d_0"]
    recipe = Recipe.load(json.dumps(tiny.compression_config(ignored_scopes=scopes), indent=1))
    recipe.options.stages["qat"].when = "always"
    with pytest.raises(BudgetNotMet) as raised:  # so that it trains, whatever the speed
        optimize(model, data, recipe, max_drop=0, options={"learning_parameters.num_iters": 1})
    assert [each.name for each in raised.value.report.candidates] == ["int8", "qat-epoch1"]
    layers = raised.value.report.inspection.layers
    assert [layer.precision for layer in layers[:6]] == ["INT8"] * 3 + [default_float_type()] * 3


def test_otx_adapts_its_pruning_rate(model, data):
    options = {"nncf_optimization.enable_pruning": True, "recipe.stages.pruning.modifiers.filter_pruning.epochs": 2}
    entity = optimize(model, data, json.dumps(tiny.compression_config(), indent=1), options=options, max_drop=30)
    cuts = [each for each in entity.report.candidates if each.name.endswith("pct")]
    assert [each.name for each in cuts[:2]] == ["pruned20pct", "pruned40pct"]
    assert cuts[1].size_bytes < cuts[0].size_bytes < entity.report.candidates[0].size_bytes


@given(st.sampled_from([(8, 12, 3, 3), (6, 8), (5, 3, 1, 1), (8,)]), st.floats(0, 1), st.booleans())
def test_masks_take_exactly_the_smallest_share(shape, sparsity, tied):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight = weight.sign() if tied else weight
    (mask,) = magnitude_masks({"w": weight}, sparsity).values()
    assert 0 <= int((~mask).sum()) - sparsity * mask.numel() + 1e-5 < 1.001
    assert mask.all() or not mask.any() or weight[mask].abs().min() >= weight[~mask].abs().max()


def test_block_n_of_m_and_structured_masks_have_their_patterns():
    weight = torch.randn(6, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    groups = magnitude_masks({"w": weight}, 0.5, "1x4")["w"].unflatten(1, (2, 4)).sum(2)
    assert (set(groups.flatten().tolist()), groups.float().mean()) == ({0, 4}, 2)
    kept = magnitude_masks({"w": weight}, 0.75, "1:4")["w"].unflatten(1, (2, 4))
    assert torch.equal(kept.float().argmax(2), weight.abs().unflatten(1, (2, 4)).argmax(2))
    assert (kept.sum(2) == 1).all()
    assert magnitude_masks({"w": weight}, 0.25, "2:4")["w"].float().mean() == 0.75
    assert (magnitude_masks({"w": weight[:, :3]}, 0.5, "2:4")["w"].sum(1) == 2).all()
    masks = structured_masks({"w": weight, "b": torch.ones(6)}, 0.5, "filter")
    assert torch.equal(masks["w"].flatten(1).all(1), masks["b"])
    assert set(masks["b"].nonzero().flatten().tolist()) == set(weight.flatten(1).norm(dim=1).topk(3).indices.tolist())
    assert structured_masks({"w": weight}, 0.25, "channel")["w"].all(0).flatten(1).all(1).sum() == 6


OWN_LOOP = """\
modifiers:
  - !LearningRateFunctionModifier {lr_func: linear, init_lr: 0.04, final_lr: 0, start_epoch: 0, end_epoch: 4}
  - !SetWeightDecayModifier {weight_decay: 0.01, start_epoch: 1}
  - !TrainableParamsModifier {params: __ALL__, trainable: false, end_epoch: 1}
  - !TrainableParamsModifier {params: ['re:6'], trainable: true, end_epoch: 1}
  - !GMPruningModifier
    params: []
    init_sparsity: 0.1
    final_sparsity: {0.75: [3.0.weight], 0.5: [__ALL_PRUNABLE__]}
    start_epoch: 1
    end_epoch: 2
    update_frequency: -1
  - !DistillationModifier {start_epoch: 3}
  - !QuantizationModifier {start_epoch: 2, freeze_bn_stats_epoch: 3, scheme: {weights: {symmetric: true}}}
"""


def test_a_recipe_attaches_to_a_loop_of_the_users(model):
    generator = torch.Generator().manual_seed(0)
    loader = [(torch.randn(4, 3, 32, 32, generator=generator), torch.tensor([0, 1, 2, 0])) for _ in range(2)]
    recipe = Recipe.load(OWN_LOOP)

    def train(module, epochs, state=None):
        optimizer, states = torch.optim.SGD(module.parameters(), lr=1, momentum=0.9), []
        attached = recipe.attach(module, optimizer, len(loader), calibration=loader, teacher=model, state=state)
        for _ in range(epochs):
            module.train()
            for images, labels in loader:
                optimizer.zero_grad()
                outputs = module(images)
                attached.loss(nn.functional.cross_entropy(outputs, labels), images, outputs).backward()
                optimizer.step()
            states.append(attached.state_dict())
        return states

    module = tiny.convnet()
    start = {key: value.clone() for key, value in module.state_dict().items()}
    states = train(module, recipe.max_epochs)
    groups = [each["optimizer"]["param_groups"][0] for each in states]
    assert [group["lr"] for group in groups] == pytest.approx([0.03, 0.02, 0.01, 0])
    assert groups[0]["weight_decay"] == 0.01
    first, _, third, last = (each["module"] for each in states)
    assert [torch.equal(first[key], start[key]) for key in ("0.1.weight", "6.bias")] == [True, False]
    assert not torch.equal(last["0.1.weight"], start["0.1.weight"])
    assert torch.equal(third["0.1.running_mean"], last["0.1.running_mean"])
    assert [float((last[key] == 0).float().mean()) for key in ("3.0.weight", "6.weight")] == [0.75, 0.5]
    assert hasattr(module, QUANTIZERS)

    file = io.BytesIO()
    torch.save(states[2], file)
    (resumed,) = train(tiny.convnet(), 1, torch.load(io.BytesIO(file.getvalue())))
    assert all(torch.equal(resumed["module"][key], last[key]) for key in last)
    graph = otx_opt.Network(module, tiny.PREPROCESSING).export()
    assert {layer.precision for layer in CompiledModel(graph).layers()} == {"INT8"}


def test_attaching_names_what_is_missing(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(InputError, match="`teacher`"):
        Recipe.load("- !DistillationModifier {}\n").attach(model, optimizer, 1)
    with pytest.raises(InputError, match="`calibration`"):
        Recipe.load("- !QuantizationModifier {start_epoch: 9}\n").attach(model, optimizer, 1)
