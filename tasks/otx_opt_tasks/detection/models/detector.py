"""What all detectors have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otx_opt_tasks.detection.boxes import Objects

# Weighs a box's error against a score's about as mAP does.
_BOX_WEIGHT = 10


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
