"""Builds detectors from model specs, also those that give masks or keypoints."""

from functools import cache, partial
from typing import Any

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD

from otx_opt import Network, Preprocessing
from otx_opt_tasks.common.exported import load_exported
from otx_opt_tasks.common.families import ANY_SIZE, Architecture, Family, Loader, OwnCode
from otx_opt_tasks.detection.models import anchored
from otx_opt_tasks.detection.models.detector import Detector
from otx_opt_tasks.detection.models.families import HuggingFace, Timm, Torchvision, torchvision_network
from otx_opt_tasks.detection.models.files import own_head, read_detector
from otx_opt_tasks.detection.models.queries import QueryDetector
from otx_opt_tasks.detection.models.rows import FinalRows
from otx_opt_tasks.detection.models.yolo import Head, YoloDetector

_WRAPPERS = {FCOS: anchored.FcosDetector, RetinaNet: anchored.RetinaDetector, SSD: anchored.SsdDetector}


@cache
def loader_for(task: str) -> Loader:
    libraries: dict[str, Family] = {"timm": Timm(), "torchvision": Torchvision(), "hf": HuggingFace()}
    return Loader(
        (libraries if task == "detection" else {}) | {"python": OwnCode(_own_network)},
        partial(_wrap, task),
        partial(load_exported, task=task, read=partial(read_detector, task=task)),
    )


def detector_of(network: Network) -> Any:
    """An entity of format 1 holds no more of a file than its graph."""
    return network.module if isinstance(network.module, Detector) else FinalRows(network.module)


def _wrap(task: str, module: nn.Module, architecture: Architecture) -> Detector:
    if isinstance(module, Detector):
        return module
    if "rows" in architecture:
        return FinalRows(module, architecture["rows"])
    if "yolo" in architecture:
        return YoloDetector(module, Head(**architecture["yolo"]))
    if task == "detection" and type(module).__name__.endswith("ForObjectDetection"):
        return QueryDetector(module)
    for kind, wrapper in _WRAPPERS.items():
        if task == "detection" and isinstance(module, kind):
            return wrapper(module)
    return YoloDetector(module, own_head(module, task))


def _own_network(module: nn.Module) -> Network:
    module = module.model if isinstance(module, Detector) else module
    if isinstance(module, tuple(_WRAPPERS)):
        return torchvision_network(module, {})
    return Network(module, Preprocessing(), has_own_preprocessing=False, shorter_side=ANY_SIZE)
