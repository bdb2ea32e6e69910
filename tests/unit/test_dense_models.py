"""Each library's detectors and segmenters give, as an OpenVINO file, what the library itself gives."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.transforms.functional import to_tensor

from otx_opt import Description, InputError, LabelSchemaEntity, ModelTemplate, TaskEnvironment
from otx_opt.data.transform import normalize, to_pixels
from otx_opt.network.storage import network_state, restore_module
from otx_opt.runtimes.ir import finished
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.detection.boxes import Box
from otx_opt_tasks.detection.models.families import Torchvision
from otx_opt_tasks.segmentation import SegmentationTask
from otx_opt_tasks.segmentation.models import Smp
from tests.support import shapes

DETECTION, SEGMENTATION = DetectionTask(TaskEnvironment()), SegmentationTask(TaskEnvironment())
IMAGE = shapes.scenes({"val": 1})[0][2]
PIXELS = (shapes.WIDTH, shapes.HEIGHT) * 2
TARGETS = [(Box(0.1, 0.1, 0.5, 0.6, 1),), ()]


def load(task, model, weights=None, new_head=None):
    network = task.load_network(ModelTemplate(model, weights), new_head)
    whole = {"input_size": (shapes.HEIGHT, shapes.WIDTH), "resize": "stretch", "crop_pct": 1}
    network.preprocessing = network.preprocessing.model_copy(update=whole)
    return network


def batch_for(network):
    return normalize(to_pixels(IMAGE, network.preprocessing), network.preprocessing)[None]


def detected(network):
    graph = finished(network.export(), lambda raw: DETECTION.finish(network, raw), DETECTION.output_names)
    description = Description("detection", LabelSchemaEntity([]), network.preprocessing)
    return DETECTION.summarize([CompiledModel(graph).outputs(batch_for(network))], [], description)[0]


def assert_same_detections(ours, theirs, count=10):
    order = theirs["scores"].argsort(descending=True)[:count]
    np.testing.assert_allclose(ours[:count, 4], theirs["scores"][order].detach(), atol=1e-4)
    np.testing.assert_array_equal(ours[:count, 5], theirs["labels"][order])
    expected = theirs["boxes"][order].detach().numpy().clip(0, PIXELS)
    np.testing.assert_allclose(ours[:count, :4] * PIXELS, expected, atol=0.05)


def assert_trains(network):
    outputs = network.module.train()(network.example_input(2))
    DETECTION.loss(network, outputs, TARGETS).backward()
    assert all(each.grad.isfinite().all() for each in network.module.parameters() if each.grad is not None)
    assert sum(each.grad.abs().sum() for each in network.module.parameters() if each.grad is not None) > 0


def assert_rebuilds(task, network):
    rebuilt = restore_module(network_state(network), task, None, quantizers=False)
    np.testing.assert_allclose(rebuilt(network.example_input()).detach(), network.run(network.example_input().numpy()))


@pytest.mark.parametrize(
    "build",
    [
        shapes.detector,
        lambda: detection.RetinaNet(shapes.backbone(), 3, 64, anchor_generator=AnchorGenerator([(16, 32)], [(0.5, 1)])),
        lambda: detection.ssd.SSD(
            shapes.backbone(), DefaultBoxGenerator([[2]]), (96, 64), 4, head=detection.ssd.SSDHead([32], [4], 4)
        ),
    ],
)
def test_torchvision_decoding_and_nms(build):
    torch.manual_seed(0)
    source = build().eval()
    for name, parameter in source.head.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if "weight" in name else 1)
    source.score_thresh = 0.01
    network = load(DETECTION, source)
    assert_same_detections(detected(network), source([to_tensor(IMAGE)])[0])
    assert_trains(network)


def test_distillation_across_input_sizes_follows_the_nearest_anchor():
    network = load(DETECTION, shapes.detector())
    small, large = (network.module(torch.zeros(1, 3, *size)).detach() for size in ((32, 48), (64, 96)))
    aligned = network.module.aligned(small, large)
    centres = [(each[0, :, 4:6] + each[0, :, 6:8]) / 2 for each in (small, aligned)]
    assert (centres[0] - centres[1]).abs().max() < 0.07


@pytest.mark.parametrize("wide", [False, True])
def test_ssdlite_follows_its_weights_and_gets_a_new_head(tmp_path, monkeypatch, wide):
    name = "ssdlite320_mobilenet_v3_large"
    state = models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr(models.MobileNet_V3_Large_Weights, "get_state_dict", lambda *_, **__: state)
    source = models.get_model(name, weights_backbone="IMAGENET1K_V1" if wide else None, num_classes=5)
    torch.save(source.state_dict(), tmp_path / "w.pth")
    network = load(DETECTION, f"torchvision:{name}", tmp_path / "w.pth", new_head=2)
    assert DETECTION.count_classes(network) == 3
    assert all("classification_head" in each for each in network.untrained)
    assert torch.equal(network.module.model.backbone.features[0][0][0].weight, source.backbone.features[0][0][0].weight)
    assert_rebuilds(DETECTION, network)


@pytest.mark.parametrize("kind", ["Detr", "ConditionalDetr"])
def test_hugging_face_detectors(tmp_path, kind):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = getattr(transformers, f"{kind}Config")(backbone_config=backbone, num_labels=3, num_queries=12, **sizes)
    source = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
    for parameter in source.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"shortest_edge": 64, "longest_edge": 200})
    for each in (source, processor):
        each.save_pretrained(tmp_path)
    theirs = processor.post_process_object_detection(source(**processor(IMAGE, return_tensors="pt")), 0, [(64, 96)])[0]

    network = load(DETECTION, f"hf:{tmp_path}", tmp_path / "model.safetensors" if kind == "Detr" else None)
    assert network.shorter_side == (64, 64)
    assert_same_detections(detected(network), theirs)
    assert_rebuilds(DETECTION, network)
    retrained = load(DETECTION, f"hf:{tmp_path}", new_head=5)
    assert DETECTION.count_classes(retrained) == 5
    assert_trains(retrained)


@pytest.mark.parametrize(
    "outputs",
    [
        {"found": [[[[0, 2, 0.4, 0.1, 0.2, 0.3, 0.4], [0, 1, 0.9, 0.5, 0.5, 1, 1]]]]},
        {"rows": [[[9.6, 12.8, 28.8, 25.6, 0.4, 2], [48, 32, 96, 64, 0.9, 1]]]},
        {"bboxes": [[[0.1, 0.2, 0.3, 0.4], [0.5, 0.5, 1, 1]]], "scores": [[0.4, 0.9]], "labels": [[2, 1]]},
        {"boxes": [[[9.6, 12.8, 28.8, 25.6, 0.4], [48, 32, 96, 64, 0.9]]], "labels": [[2, 1]]},
    ],
)
def test_exported_detectors_in_each_layout(tmp_path, outputs):
    image = ops.parameter([1, 3, shapes.HEIGHT, shapes.WIDTH], np.float32)
    nothing = ops.multiply(ops.reduce_mean(image, [0, 1, 2, 3]), np.float32(0))
    graph = ov.Model([ops.add(ops.constant(np.float32(values)), nothing) for values in outputs.values()], [image])
    for output, name in zip(graph.outputs, outputs, strict=True):
        output.tensor.set_names({name})
    ov.save_model(graph, tmp_path / "m.xml", compress_to_fp16=False)
    expected = [[0.5, 0.5, 1, 1, 0.9, 1], [0.1, 0.2, 0.3, 0.4, 0.4, 2], [0] * 6]
    np.testing.assert_allclose(detected(load(DETECTION, tmp_path / "m.xml"))[:3], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("torchvision:lraspp_mobilenet_v3_large", {}),
        ("torchvision:deeplabv3_mobilenet_v3_large", {"aux_loss": True}),
        ("smp:FPN:tu-test_resnet", None),
    ],
)
def test_segmenters_follow_their_weights(tmp_path, spec, build):
    if build is None:
        source = smp.FPN("tu-test_resnet", encoder_weights=None, classes=1).eval()
    else:
        source = models.get_model(spec.partition(":")[2], weights_backbone=None, num_classes=4, **build).eval()
    torch.save({"model": source.state_dict()}, tmp_path / "w.pth")
    network = load(SEGMENTATION, spec, tmp_path / "w.pth")
    theirs = source(torch.from_numpy(batch_for(network)))
    expected = torch.cat([0 * theirs, theirs], 1) if build is None else theirs["out"]
    np.testing.assert_allclose(CompiledModel(network.export())(batch_for(network)), expected.detach(), atol=1e-3)
    assert_rebuilds(SEGMENTATION, network)


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        (DETECTION, "torchvision:fasterrcnn_resnet50_fpn", "one-stage detector"),
        (DETECTION, "timm:resnet18", "Give --weights, or train it"),
        (DETECTION, "python:tests.support.shapes:segmenter", "not a model for the task 'detection'"),
        (SEGMENTATION, "smp:Unet", "Give --weights"),
        (SEGMENTATION, "timm:resnet18", "Valid: hf, python, smp, torchvision"),
    ],
)
def test_models_that_do_not_fit_the_task(task, model, message):
    with pytest.raises(InputError, match=message):
        load(task, model)


@pytest.mark.parametrize(("channels", "activation"), [(1, nn.Sigmoid()), (3, nn.Softmax(1))])
def test_a_segmenter_that_ends_in_probabilities_gives_logits(channels, activation):
    source = nn.Sequential(nn.Conv2d(3, channels, 1), activation)
    network = load(SEGMENTATION, source)
    SEGMENTATION.count_classes(network)
    images = network.example_input()
    rebuilt = restore_module(network_state(network), SEGMENTATION, source, quantizers=False)
    for module in (network.module, rebuilt):
        np.testing.assert_allclose(
            module(images).softmax(1)[:, -channels:].detach(), source(images).detach(), atol=1e-4
        )


def test_an_smp_encoder_has_its_own_normalization():
    network = Smp()._network({"name": "Linknet:xception", "classes": 2})
    assert (network.preprocessing.mean, network.preprocessing.std) == ((0.5,) * 3, (0.5,) * 3)


def test_retinanets_frozen_norms_keep_their_eps():
    state = models.get_model("retinanet_resnet50_fpn", weights_backbone=None, num_classes=2).state_dict()
    frozen = {key: tensor for key, tensor in state.items() if "num_batches_tracked" not in key}
    module = Torchvision().fitting("retinanet_resnet50_fpn", frozen, "the test").module
    assert max(layer.eps for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)) < 1e-10


@pytest.mark.parametrize("own_weights", [False, True])
def test_hugging_face_segmenters(tmp_path, own_weights):
    def saved(folder, classes):
        sizes = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_attention_heads": [1] * 4}
        config = transformers.SegformerConfig(decoder_hidden_size=16, num_labels=classes, **sizes)
        (model := transformers.SegformerForSemanticSegmentation(config).eval()).save_pretrained(folder)
        return model

    source = saved(tmp_path / "hub", 3)
    processor = transformers.SegformerImageProcessorPil(size={"height": shapes.HEIGHT, "width": shapes.WIDTH})
    processor.save_pretrained(tmp_path / "hub")
    source = saved(tmp_path / "tuned", 5) if own_weights else source
    network = load(
        SEGMENTATION, f"hf:{tmp_path / 'hub'}", tmp_path / "tuned/model.safetensors" if own_weights else None
    )
    expected = source(**processor(IMAGE, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(CompiledModel(network.export())(batch_for(network)), expected, atol=1e-4)
    assert_rebuilds(SEGMENTATION, network)
    assert load(SEGMENTATION, f"hf:{tmp_path / 'hub'}", new_head=7).output_shape()[1] == 7
