"""Builds detectors from model specs."""

from functools import partial

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD

from otx_opt import InputError, Network, Preprocessing
from otx_opt_tasks.common.exported import load_exported
from otx_opt_tasks.common.families import ANY_SIZE, Loader, OwnCode
from otx_opt_tasks.detection.models import anchored
from otx_opt_tasks.detection.models.detector import Detector
from otx_opt_tasks.detection.models.families import HuggingFace, Timm, Torchvision, torchvision_network
from otx_opt_tasks.detection.models.graphs import exported_detections
from otx_opt_tasks.detection.models.queries import QueryDetector

_WRAPPERS = {FCOS: anchored.FcosDetector, RetinaNet: anchored.RetinaDetector, SSD: anchored.SsdDetector}


def count_classes(network: Network) -> int:
    if isinstance(network.module, Detector):
        return network.module.scores(network.module(network.example_input())).shape[-1]
    return len(network.label_schema.labels) if network.label_schema else 0


def _wrap(module: nn.Module) -> Detector:
    if isinstance(module, Detector):
        return module
    if type(module).__name__.endswith("ForObjectDetection"):
        return QueryDetector(module)
    for kind, wrapper in _WRAPPERS.items():
        if isinstance(module, kind):
            return wrapper(module)
    raise InputError(
        f"A {type(module).__name__} is not a detector that otx-opt knows. Valid: torchvision's SSD, RetinaNet and "
        "FCOS, and Hugging Face's DETR family. Export any other to ONNX, and give that file."
    )


def _own_network(module: nn.Module) -> Network:
    module = module.model if isinstance(module, Detector) else module
    if isinstance(module, tuple(_WRAPPERS)):
        return torchvision_network(module, {})
    return Network(module, Preprocessing(), has_own_preprocessing=False, shorter_side=ANY_SIZE)


LOADER = Loader(
    {"timm": Timm(), "torchvision": Torchvision(), "hf": HuggingFace(), "python": OwnCode(_own_network)},
    _wrap,
    partial(load_exported, raw_outputs=exported_detections),
)
