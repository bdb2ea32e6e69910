import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from otx_opt import Network
from otx_opt.modifiers.pruning.blocks import find_blocks, remove_blocks
from otx_opt.modifiers.pruning.factoring import RankStudy, factor_layers, find_factorable
from otx_opt.modifiers.pruning.groups import find_groups, remove_channels
from otx_opt.modifiers.pruning.importance import ChannelStudy
from otx_opt.modifiers.pruning.least_squares import Regression
from otx_opt.modifiers.pruning.planning import LatencyModel, make_plans
from otx_opt.modifiers.pruning.refit import Refit
from otx_opt.modifiers.pruning.sensitivity import observe
from otx_opt.modifiers.pruning.shrinking import steady_profile
from otx_opt.network.storage import load_state, network_state
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO, CompiledModel, layer_name
from tests.support import tiny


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
        (lambda: timm.create_model("test_vit", img_size=32, depth=1), {"blocks.0.mlp.fc1", "blocks.0.attn"}, {}),
    ],
)
def test_cut_channels_equal_ignored_channels_and_reload(build, prunable, skipped):
    torch.manual_seed(0)
    network = Network(build().eval(), tiny.PREPROCESSING)
    groups, reasons = find_groups(network)
    assert prunable <= {group.name for group in groups}
    assert all(reason in reasons[name] for name, reason in skipped.items())

    units = {each.name: torch.arange(each.size).view(-1, each.unit) for each in groups}
    removed = {name: own[torch.randperm(len(own))[: max(len(own) // 3, 1)]].flatten() for name, own in units.items()}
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


def hub_vit(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    module = kind(kind.config_class(image_size=32, patch_size=4, **sizes))
    module.register_forward_hook(lambda *call: call[-1].logits)
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.models.VisionTransformer(32, 4, embed_dim=16, depth=1, num_heads=2),
        lambda: timm.models.SwinTransformer(32, 1, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4),
        lambda: hub_vit(transformers.ViTForImageClassification),
        lambda: hub_vit(transformers.DeiTForImageClassification),
        lambda: torchvision.models.VisionTransformer(32, 4, 1, 2, 16, 32),
    ],
)
def test_a_transformer_is_made_to_take_a_smaller_input_and_reloads(build):
    network = Network(build().eval(), tiny.PREPROCESSING)
    for parameter in network.module.parameters():
        nn.init.normal_(parameter, std=0.2)
    for side in (24, 16):
        network.preprocessing = network.preprocessing.model_copy(update={"input_size": (side, side)})
        assert network.adapt_to_input_size()
    load_state(fresh := build().eval(), network_state(network))
    small = network.example_input(2)
    torch.testing.assert_close(fresh(small), network.module(small), rtol=0, atol=0)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_attention_heads_go_whole_and_the_model_reloads(library):
    def build():
        if library == "timm":
            return timm.create_model("test_vit", img_size=32, patch_size=8, depth=1, num_heads=4).eval()
        config = transformers.ViTConfig(
            image_size=32,
            patch_size=8,
            hidden_size=64,
            num_hidden_layers=1,
            num_attention_heads=4,
            intermediate_size=32,
        )
        return tiny.load(transformers.ViTForImageClassification(config)).module

    network = Network(build(), tiny.PREPROCESSING)
    groups, skipped = find_groups(network)
    (heads,) = (group for group in groups if group.unit > 1)
    assert (heads.size, heads.unit) == (64, 16)
    assert not skipped.keys() & {member.layer for member in heads.members if not member.reads}
    order = studied(network, ChannelStudy(network.module, groups, "activations")).orders[heads.name]
    assert all(len(set((head // 16).tolist())) == 1 for head in order.view(4, 16))
    remove_channels(network, groups, {heads.name: order[32:]})
    assert network.module.get_submodule(heads.readers[0].layer).in_features == 32
    load_state(fresh := build(), network_state(network))
    torch.testing.assert_close(fresh(network.example_input()), network.module(network.example_input()))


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


def studied(network, study, groups=None):
    layers = [name for name, layer in network.module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    layers = {reader.layer for group in groups for reader in group.readers} if groups else layers

    def seen_in(part):
        return observe(network.module, layers, nn.functional.mse_loss, images(32, part).split(8))

    for seen in seen_in(0):
        study.learn(seen)
    study.decide()
    for seen in seen_in(1):
        study.measure(seen)
    return study


def refit(cut, network, kept, verticals):
    Refit(cut.module, network.module, kept, verticals).run(iter(images(64, 3).split(8)), lambda *_: None)


def error(cut, network):
    unseen = images(8, 9).numpy()
    return np.abs(cut.run(unseen) - network.run(unseen)).max()


def test_activations_find_redundant_channels_and_least_squares_makes_up_for_them():
    network = with_twin_channels()
    groups, _ = find_groups(network)
    study = studied(network, ChannelStudy(network.module, groups, "activations"))
    order, harm = study.orders["1.first.0"], study.harms()["1.first.0"]
    assert len(set((order[:32] % 32).tolist())) == 32
    assert harm[32] < 0.05 * harm[16]

    cut = network.cloned("cut")
    kept = remove_channels(cut, groups, {"1.first.0": order[32:]})
    before = error(cut, network)
    refit(cut, network, kept, {})
    assert error(cut, network) < before / 10


@pytest.mark.parametrize("importance", ["l1", "l2", "geometric_median"])
def test_weight_importances_keep_the_large_filters(importance):
    network = with_twin_channels()
    study = studied(network, ChannelStudy(network.module, find_groups(network)[0], importance))
    assert study.orders["1.first.0"][:32].min() >= 32


@pytest.mark.parametrize(("noise", "share_left"), [(0, 0.02), (30, 0.95)])
def test_the_ridge_follows_how_much_the_rows_say(noise, share_left):
    """At this noise, a plain fit would end further from the truth than the prior is."""
    torch.manual_seed(0)
    truth, prior = torch.randn(2, 40, 8)
    fit = Regression(40, 8, constant=True)
    for inputs in torch.randn(24, 8, 40):
        fit.add(inputs, inputs @ truth + 3 + noise * torch.randn(8, 8))
    weights, _ = fit.solve(prior)
    assert (weights - truth).norm() < share_left * (prior - truth).norm()


@pytest.mark.parametrize(
    "geometry", [{"padding": 1}, {"stride": 2, "padding": (0, 1), "bias": False}, {"dilation": (2, 1), "padding": 2}]
)
def test_a_layer_of_low_rank_is_found_factored_without_loss_and_reloaded(geometry):
    def build():
        layers = [nn.Conv2d(3, 24, 1), nn.ReLU(), nn.Conv2d(24, 32, (3, 5), **geometry), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)).eval()

    torch.manual_seed(0)
    network = Network(build(), tiny.PREPROCESSING)
    network.module[2].weight.data = torch.einsum("rch,orw->ochw", torch.randn(6, 24, 3), torch.randn(32, 6, 5)) / 30
    assert find_factorable(network) == ["2"]
    study = studied(network, RankStudy(network.module, ["2"]))
    assert study.harms()["2"][6] < 1e-4 * study.harms()["2"][3]

    cut = network.cloned("cut")
    factor_layers(cut, network.module, {"2": 6}, study.moments, {})
    assert cut.module[2].vertical.weight.shape == (6, 24, 3, 1)
    assert error(cut, network) < 1e-3
    rebuilt = build()
    load_state(rebuilt, network_state(cut))
    batch = images(1).numpy()
    np.testing.assert_allclose(
        CompiledModel(Network(rebuilt, tiny.PREPROCESSING).export())(batch), cut.run(batch), atol=1e-4
    )


def test_pruning_factoring_and_block_removal_combine_and_are_repaired():
    network = with_twin_channels()
    groups, _ = find_groups(network)
    orders = studied(network, ChannelStudy(network.module, groups, "activations")).orders
    moments = studied(network, RankStudy(network.module, find_factorable(network))).moments
    cut = network.cloned("cut")
    kept = remove_channels(cut, groups, {name: order[48:] for name, order in orders.items()})
    remove_blocks(cut, ["2"])
    verticals = factor_layers(cut, network.module, {"1.first.0": 64, "1.second.0": 64, "3.0": 64}, moments, kept)
    before = error(cut, network)
    refit(cut, network, kept, verticals)
    assert error(cut, network) < before / 3

    remove_blocks(cut, ["1"])  # as a later job on the result may
    rebuilt = tiny.convnet()
    load_state(rebuilt, network_state(cut))
    assert error(Network(rebuilt, tiny.PREPROCESSING), cut) < 1e-5


class Looped(nn.Module):
    """A layer that runs before and after another, attention with packed weights, and a flatten by `view`."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.shared, self.between = (
            tiny.unit(3, 32, 8),
            tiny.unit(32, 8),
            tiny.unit(8, 8),
            tiny.unit(8, 8),
        )
        self.attention, self.head = nn.MultiheadAttention(128, 2), nn.Linear(128, 3)

    def forward(self, x):
        x = self.shared(self.between(self.shared(self.wide(self.stem(x))))).view(1, x.size(0), -1)
        return self.head(x + self.attention(x, x, x)[0])[0]


@pytest.mark.parametrize(
    "build",
    [
        Looped,
        Tangle,
        lambda: timm.create_model("test_efficientnet"),
        lambda: timm.create_model(
            "beit_base_patch16_224", img_size=32, patch_size=8, embed_dim=24, depth=2, init_values=1
        ),
        lambda: timm.create_model(
            "swinv2_tiny_window8_256", img_size=32, window_size=4, embed_dim=12, depths=(2,), num_heads=(2,)
        ),
    ],
)
def test_unusual_models_are_studied_and_repaired(build):
    torch.manual_seed(0)
    network = Network(build().eval(), tiny.PREPROCESSING)
    for name, parameter in network.module.named_parameters():
        if name.endswith(("v_bias", "norm1.weight", "norm2.weight")):  # these start at zero, which would hide errors
            parameter.data.normal_()
    network.use_fast_layout()
    groups, _ = find_groups(network)
    orders = studied(network, ChannelStudy(network.module, groups, "activations"), groups).orders
    cut = network.cloned("cut")
    kept = remove_channels(cut, groups, {name: order[len(order) * 3 // 4 :] for name, order in orders.items()})
    before = error(cut, network)
    refit(cut, network, kept, {})
    assert error(cut, network) < max(before, 1e-5)


def test_layers_whose_weights_the_model_reads_are_not_factored():
    class Peeking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 3, 32)

        def forward(self, x):
            return self.layer(x.to(self.layer.weight.dtype)).flatten(1)

    assert find_factorable(Network(Peeking(), tiny.PREPROCESSING)) == []


def test_layers_with_dead_channels_are_factored():
    torch.manual_seed(0)
    for _ in range(20):
        module = tiny.unit(128, 32).eval()
        module[0].weight.data[:, torch.rand(128) < 0.6] *= 1e-40  # as weight decay leaves many of DenseNet's
        cut = Network(module, tiny.PREPROCESSING).cloned("cut")
        factor_layers(cut, module, {"0": 20}, {"0": (torch.eye(384), torch.eye(96))}, {})
        assert all(each.isfinite().all() for each in cut.module.parameters())


def test_exported_layers_keep_their_names_beside_dead_filters_and_lone_norms():
    module = nn.Sequential(tiny.unit(3, 32), tiny.unit(32, 32), tiny.unit(32, 32), nn.BatchNorm2d(32))
    module[2][0].weight.data[:16] *= 1e-25
    nn.init.uniform_(module[3].weight, 1, 2)
    nn.init.uniform_(module[3].bias, 1, 2)
    nodes = Network(module.eval(), tiny.PREPROCESSING).export().get_ordered_ops()
    names = [node.get_friendly_name() for node in nodes if node.get_type_name() in ("Convolution", "Multiply")]
    assert [layer_name([name]) for name in names] == ["0.0", "1.0", "2.0", "3"]


def test_every_convolution_has_a_time_in_the_profile(real_timer):
    network = Network(tiny.convnet().eval(), tiny.PREPROCESSING)
    times = steady_profile(Deployment(OPENVINO, network.export()))
    assert all(times[call.name] > 0 for call in network.calls(nn.Conv2d))


def plans_for(rank_harms):
    network = Network(tiny.convnet().eval(), tiny.PREPROCESSING)
    groups = [group for group in find_groups(network)[0] if "first" in group.name]
    times = {"1.first.0": 1.0, "2.first.0": 5.0, "other": 2.0}
    latency = LatencyModel(network.module, groups, list(rank_harms), times)
    return make_plans({group.name: np.linspace(1, 0, 65) for group in groups}, rank_harms, {}, latency, alignment=16)


def test_plans_take_aligned_channels_from_the_slow_layer_first():
    plans = plans_for({})
    assert plans[1].widths == {"2.first.0": 48}
    assert plans[-1].widths == {"1.first.0": 16, "2.first.0": 16}
    assert 2 < plans[-1].speedup < 8 / 3.5


@pytest.mark.parametrize(("harm", "factored"), [(0.01, True), (100, False)])
def test_plans_factor_a_layer_only_where_that_does_less_harm(harm, factored):
    first = plans_for({"2.first.0": np.linspace(harm, 0, 98)})[1]
    assert (bool(first.ranks), bool(first.widths)) == (factored, not factored)
