"""What all detectors have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from otx_opt import Network
from otx_opt_tasks.detection.boxes import Objects

# Weighs a box's error against a score's about as mAP does.
BOX_WEIGHT = 10
_MOST_BEFORE_NMS = 3000


class Selection(NamedTuple):
    """Which scored boxes become detections."""

    least_score: float
    nms_overlap: float
    most: int


class Chosen(NamedTuple):
    """For each image, best first. Those with a score of 0 are padding."""

    corners: Tensor
    scores: Tensor
    labels: Tensor
    places: Tensor

    def in_pixels(self, size: tuple[int, int]) -> Tensor:
        return torch.cat([self.corners * self.corners.new_tensor(size[::-1] * 2), self.scores[..., None]], 2)


def choose(corners: Tensor, scores: Tensor, selection: Selection, most_classes: int | None = None) -> Chosen:
    """NMS by class, among a place's best classes. The results' shapes are static, so that any exporter can follow."""
    names = None
    if most_classes and most_classes < int(scores.shape[2]):
        scores, names = scores.topk(most_classes)
    (least, overlap, most), classes = selection, int(scores.shape[2])
    count = min(int(scores.shape[1]) * classes, _MOST_BEFORE_NMS if overlap < 1 else most)
    best, picks = scores.flatten(1).topk(count)
    labels, places = picks % classes if names is None else names.flatten(1).gather(1, picks), picks // classes
    boxes = rows_at(corners, places).clamp(0, 1)
    if overlap < 1:
        images = torch.ones_like(best).cumsum(0)
        shifts = 2 * torch.stack([labels.float(), images] * 2, 2)  # keep classes and images apart
        # NMS is soon done with those that will be left out anyway, if they are all one box. Export needs two.
        aside = boxes.new_tensor([-3, -3, -2, -2]) - 2 * (torch.arange(count, device=best.device) % 2)[:, None]
        boxes_apart = torch.where(best[..., None] > least, boxes + shifts, aside)
        kept = nms(boxes_apart.flatten(0, 1), flat := best.flatten(), overlap)
        best = torch.zeros_like(flat).scatter(0, kept, flat[kept]).reshape(-1, count)
    best, order = (best * (best > least)).topk(min(most, count))
    chosen = rows_at(boxes, order), best, labels.gather(1, order), places.gather(1, order)
    if most > count:
        return Chosen(*(nn.functional.pad(each, (0, 0) * (each.ndim - 2) + (0, most - count)) for each in chosen))
    return Chosen(*chosen)


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(1, places[..., None].expand(-1, -1, int(values.shape[2])))


class Detector(nn.Module):
    """Gives (images, places, values), before any decoding. A place is an anchor or a query."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def selection(self) -> Selection:
        raise NotImplementedError

    def count_classes(self, network: Network) -> int:
        """0 if it does not say."""
        return self.scores(self(network.example_input())).shape[-1]

    def corners(self, raw: Tensor) -> Tensor:
        """As shares of the image."""
        raise NotImplementedError

    def scores(self, raw: Tensor) -> Tensor:
        """For each place and class."""
        raise NotImplementedError

    def candidates(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """What `selection` chooses from."""
        return self.corners(raw), self.scores(raw)

    def detections(self, raw: Any, size: tuple[int, int]) -> tuple[Tensor, ...]:
        """`boxes` has corners in the input's pixels and a score, best first. `labels` has their classes."""
        chosen = choose(*self.candidates(raw), self.selection)
        return chosen.in_pixels(size), chosen.labels

    def loss(self, raw: Any, targets: Sequence[Objects], network: Network) -> Tensor:
        raise NotImplementedError

    def aligned(self, raw: Tensor, teacher: Tensor) -> Tensor:
        """The teacher's outputs at our places."""
        return teacher

    def distillation_loss(self, raw: Any, teacher: Any, network: Network) -> Tensor:
        teacher = self.aligned(raw, teacher)
        return imitation_loss(self.corners(raw), self.scores(raw), self.corners(teacher), self.scores(teacher))


def imitation_loss(corners: Tensor, scores: Tensor, wanted_corners: Tensor, wanted_scores: Tensor) -> Tensor:
    ours, theirs = (each.clamp(1e-6, 1 - 1e-6) for each in (scores, wanted_scores))
    divergence = theirs * (theirs / ours).log() + (1 - theirs) * ((1 - theirs) / (1 - ours)).log()
    sides = (wanted_corners[..., 2:] - wanted_corners[..., :2]).clamp_min(0.01).tile(2)
    # Only the boxes that may become detections matter.
    moves = theirs.amax(-1).square() * gentle((corners - wanted_corners) / sides).sum(-1)
    return (divergence.sum() + BOX_WEIGHT * moves.sum()) / len(scores)


def gentle(errors: Tensor) -> Tensor:
    return nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.1)
