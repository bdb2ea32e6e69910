"""Once the plugin is installed: pytest test_logicnets.py"""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import otx_opt

QUANTIZE = """\
[passes.quantize]
by = "name"
[passes.quantize._2.config]
name = "integer"
data_in_width = 3
data_in_frac_width = 1
[passes.quantize._3.config]
name = "integer"
weight_width = 4
"""
FUSE = """\
[passes.logicnets_fusion]
layer = "_3"
additional_layers_inputs = ["_2"]
additional_layers_outputs = ["_4"]
"""


def build():
    """It tells which of three channels is brightest. Each neuron reads two."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.ReLU(), nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[3].weight.data, model[3].bias.data = torch.eye(3) - 0.5 * torch.eye(3).roll(1, 0), torch.zeros(3)
    return model.eval()


def images_and_labels(seed):
    images = torch.randn(90, 3, 1, 1, generator=torch.Generator().manual_seed(seed)).expand(-1, -1, 4, 4)
    return images.contiguous(), images[:, :, 0, 0].argmax(1)


def transform(passes):
    data = {"train": TensorDataset(*images_and_labels(0)), "val": TensorDataset(*images_and_labels(1))}
    return otx_opt.transform(build(), data, passes)


def test_tables_give_identical_outputs():
    plain, fused = transform(QUANTIZE), transform(QUANTIZE + FUSE)
    images, _ = images_and_labels(2)
    assert torch.equal(*(otx_opt.load_module(each, build())(images) for each in (plain, fused)))
    assert fused.report.optimized.score == plain.report.optimized.score
    assert [b"[nodes._3." in each.get_data("node_meta_param.toml") for each in (plain, fused)] == [True, False]


@pytest.mark.parametrize(
    ("passes", "message"),
    [(QUANTIZE + FUSE + "max_table_entries = 63", "2 inputs of 8 levels"), (FUSE, "needs an integer format")],
)
def test_refusals(passes, message):
    with pytest.raises(otx_opt.InputError, match=message):
        transform(passes)
