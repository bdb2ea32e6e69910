"""Weights as training scripts save them."""

import argparse
import collections
import datetime
import os
import pathlib

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

import otx_opt
from otx_opt import InputError
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.generic.task import GenericTask
from tests.support import tiny
from tests.support.tiny import load

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class AttributeDict(dict):
    pass


class Loud:
    """Loading it for real would leave a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def other():
    return tiny.convnet().state_dict()


def loaded_from(content, folder, spec=tiny.SPEC, **options):
    torch.save(content, folder / "w.pth", **options)
    return load(spec, folder / "w.pth")


def assert_same(network, module):
    with torch.no_grad():
        torch.testing.assert_close(network.module(IMAGES), module.eval()(IMAGES))


@pytest.mark.parametrize(
    "value",
    [
        argparse.Namespace(rate=0.1, folder=pathlib.Path("runs"), sizes=[1, 2]),
        {"best": np.float64(0.9), "counts": np.arange(4), "state": np.random.RandomState(0).get_state()},
        AttributeDict(depth=AttributeDict(of=3)),
        collections.defaultdict(list, losses=[1.0]),
        (collections.deque([1, 2]), datetime.datetime(2020, 1, 1), {pathlib.Path("a"): range(3)}),
    ],
)
def test_harmless_values_beside_the_weights(tmp_path, value):
    module = tiny.convnet()
    assert_same(loaded_from({"state_dict": module.state_dict(), "args": value}, tmp_path), module)


def test_a_file_from_before_zip_archives(tmp_path):
    module = tiny.convnet()
    content = {"model": module.state_dict(), "args": argparse.Namespace(best=np.float32(1))}
    assert_same(loaded_from(content, tmp_path, _use_new_zipfile_serialization=False), module)


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    loaded_from({"model": other(), "trap": Loud(tmp_path / "ran")}, tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="could run code"):
        loaded_from({"model": other(), "trap": os.getcwd}, tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        lambda module: module,
        lambda module: {"model": nn.DataParallel(module), "epoch": 1},
        lambda module: {"my_net": module.state_dict(), "best": torch.ones(1), "optimizer": {"state": {0: other()}}},
        lambda module: {"params": other(), "params_ema": module.state_dict()},
        lambda module: {"ema": {"shadow": module.state_dict(), "decay": 0.9}},
        lambda module: torch.optim.swa_utils.AveragedModel(module).state_dict(),
        lambda module: {"state_dict": prefixed(other(), "net.") | prefixed(module.state_dict(), "net_ema.module.")},
        lambda module: {
            key.replace("1.first.", "1._orig_mod.first.module."): each for key, each in module.state_dict().items()
        },
        lambda module: (
            module.state_dict() | dict.fromkeys(["total_ops", "0.1.total_params", "loss_fn.weight"], torch.ones(1))
        ),
    ],
)
def test_weights_are_found_wherever_they_stand(tmp_path, saved):
    assert_same(loaded_from(saved(module := tiny.convnet()), tmp_path), module)


def test_two_models_under_unknown_keys_are_named(tmp_path):
    with pytest.raises(InputError, match="several models, under student, teacher"):
        loaded_from({"student": other(), "teacher": other()}, tmp_path)


def test_weights_of_the_model_inside_a_wrapper(tmp_path):
    module = tiny.convnet()
    assert_same(
        loaded_from(module.state_dict(), tmp_path, nn.Sequential(collections.OrderedDict(net=tiny.convnet()))), module
    )


@pytest.mark.parametrize(
    "change",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.weight_norm, parametrizations.weight_norm],
)
def test_weights_that_were_saved_as_two_tensors(tmp_path, change):
    change((module := tiny.convnet())[3][0])
    assert_same(loaded_from(module.state_dict(), tmp_path), module)


@pytest.mark.parametrize(
    ("name", "place", "head"),
    [
        ("resnet18", "fc", nn.Sequential(nn.Dropout(), nn.Linear(512, 4))),
        ("mobilenet_v2", "classifier", nn.Linear(1280, 4)),
        ("mnasnet0_5", "classifier.1", nn.Linear(1280, 4)),
    ],
)
def test_a_replaced_head(tmp_path, name, place, head):
    (module := torchvision.models.get_model(name)).set_submodule(place, head)
    assert_same(loaded_from(module.state_dict(), tmp_path, f"torchvision:{name}"), module)


def test_a_head_of_several_layers_needs_its_code(tmp_path):
    module = torchvision.models.resnet18()
    module.fc = nn.Sequential(nn.Linear(512, 8), nn.Tanh(), nn.Linear(8, 2))
    with pytest.raises(InputError, match=r"layer was probably replaced.*python:"):
        loaded_from(module.state_dict(), tmp_path, "torchvision:resnet18")


@pytest.mark.parametrize("side", [224, 518])
def test_a_vision_transformer_takes_the_size_of_its_weights(side):
    with torch.device("meta"):
        state = torchvision.models.vit_h_14(image_size=side, num_classes=3).state_dict()
        network = ClassificationTask.loader().families["torchvision"].fitting("vit_h_14", state, "")
        assert network.module(torch.zeros(network.preprocessing.input_shape)).shape == (1, 3)
    assert network.preprocessing.input_size == (side, side)


def test_the_architecture_that_weights_fit_is_suggested(tmp_path, data):
    torch.save(timm.create_model("resnet18", num_classes=3).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"They fit timm:resnet18 and torchvision:resnet18\.$"):
        otx_opt.optimize("timm:test_resnet", data, weights=tmp_path / "w.pth")


def test_both_heads_of_a_distilled_model_follow_the_weights(tmp_path):
    torch.save(timm.create_model("levit_384_s8", num_classes=4).state_dict(), tmp_path / "w.pth")
    module = load("timm:levit_384_s8", tmp_path / "w.pth").module
    assert [each.linear.out_features for each in (module.head, module.head_dist)] == [4, 4]


def test_an_encoder_is_sent_to_the_generic_task(tmp_path):
    template = otx_opt.ModelTemplate("timm:qwen3_vit_88m_enc", weights=tmp_path / "w.pth")
    torch.save(saved := timm.create_model("qwen3_vit_88m_enc").state_dict(), template.weights)
    with pytest.raises(InputError, match="encoder that takes no classes"):
        load(template.model, template.weights)
    loaded = GenericTask(otx_opt.TaskEnvironment()).load_network(template).module.state_dict()
    assert all(torch.equal(*pair) for pair in zip(saved.values(), loaded.values(), strict=True))
