import numpy as np
import pytest
import timm
import torch
from torch import nn

import otx_opt
from otx_opt import BudgetNotMet, InputError, Network, OptimizationMethod
from otx_opt.deploy.runtime import CompiledModel
from otx_opt.modifiers.pruning.blocks import find_blocks, remove_blocks
from otx_opt.modifiers.pruning.groups import find_groups, remove_channels
from otx_opt.modifiers.pruning.importance import Ranking, rank_channels
from otx_opt.modifiers.pruning.planning import LatencyModel, make_plans
from otx_opt.modifiers.pruning.refit import refit
from tests import tiny

SEARCH = "recipe.stages.search.modifiers.pruning_search"
QUICK = tiny.OPTIONS | {f"{SEARCH}.most_images": 48, f"{SEARCH}.distillation_epochs": 1}


def images(count, seed=0):
    return torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))


class Tangle(nn.Module):
    """Every kind of coupling in one model."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = tiny.unit(3, 16, 4), tiny.unit(16, 16), tiny.unit(16, 24)
        self.depthwise = tiny.unit(40, 40, groups=40)
        self.squeeze, self.excite = nn.Conv2d(40, 8, 1), nn.Conv2d(8, 40, 1)
        self.halved, self.grouped_input = tiny.unit(40, 32), tiny.unit(16, 16)
        self.grouped, self.shared_input, self.shared = tiny.unit(16, 16, groups=4), tiny.unit(16, 16), tiny.unit(16, 16)
        self.last, self.head = tiny.unit(16, 8, 4), nn.Linear(32, 3)

    def forward(self, x):
        x = self.stem(x)
        x = self.depthwise(torch.cat([self.left(x), self.right(x)], 1))
        x = x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        first, second = self.halved(x).chunk(2, 1)
        x = self.shared_input(self.grouped(self.grouped_input(first * second)))
        return self.head(self.last(self.shared(self.shared(x))).flatten(1))


@pytest.mark.parametrize(
    ("build", "prunable", "skipped"),
    [
        (
            Tangle,
            {"stem.0", "squeeze", "last.0"},
            {"halved.0": "split", "grouped_input.0": "grouped", "shared.0": "more than once"},
        ),
        (tiny.convnet, {"1.first.0", "2.first.0", "3.0"}, {}),
        (lambda: timm.create_model("test_efficientnet"), {"conv_head"}, {}),
        (lambda: timm.create_model("test_vit", img_size=32, depth=1), {"blocks.0.mlp.fc1"}, {"blocks.0.attn.qkv": ""}),
    ],
)
def test_cut_channels_equal_ignored_channels_and_reload(build, prunable, skipped):
    torch.manual_seed(0)
    network = Network(build().eval(), tiny.PREPROCESSING)
    groups, reasons = find_groups(network)
    assert prunable <= {group.name for group in groups}
    assert all(reason in reasons[name] for name, reason in skipped.items())

    removed = {group.name: torch.randperm(group.size)[: group.size // 3] for group in groups}
    cut = network.cloned("cut")
    remove_channels(cut, groups, removed)
    for group in groups:
        for reader in group.readers:
            network.module.get_submodule(reader.layer).weight.data[:, reader.channels[removed[group.name]]] = 0
    batch = images(1).numpy()
    np.testing.assert_allclose(CompiledModel(cut.export())(batch), network.run(batch), atol=1e-4)
    assert sum(map(torch.numel, cut.module.parameters())) < sum(map(torch.numel, network.module.parameters()))

    rebuilt = build().eval()
    cut.edits.replay(rebuilt, cut.module.state_dict())
    rebuilt.load_state_dict(cut.module.state_dict())
    np.testing.assert_allclose(rebuilt(torch.from_numpy(batch)).detach(), cut.run(batch), atol=1e-5)


def test_concatenated_channels_are_prunable():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = tiny.unit(3, 16), tiny.unit(3, 24), nn.Conv2d(40, 3, 32)

        def forward(self, x):
            return self.head(torch.cat([self.left(x), self.right(x)], 1)).flatten(1)

    groups, _ = find_groups(Network(Joined().eval(), tiny.PREPROCESSING))
    assert [group.readers[0].channels.flatten().tolist() for group in groups] == [[*range(16)], [*range(16, 40)]]


def test_only_residual_blocks_are_removable():
    network = Network(tiny.convnet().eval(), tiny.PREPROCESSING)
    assert find_blocks(network, find_groups(network)[0]) == {"1": ["1.first.0"], "2": ["2.first.0"]}
    remove_blocks(network, ["2"])
    assert len(CompiledModel(network.export()).layers()) == 5


def with_twin_channels():
    """Half of one layer's channels are scaled copies of the other half, so pruning them can cost nothing."""
    torch.manual_seed(0)
    module = tiny.convnet().eval()
    weight = module[1].first[0].weight.data
    weight[32:] = 2 * weight[:32]
    return Network(module, tiny.PREPROCESSING)


def ranked(network, groups, importance):
    def batches(part):
        return images(32, part).split(8)

    return rank_channels(network.module, groups, importance, nn.functional.mse_loss, batches)


def test_activations_find_redundant_channels_and_least_squares_makes_up_for_them():
    network = with_twin_channels()
    groups, _ = find_groups(network)
    ranking = ranked(network, groups, "activations")["1.first.0"]
    assert len(set((ranking.order[:32] % 32).tolist())) == 32
    assert ranking.harm[32] < 0.05 * ranking.harm[16]

    cut, unseen = network.cloned("cut"), images(8, 9).numpy()
    kept = remove_channels(cut, groups, {"1.first.0": ranking.order[32:]})
    before = np.abs(cut.run(unseen) - network.run(unseen)).max()
    refit(cut.module, network.module, kept, images(48, 3).split(8), lambda *_: None)
    assert np.abs(cut.run(unseen) - network.run(unseen)).max() < before / 10


@pytest.mark.parametrize("importance", ["l1", "l2", "geometric_median"])
def test_weight_importances_keep_the_large_filters(importance):
    network = with_twin_channels()
    assert ranked(network, find_groups(network)[0], importance)["1.first.0"].order[:32].min() >= 32


def test_plans_take_aligned_channels_from_the_slow_layer_first():
    network = Network(tiny.convnet().eval(), tiny.PREPROCESSING)
    groups = [group for group in find_groups(network)[0] if "first" in group.name]
    rankings = {group.name: Ranking(torch.arange(64), np.linspace(1, 0, 65)) for group in groups}
    times = [(["__module.1.first.0/x"], 1.0), (["__module.2.first.0/x"], 5.0), (["other"], 2.0)]
    plans = make_plans(groups, rankings, {}, LatencyModel(network.module, groups, times), alignment=16)
    assert plans[1].widths == {"2.first.0": 48}
    assert plans[-1].widths == {"1.first.0": 16, "2.first.0": 16}
    assert 2 < plans[-1].speedup < 8 / 3.5


@pytest.fixture(scope="module")
def fastest(tmp_path_factory, data, weights):
    out = tmp_path_factory.mktemp("fastest") / "model"
    steps = []

    def stop_once(name, *_):
        if name.startswith("Scoring size") and "pruned" in name and "stopped" not in steps:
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


def test_fastest_beats_plain_int8_and_takes_raw_images(fastest, data):
    report = fastest.report
    assert report.candidates[0].name == "int8"
    assert report.optimized.size_bytes < report.candidates[0].size_bytes
    assert {OptimizationMethod.QUANTIZATION, OptimizationMethod.INPUT_RESOLUTION} < set(fastest.optimization_methods)
    assert report.lineage()[0].name == "int8"
    assert otx_opt.evaluate(fastest.folder, data)["score"] == report.optimized.score >= report.baseline.score - 3


def test_pruned_then_quantized_entity_reloads_in_a_new_process(fastest, model):
    code = """
import sys, torch, otx_opt
from tests import tiny
module = otx_opt.load_module(sys.argv[1], tiny.convnet())
module(torch.zeros(2, 3, 16, 16)).sum().backward()
print(sum(map(torch.numel, module.parameters())))
"""
    assert int(tiny.python(code, fastest.folder)) < sum(map(torch.numel, model.parameters()))


def test_any_kept_candidate_becomes_an_entity(fastest, data, tmp_path):
    kept = [each for each in fastest.report.candidates if each.kept]
    assert kept
    for each in kept:
        picked = otx_opt.pick(fastest.folder, each.name, max_drop=100, out=tmp_path / each.name)
        assert otx_opt.evaluate(picked.folder, data)["score"] == picked.report.optimized.score == each.score
        assert otx_opt.load_module(picked, tiny.convnet())(images(1)).shape == (1, 3)
    with pytest.raises(BudgetNotMet, match="--max-drop"):
        otx_opt.pick(fastest, kept[0].name, max_drop=0)
    with pytest.raises(InputError, match="Unknown kept candidate"):
        otx_opt.pick(fastest, "other")


def test_fp32_pruning_to_a_latency_target_distils_the_best(model, data, optimized):
    target = {"job.latency_target_ms": optimized.report.baseline.latency_ms / 1.5}
    switches = {"nncf_optimization": {"enable_quantization": False, "enable_pruning": True}}
    entity = otx_opt.optimize(model, data, options=QUICK | target | switches)
    assert entity.precision == [otx_opt.ModelPrecision.FP32]
    assert entity.optimization_methods == [OptimizationMethod.FILTER_PRUNING]
    assert entity.report.optimized.latency_ms <= target["job.latency_target_ms"]
    assert entity.report.candidates[-1].name.endswith("-distilled")


def test_nothing_to_prune_gives_plain_int8_and_says_so(model, data):
    options = QUICK | {f"{SEARCH}.alignment": 128, "job.objective": "throughput"}
    entity = otx_opt.optimize(model, data, preset="nncf_quantization_pruning", options=options)
    assert entity.optimization_methods == [OptimizationMethod.QUANTIZATION]
    assert any("no channels whose removal" in note for note in entity.report.notes)
