"""Where PyTorch detectors come from."""

import re
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork

from otx_opt import InputError, LabelSchemaEntity, Network, Preprocessing
from otx_opt_tasks.common import sources
from otx_opt_tasks.common.families import (
    ANY_SIZE,
    Architecture,
    Family,
    State,
    TorchvisionFamily,
    load_fitting,
    needs_training,
    tensor_ending,
)
from otx_opt_tasks.common.hugging_face import Pretrained, import_transformers, stored_config
from otx_opt_tasks.detection.models.queries import WITH_EMPTY_CLASS

_CLASS_LAYER = "head.classification_head.cls_logits.weight"


def torchvision_network(module: Any, architecture: Architecture) -> Network:
    """These models carry their preprocessing, which resizes without smoothing."""
    steps = module.transform
    size = steps.fixed_size[::-1] if steps.fixed_size else (steps.min_size[-1],) * 2
    preprocessing = Preprocessing(input_size=size, mean=steps.image_mean, std=steps.image_std, antialias=False)
    network = Network(module, preprocessing, architecture)
    if not steps.fixed_size:
        network.shorter_side, network.largest_size = size, (steps.max_size,) * 2
    return network


class Torchvision(TorchvisionFamily):
    kind = "one-stage detector"
    # For each model, a layer that gives the classes, and for how many anchors at a time.
    _HEADS = {  # noqa: RUF012
        "fcos_resnet50_fpn": (_CLASS_LAYER, 1),
        "retinanet_resnet50_fpn": (_CLASS_LAYER, 9),
        "retinanet_resnet50_fpn_v2": (_CLASS_LAYER, 9),
        "ssd300_vgg16": ("head.classification_head.module_list.0.weight", 4),
        "ssdlite320_mobilenet_v3_large": ("head.classification_head.module_list.0.1.weight", 6),
    }

    def names(self) -> list[str]:
        return list(self._HEADS)

    def fitting(self, name: str, state: State, source: object) -> Network:
        layer, anchors = self._HEADS[self._checked(name)]
        architecture: Architecture = {"name": name, "classes": len(tensor_ending(state, layer, source)) // anchors}
        if name.startswith("ssdlite"):
            # Built on ImageNet's weights, as most people fine-tune it, its backbone ends twice as wide.
            architecture["wide"] = len(tensor_ending(state, "backbone.features.1.3.0.weight", source)) > 480
        if name == "retinanet_resnet50_fpn" and not any(key.endswith("num_batches_tracked") for key in state):
            # Its published weights, and so what is fine-tuned from them, have frozen norms with an eps of 0.
            architecture["eps"] = 1e-12
        network = torchvision_network(self.build(architecture), architecture)
        load_fitting(network.module, state, source)
        if len(names := models.get_model_weights(name).DEFAULT.meta["categories"]) == architecture["classes"]:
            network.label_schema = LabelSchemaEntity.from_labels(names)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        name, classes = self._checked(architecture["name"]), architecture["classes"]
        module = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eps = architecture.get("eps", layer.eps)
        if architecture.get("wide"):
            norm = lambda channels: nn.BatchNorm2d(channels, eps=0.001, momentum=0.03)  # noqa: E731
            backbone = models.mobilenet_v3_large(norm_layer=norm)
            module.backbone = detection.ssdlite._mobilenet_extractor(backbone, 6, norm)
            widths = detection._utils.retrieve_out_channels(module.backbone, (320, 320))
            module.head = detection.ssdlite.SSDLiteHead(widths, [6] * len(widths), classes, norm)
        return module

    def outputs_for(self, name: str, classes: int) -> int:
        return classes + name.startswith("ssd")


class Timm(Family):
    """A light FCOS on any of timm's convolutional backbones, to be trained."""

    _WIDTH = 64

    def names(self) -> list[str]:
        return sources.timm_names()

    def published(self, name: str, new_head: int | None) -> Network:
        if not new_head:
            raise needs_training(f"the detector timm:{name}")
        network = self._network({"name": name, "classes": new_head}, pretrained=True)
        network.untrained = ["backbone.pyramid", "head"]
        return network

    def fitting(self, name: str, state: State, source: object) -> Network:
        network = self._network({"name": name, "classes": len(tensor_ending(state, _CLASS_LAYER, source))})
        load_fitting(network.module, state, source)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        return self._network(architecture).module

    def _network(self, architecture: Architecture, *, pretrained: bool = False) -> Network:
        import timm

        sources.check_timm_name(name := architecture["name"])
        with sources.fetching(f"timm:{name}"):
            body = timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=(-3, -2, -1))
        strides, config = body.feature_info.reduction(), body.pretrained_cfg
        if len(set(strides)) < 3 or config.get("fixed_input_size"):
            raise InputError(f"timm:{name} does not give maps at three scales for any input size, as a ResNet does.")
        module = detection.FCOS(
            _Pyramid(body, self._WIDTH),
            architecture["classes"],
            image_mean=config["mean"],
            image_std=config["std"],
            anchor_generator=AnchorGenerator([(stride,) for stride in strides], [(1.0,)] * len(strides)),
            head=FCOSHead(self._WIDTH, 1, architecture["classes"], num_convs=2),
        )
        network = torchvision_network(module, architecture)
        network.shorter_side, network.largest_size = ANY_SIZE, None
        return network


class _Pyramid(nn.Module):
    def __init__(self, body: Any, width: int) -> None:
        super().__init__()
        self.body, self.out_channels = body, width
        self.pyramid = FeaturePyramidNetwork(body.feature_info.channels(), width)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.pyramid(OrderedDict((str(level), maps) for level, maps in enumerate(self.body(images))))


class HuggingFace(Family):
    def published(self, name: str, new_head: int | None) -> Network:
        return self._network(name, None, f"hf:{name}")

    def fitting(self, name: str, state: State, source: object) -> Network:
        return self._network(name, state, source)

    def build(self, architecture: Architecture) -> nn.Module:
        config = stored_config(architecture["config"])
        config.num_labels = architecture["classes"]
        return import_transformers().AutoModelForObjectDetection.from_config(config, trust_remote_code=False)

    def _network(self, name: str, state: State | None, source: object) -> Network:
        config = (found := Pretrained(name)).config
        if not (kind := import_transformers().MODEL_FOR_OBJECT_DETECTION_MAPPING.get(type(config), None)):
            raise InputError(f"hf:{name} is a {config.model_type} model, not a detector of the DETR family.")
        if state:
            state = _without_wrapper(state, source)
            config.num_labels = len(state[_class_layer(state, source)]) - (config.model_type in WITH_EMPTY_CLASS)
        module, missing = found.load(kind, state)
        if missing:
            raise InputError(f"{source} has no weights for {missing[0]}, so it is not this detector, trained.")
        return found.network(module, classes=config.num_labels)


def _class_layer(state: State, source: object) -> str:
    found = [key for key in state if re.search(r"(^|\.)(class_labels_classifier|class_embed(\.\d+)?)\.weight$", key)]
    if not found:
        raise InputError(f"The weights in {source} have no layer for classes, so they are not a DETR's.")
    return min(found, key=len)


def _without_wrapper(state: State, source: object) -> State:
    """Takes off a training framework's prefix, which is whatever stands before the top-level class layer."""
    prefix = re.split(r"(model\.decoder\.)?class_", _class_layer(state, source))[0]
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
