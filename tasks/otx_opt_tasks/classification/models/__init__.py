"""Builds classifiers from model specs."""

from functools import partial

import openvino.opset13 as ops

from otx_opt_tasks.classification.models.families import HuggingFace, OpenMMLab, Python, Timm, Torchvision
from otx_opt_tasks.classification.models.logits import giving_logits
from otx_opt_tasks.common.exported import ModelFile, Reading, before_activation, load_exported, only_output
from otx_opt_tasks.common.families import Loader


def _exported_scores(file: ModelFile) -> Reading:
    """Some models end in (N, C, 1, 1), and some have one output for two classes."""
    logits, last_step = before_activation(given := only_output(file, "logits"))
    if logits.partial_shape.rank == 4 and list(logits.partial_shape)[2:] == [1, 1]:
        logits = ops.squeeze(logits, [2, 3]).output(0)
    if logits.partial_shape.rank == 1 and logits.partial_shape[0] == 1:
        logits = ops.unsqueeze(logits, 1).output(0)
    if logits.partial_shape.rank != 2:
        raise file.misfit("A classifier gives (1, classes). For other models, see --task.")
    if is_single := logits.partial_shape[1] == 1:
        logits = ops.pad(logits, [0, 1], [0, 0], "constant").output(0)
    return Reading([logits], [given], {"last_step": last_step, "is_single": is_single})


LOADER = Loader(
    {"timm": Timm(), "torchvision": Torchvision(), "hf": HuggingFace(), "mm": OpenMMLab(), "python": Python()},
    giving_logits,
    partial(load_exported, task="classification", read=_exported_scores),
)
