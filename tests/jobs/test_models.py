import numpy as np
import openvino as ov
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers

import otx_opt
from otx_opt import InputError, TaskEnvironment
from otx_opt.data.transform import normalize, to_pixels
from otx_opt.network.storage import network_state, restore_module
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt_tasks.classification import ClassificationTask
from tests.support import tiny
from tests.support.tiny import load

TASK = ClassificationTask(TaskEnvironment())
IMAGE = tiny.picture(0, np.random.default_rng(0))


def assert_reproduces(network, expected):
    """Also after export, and after a rebuild from what an entity stores."""
    batch = normalize(to_pixels(IMAGE, network.preprocessing), network.preprocessing)[None]
    rebuilt = restore_module(network_state(network), TASK, None, quantizers=False)
    for outputs in (network.run(batch), CompiledModel(network.export())(batch), rebuilt(torch.tensor(batch)).detach()):
        np.testing.assert_allclose(outputs, expected.detach(), atol=1e-4)


def test_timm_head_follows_the_weights(tmp_path):
    source = timm.create_model("test_resnet.r160_in1k", num_classes=7).eval()
    safetensors.torch.save_file(source.state_dict(), tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source))
    assert_reproduces(load("timm:test_resnet.r160_in1k", tmp_path / "w.safetensors"), source(transform(IMAGE)[None]))


def test_torchvision_with_a_convolution_for_a_head(tmp_path):
    source = torchvision.models.squeezenet1_1(num_classes=4).eval()
    torch.save(source.state_dict(), tmp_path / "w.pt")
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert_reproduces(load("torchvision:squeezenet1_1", tmp_path / "w.pt"), source(transform(IMAGE)[None]))


@pytest.mark.parametrize("own_weights", [False, True])
def test_hugging_face(tmp_path, own_weights):
    def saved(folder, **labels):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes, **labels))
        model.save_pretrained(folder)
        return model.eval()

    source = saved(tmp_path / "hub", id2label={0: "cat", 1: "dog"})
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path / "hub")
    if own_weights:
        source = saved(tmp_path / "tuned", num_labels=5)
    network = load(f"hf:{tmp_path / 'hub'}", tmp_path / "tuned/model.safetensors" if own_weights else None)
    assert own_weights or network.label_schema.names == ["cat", "dog"]
    assert_reproduces(network, source(**processor(IMAGE, return_tensors="pt")).logits)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": {f"module.{key}": value for key, value in state.items()}, "epoch": 3},
        lambda state: {"model": {"state_dict": {f"_orig_mod.{key}": value for key, value in state.items()}}},
        lambda state: {
            "pytorch-lightning_version": "2.5",
            "state_dict": {f"net.{key}": value for key, value in state.items()} | {"loss.weight": torch.ones(3)},
        },
    ],
)
def test_checkpoint_nesting_and_prefixes(tmp_path, wrap):
    state = tiny.convnet(classes=6).state_dict()
    torch.save(wrap(state), tmp_path / "w.ckpt")
    loaded = load(tiny.SPEC, tmp_path / "w.ckpt").module.state_dict()
    assert all(torch.equal(loaded[key], state[key]) for key in state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("6.weight"), r"1 missing \(6\.weight\)"),
        (lambda state: state.update({"9.weight": torch.ones(1)}), r"1 not in the model \(9\.weight\)"),
        (lambda state: state.update({"0.0.weight": torch.ones(2)}), r"0\.0\.weight is \[2\] and must be"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, change, message):
    state = tiny.convnet().state_dict()
    change(state)
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load(tiny.SPEC, tmp_path / "w.pth")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("timm:resnet19", "Did you mean 'resnet1"),
        ("timm:resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("timm:local-dir:/tmp", "Unknown timm model"),
        ("torchvision:resnet_18", "Did you mean 'resnet18'"),
        ("tim:resnet18", "Did you mean 'timm'"),
        ("resnet18", "Did you mean timm:resnet18 or torchvision:resnet18"),
        ("owner/name", "Did you mean hf:owner/name"),
        ("best.ckpt", "give it as --weights"),
        ("net.py", r"as net\.py:NAME"),
        ("python:tests.support.tiny:Residual", "called without arguments"),
        ("python:tests.support.tiny:absent", "AttributeError"),
        ("absent.onnx", "does not exist"),
    ],
)
def test_unknown_models(spec, message):
    with pytest.raises(InputError, match=message):
        load(spec)


def test_onnx_file_with_its_own_softmax(model, data, tmp_path):
    wrapped = torch.nn.Sequential(model, torch.nn.Softmax(1)).eval()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(wrapped, (torch.zeros(1, 3, 32, 32),), tmp_path / "m.onnx", dynamo=False, **axes)
    entity = otx_opt.optimize(tmp_path / "m.onnx", data, options=tiny.OPTIONS)
    assert entity.optimization_type == otx_opt.ModelOptimizationType.NNCF
    assert entity.precision == [otx_opt.ModelPrecision.INT8]
    prediction = next(otx_opt.predict(entity, [tiny.picture(1, np.random.default_rng(0), spread=0)]))
    assert prediction["label"] == "green"
    assert prediction["score"] > 0.7  # a second softmax could give no more than 0.58
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(otx_opt.load_module(entity)(images), model(images), atol=1e-3, rtol=1e-3)
    assert otx_opt.optimize(entity, data).report.baseline.score == entity.report.baseline.score


def test_ir_files(dense, optimized, data, tmp_path):
    assert load(dense.folder / "openvino.xml").preprocessing == tiny.PREPROCESSING
    with pytest.raises(InputError, match="already quantized"):
        otx_opt.optimize(optimized.folder / "openvino.xml", data)

    adapter = ov.preprocess.PrePostProcessor(otx_opt.Network(tiny.convnet(), tiny.PREPROCESSING).export())
    adapter.input().model().set_layout(ov.Layout("NCHW"))
    adapter.input().tensor().set_layout(ov.Layout("NHWC")).set_element_type(ov.Type.u8)
    graph = adapter.build()
    graph.set_rt_info("a b c", ["model_info", "labels"])
    ov.save_model(graph, tmp_path / "bytes.xml", compress_to_fp16=False)
    network = load(tmp_path / "bytes.xml")
    pixels = to_pixels(IMAGE, network.preprocessing)
    assert network.label_schema.names == ["a", "b", "c"]
    np.testing.assert_allclose(
        CompiledModel(network.export())(normalize(pixels, network.preprocessing)[None]),
        CompiledModel(graph)(np.ascontiguousarray(pixels.transpose(1, 2, 0)[None])),
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("saved", "taken"),
    [
        (lambda own, average: {"state_dict": own, "state_dict_ema": average}, "average"),
        (lambda own, average: {"model": own, "model_ema": {f"module.{k}": v for k, v in average.items()}}, "average"),
        (lambda own, average: {"model": own, "ema": {"decay": torch.ones(1)}}, "own"),
        (lambda own, average: {"meta": {}, "state_dict": average, "ema_state_dict": own}, "average"),  # mmengine
    ],
)
def test_a_moving_average_is_preferred(tmp_path, saved, taken):
    states = {"own": tiny.convnet().state_dict(), "average": tiny.convnet().state_dict()}
    torch.save(content := saved(**states), tmp_path / "w.pth")
    network = load(tiny.SPEC, tmp_path / "w.pth")
    assert torch.equal(network.module[6].weight, states[taken]["6.weight"])
    assert bool(network.key_notes) == ("meta" not in content)


def test_a_timm_module_keeps_the_size_and_channels_that_it_was_built_for():
    network = load(timm.create_model("test_vit", img_size=(48, 64), in_chans=1, num_classes=3))
    assert network.preprocessing.input_shape == (1, 1, 48, 64)
    assert network.output_shape() == (1, 3)
