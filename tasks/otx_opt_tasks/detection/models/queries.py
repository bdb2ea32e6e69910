"""Hugging Face's DETR family. A place holds a box's centre and size, and then logits."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou, sigmoid_focal_loss

from otx_opt import Network
from otx_opt_tasks.detection.boxes import Objects, as_array
from otx_opt_tasks.detection.models.detector import Detector, Selection

WITH_EMPTY_CLASS = ("detr", "table-transformer", "yolos")
"""These choose among the classes and a last one for no object. The others score each class by itself."""
# DETR's own weights for the parts of its loss.
_DISTANCE_WEIGHT, _OVERLAP_WEIGHT, _EMPTY_WEIGHT = 5, 2, 0.1


class QueryDetector(Detector):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._chooses = model.config.model_type in WITH_EMPTY_CLASS

    @property
    def selection(self) -> Selection:
        return Selection(least_score=0, nms_overlap=1, most=100)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=images)
        return torch.cat([outputs.pred_boxes, outputs.logits], 2)

    def corners(self, raw: Tensor) -> Tensor:
        return torch.cat([raw[..., :2] - raw[..., 2:4] / 2, raw[..., :2] + raw[..., 2:4] / 2], -1)

    def scores(self, raw: Tensor) -> Tensor:
        return raw[..., 4:].softmax(-1)[..., :-1] if self._chooses else raw[..., 4:].sigmoid()

    def candidates(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(raw)
        return self.corners(raw), scores * (scores == scores.amax(-1, keepdim=True)) if self._chooses else scores

    def loss(self, raw: Tensor, targets: Sequence[Objects], network: Network) -> Tensor:
        """Each object is matched to the one query that fits it best, and all other queries should stay empty."""
        logits = raw[..., 4:]
        classes = torch.full(logits.shape[:2], logits.shape[2] - self._chooses, device=raw.device)
        box_loss, objects = raw.new_zeros(()), 0
        for index, truth in enumerate(raw.new_tensor(as_array(each)) for each in targets):
            corners, labels = self.corners(raw[index]), truth[:, 4].long()
            costs = _DISTANCE_WEIGHT * (corners[:, None] - truth[:, :4]).abs().sum(-1)
            costs = costs + _OVERLAP_WEIGHT * (1 - generalized_box_iou(corners, truth[:, :4]))
            queries, matched = linear_sum_assignment(
                (costs - self.scores(raw[index])[:, labels]).detach().cpu().nan_to_num()
            )
            classes[index, queries] = labels[matched]
            box_loss, objects = box_loss + costs[queries, matched].sum(), objects + len(matched)
        if self._chooses:
            weights = raw.new_tensor([1] * (logits.shape[2] - 1) + [_EMPTY_WEIGHT])
            return nn.functional.cross_entropy(logits.transpose(1, 2), classes, weights) + box_loss / max(objects, 1)
        wanted = nn.functional.one_hot(classes, logits.shape[2] + 1)[..., :-1].to(logits.dtype)
        return (sigmoid_focal_loss(logits, wanted, reduction="sum") + box_loss) / max(objects, 1)
