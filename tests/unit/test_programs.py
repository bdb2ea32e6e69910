"""A graph that became a module computes what the graph does, also for batches and other sizes."""

import numpy as np
import onnx
import openvino as ov
import pytest
import timm
import torch
import torchvision
from onnx import helper
from torch import nn

import otx_opt
from otx_opt import InputError, ModelTemplate, TaskEnvironment
from otx_opt.modifiers.pruning.groups import find_groups
from otx_opt.network.storage import network_state, restore_module
from otx_opt_tasks.generic import GenericTask
from tests.support import shapes, tiny

TASK, SIDE = GenericTask(TaskEnvironment()), 64


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = tiny.unit(3, 8, 2), function

    def forward(self, images):
        return self.function(self.layer(images))


def attention(maps):
    rows = maps.flatten(2).unflatten(1, (2, 4))
    return (rows @ (rows.transpose(2, 3) @ rows).softmax(-1)).reshape(maps.shape)


OF_ANY_SIZE = {
    "residual": tiny.convnet,
    "segmenter": shapes.segmenter,
    "same padding": lambda: timm.create_model("tf_mobilenetv3_small_minimal_100"),
    "squeeze and excite": lambda: timm.create_model("test_efficientnet"),
    "layer norm": lambda: timm.create_model("test_convnext"),
    "group norm": lambda: timm.create_model("test_efficientnet_gn"),
    "shuffle": torchvision.models.shufflenet_v2_x0_5,
    "rounding pools": torchvision.models.squeezenet1_1,
    "norm first": lambda: torchvision.models.DenseNet(8, (2, 2), 16),
    "transposed": lambda: nn.Sequential(
        tiny.unit(3, 8, 2), nn.PReLU(8), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.Mish()
    ),
    "pixel shuffle": lambda: nn.Sequential(nn.ReflectionPad2d(1), tiny.unit(3, 8), nn.LeakyReLU(), nn.PixelShuffle(2)),
    "attention": lambda: Function(attention),
    "slices": lambda: Function(lambda maps: torch.cat([maps[..., ::2, 1::2], maps[:, [0, 3]][..., 1::2, ::2]], 1)),
    "stack": lambda: Function(lambda maps: torch.stack([maps, maps.tanh()]).sum(0)),
    "two outputs": lambda: Function(lambda maps: (nn.functional.normalize(maps.mean((2, 3))), maps.amax(1))),
}
OF_ONE_SIZE = {"transformer": lambda: timm.create_model("test_vit", img_size=SIDE)}


def exported(module, path):
    torch.onnx.export(module.eval(), (torch.zeros(1, 3, SIDE, SIDE),), path, dynamo=False)
    return path


@pytest.mark.parametrize("name", [*OF_ANY_SIZE, *OF_ONE_SIZE])
def test_a_file_for_one_image_takes_batches_and_other_sizes(name, tmp_path):
    torch.manual_seed(0)
    module = (OF_ANY_SIZE | OF_ONE_SIZE)[name]()
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1), nn.init.normal_(norm.bias, 0, 0.1)
    network = TASK.load_network(ModelTemplate(exported(module, tmp_path / "m.onnx")))
    assert network.is_editable, network.key_notes
    images = torch.randn(3, 3, *((96, 32) if name in OF_ANY_SIZE else (SIDE, SIDE)))
    rebuilt = restore_module(network_state(network), TASK, None, quantizers=False)
    torch.testing.assert_close(rebuilt(images), module(images), atol=1e-3, rtol=1e-3)


def test_an_ir_in_16_bits_has_the_channel_groups_of_its_module(tmp_path):
    source = otx_opt.Network(tiny.convnet(), tiny.PREPROCESSING)
    ov.save_model(source.export(), tmp_path / "m.xml")
    network = TASK.load_network(ModelTemplate(tmp_path / "m.xml"))
    assert [each.size for each in find_groups(network)[0]] == [each.size for each in find_groups(source)[0]]


def test_an_operation_without_a_pytorch_form_is_named(tmp_path):
    network = TASK.load_network(ModelTemplate(exported(Function(lambda maps: maps.cumsum(3)), tmp_path / "m.onnx")))
    assert not network.is_editable
    assert "operation CumSum" in network.key_notes[0]


def test_an_operation_that_openvino_lacks_is_named(tmp_path):
    ports = [[helper.make_tensor_value_info(name, 1, [1, 3, 8, 8])] for name in ("x", "y")]
    graph = helper.make_graph([helper.make_node("DeformAll", ["x"], ["y"], domain="mine")], "g", *ports)
    versions = [helper.make_opsetid("", 18), helper.make_opsetid("mine", 1)]
    onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=9), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"does not know: mine.DeformAll"):
        TASK.load_network(ModelTemplate(tmp_path / "m.onnx"))


def test_an_operation_that_the_cpu_cannot_run_is_named(tmp_path):
    image = ov.opset13.parameter([1, 3, 8, 8], np.float32)
    of_unknown_rank = ov.opset15.squeeze(ov.opset13.non_zero(image), name="odd")
    count = ov.opset13.reduce_sum(ov.opset13.reshape(of_unknown_rank, [1, -1], False), [1], True)
    ov.save_model(ov.Model([count], [image]), tmp_path / "m.xml")
    with pytest.raises(InputError, match=r"cannot compile .* Squeeze \(odd\)"):
        TASK.load_network(ModelTemplate(tmp_path / "m.xml"))


def test_a_stored_program_runs_only_known_operations():
    program = {"steps": [{"name": "a", "operation": "eval", "inputs": ["image"]}], "outputs": ["a"]}
    with pytest.raises(InputError, match="operation 'eval'"):
        TASK.rebuild_module({"source": "file", "program": program}, None)
