"""How sure a classifier is of an image, and the small pretrained models that can answer in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from otx_opt import Backbone, Cascading
from otx_opt_tasks.classification.accuracy import as_logits
from otx_opt_tasks.classification.multi_label import as_switches
from otx_opt_tasks.common.calibration import minimize, sigmoid, softmax

if TYPE_CHECKING:
    from torch import Tensor

_SIDES = (96, 128, 192, 224)
_GAINS = (0.2, 5)
# All are published under Apache-2.0.
_BACKBONES = (
    Backbone("mobilenetv4", "timm:mobilenetv4_conv_small.e2400_r224_in1k", _SIDES, 224, 0.19e9, True, 5e-5),
    Backbone("mobilenetv3s", "timm:mobilenetv3_small_100.lamb_in1k", _SIDES[1:], 224, 0.06e9, False, 5e-5),
    Backbone("mobilenetv3l", "timm:mobilenetv3_large_100.ra_in1k", _SIDES[1:], 224, 0.22e9, False, 5e-5),
    Backbone("dinov2", "timm:vit_small_patch14_dinov2.lvd142m", (84, 112, 140), 84, 0.8e9, True, None),
)


class OneLabel(Cascading):
    backbones = _BACKBONES

    def confidence(self, scores: Tensor) -> Tensor:
        best = scores.topk(2).values
        return best[:, 0] - best[:, 1]

    def matching_gain(self, scores: np.ndarray, original: np.ndarray) -> float:
        wanted = softmax(original)
        return minimize(lambda gain: -float((wanted * np.log(softmax(gain * scores) + 1e-12)).sum()), *_GAINS)

    def head_targets(self, teacher: Tensor, targets: Sequence[Any]) -> Tensor:
        """Halfway between the teacher's logits and the label, which gets the height of a typical best logit."""
        logits = as_logits(teacher.numpy())
        logits = logits - logits.mean(1, keepdims=True)
        logits[np.arange(len(logits)), list(targets)] += logits.max(1).mean()
        return teacher.new_tensor(logits / 2)


class ManyLabels(Cascading):
    backbones = _BACKBONES

    def confidence(self, scores: Tensor) -> Tensor:
        """The number of classes that it expects to get wrong, negated."""
        return -(-scores.abs()).sigmoid().sum(1)

    def matching_gain(self, scores: np.ndarray, original: np.ndarray) -> float:
        wanted = sigmoid(original)
        return minimize(lambda gain: float((np.logaddexp(0, gain * scores) - wanted * gain * scores).sum()), *_GAINS)

    def head_targets(self, teacher: Tensor, targets: Sequence[Any]) -> Tensor:
        logits = teacher.logit(1e-7) if teacher.min() >= 0 and teacher.max() <= 1 else teacher
        signs = teacher.new_tensor(2 * as_switches(targets, teacher.shape[1]) - 1)
        return (logits + signs * logits.abs().mean()) / 2
