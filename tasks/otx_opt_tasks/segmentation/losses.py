"""Both losses lean towards rare classes, as mIoU does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from otx_opt_tasks.segmentation.masks import IGNORED, Mask

_SMALLEST_SHARE = 0.01


def label_loss(logits: Tensor, masks: Sequence[Mask]) -> Tensor:
    """Cross-entropy and soft Dice."""
    size = (logits.shape[2], logits.shape[3])
    truth = torch.from_numpy(np.stack([mask.load(size) for mask in masks])).to(logits.device).flatten()
    counted = truth != IGNORED
    if not counted.any():
        return 0 * logits.sum()
    logs, truth = logits.movedim(1, -1).flatten(0, 2)[counted].log_softmax(1), truth[counted].long()
    right, true = logs.gather(1, truth[:, None])[:, 0], truth.bincount(minlength=logs.shape[1])
    shared = logs.new_zeros(len(true)).index_add(0, truth, right.exp())
    dice = 2 * shared / (logs.exp().sum(0) + true + 1e-6)
    return 1 - dice[true > 0].mean() - right.mean()


def distillation_loss(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    if teacher.shape != logits.shape:
        teacher = functional.interpolate(teacher, logits.shape[2:], mode="bilinear")
    ours, theirs = ((each.movedim(1, -1).flatten(0, 2) / temperature).log_softmax(1) for each in (logits, teacher))
    chances = (temperature * theirs).softmax(1)
    weights = chances @ (1 / (chances.mean(0) + _SMALLEST_SHARE))
    return temperature**2 * (theirs.exp() * (theirs - ours)).sum(1) @ weights / weights.sum()
