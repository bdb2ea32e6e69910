"""Builds classifiers from model specs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import openvino as ov
import openvino.opset13 as ops
from torch import nn

from otx_opt_tasks.classification.models.families import HuggingFace, OpenMMLab, Python, Timm, Torchvision
from otx_opt_tasks.common.exported import load_exported, only_output
from otx_opt_tasks.common.families import Loader


def _exported_scores(graph: ov.Model, path: Path, _size: object) -> ov.Output:
    """Some models end in (N, C, 1, 1)."""
    scores = only_output(graph, path, "logits")
    is_image = scores.partial_shape.rank == 4 and list(scores.partial_shape)[2:] == [1, 1]
    return ops.squeeze(scores, [2, 3]).output(0) if is_image else scores


def _giving_logits(module: nn.Module) -> nn.Module:
    """By a hook, so that its tensors keep their names."""
    module.register_forward_hook(_logits_only)
    return module


def _logits_only(_module: nn.Module, _inputs: object, outputs: Any) -> Any:
    """Hugging Face's models return a mapping, and some others a tuple."""
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


LOADER = Loader(
    {"timm": Timm(), "torchvision": Torchvision(), "hf": HuggingFace(), "mm": OpenMMLab(), "python": Python()},
    _giving_logits,
    partial(load_exported, raw_outputs=_exported_scores),
)
