"""Builds classifiers from model specs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import openvino.opset13 as ops
from torch import nn

from otx_opt_tasks.classification.models.families import HuggingFace, OpenMMLab, Python, Timm, Torchvision
from otx_opt_tasks.common.exported import ModelFile, Reading, before_activation, load_exported, only_output
from otx_opt_tasks.common.families import Loader


def _exported_scores(file: ModelFile) -> Reading:
    """Some models end in (N, C, 1, 1)."""
    logits, last_step = before_activation(given := only_output(file, "logits"))
    if logits.partial_shape.rank == 4 and list(logits.partial_shape)[2:] == [1, 1]:
        logits = ops.squeeze(logits, [2, 3]).output(0)
    if logits.partial_shape.rank != 2:
        raise file.misfit("A classifier gives (1, classes). For other models, see --task.")
    return Reading([logits], [given], {"last_step": last_step})


def _giving_logits(module: nn.Module, _architecture: object) -> nn.Module:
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
    partial(load_exported, task="classification", read=_exported_scores),
)
