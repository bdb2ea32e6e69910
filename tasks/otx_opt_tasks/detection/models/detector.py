"""What all detectors have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from otx_opt_tasks.detection.boxes import Objects

# Weighs a box's error against a score's about as mAP does.
_BOX_WEIGHT = 10
_MOST_BEFORE_NMS = 3000


class Selection(NamedTuple):
    """Which scored boxes become detections."""

    least_score: float
    nms_overlap: float
    most: int


class Detector(nn.Module):
    """Gives (images, places, values), before any decoding. A place is an anchor or a query."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def selection(self) -> Selection:
        raise NotImplementedError

    def corners(self, raw: Tensor) -> Tensor:
        """As shares of the image."""
        raise NotImplementedError

    def scores(self, raw: Tensor) -> Tensor:
        """For each place and class."""
        raise NotImplementedError

    def candidates(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """What `selection` chooses from."""
        return self.corners(raw), self.scores(raw)

    def detections(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """For one image, what graphs.py makes in OpenVINO. Every shape is static, so that any exporter can follow."""
        corners, scores = self.candidates(raw)
        classes, (least, overlap, most) = int(scores.shape[-1]), self.selection
        best, places = scores.flatten().topk(min(int(scores.shape[1]) * classes, _MOST_BEFORE_NMS))
        labels, boxes = places % classes, corners[0, places // classes].clamp(0, 1)
        kept = nms(boxes + 2 * labels[:, None], best, overlap)  # the shift keeps classes apart
        best = torch.zeros_like(best).scatter(0, kept, best[kept]) * (best > least)
        best, order = best.topk(min(most, int(best.shape[0])))
        rows = torch.cat([boxes[order] * raw.new_tensor(size[::-1] * 2), best[:, None]], 1)
        padding = most - int(best.shape[0])
        return nn.functional.pad(rows, (0, 0, 0, padding))[None], nn.functional.pad(labels[order], (0, padding))[None]

    def loss(self, raw: Tensor, targets: Sequence[Objects], size: tuple[int, int]) -> Tensor:
        raise NotImplementedError

    def aligned(self, raw: Tensor, teacher: Tensor) -> Tensor:
        """The teacher's outputs at our places."""
        return teacher

    def distillation_loss(self, raw: Tensor, teacher: Tensor) -> Tensor:
        teacher = self.aligned(raw, teacher)
        ours, theirs = (self.scores(each).clamp(1e-6, 1 - 1e-6) for each in (raw, teacher))
        divergence = theirs * (theirs / ours).log() + (1 - theirs) * ((1 - theirs) / (1 - ours)).log()
        wanted = self.corners(teacher)
        sides = (wanted[..., 2:] - wanted[..., :2]).clamp_min(0.01).tile(2)
        errors = (self.corners(raw) - wanted) / sides
        moves = nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.1).sum(-1)
        # Only the boxes that may become detections matter.
        return (divergence.sum() + _BOX_WEIGHT * (theirs.amax(-1).square() * moves).sum()) / len(raw)
