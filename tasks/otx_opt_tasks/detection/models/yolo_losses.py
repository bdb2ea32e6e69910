"""Losses on a YOLO's decoded outputs. They go by the boxes alone, and so need no anchors and fit every version."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, complete_box_iou_loss

from otx_opt_tasks.detection.boxes import Box, Objects
from otx_opt_tasks.detection.models.detector import BOX_WEIGHT, gentle, imitation_loss

# Task-aligned assignment (Feng et al., 2021): an object goes to the places that best give both its class and its box.
_PLACES_PER_OBJECT, _OVERLAP_POWER = 10, 6
_LABEL_WEIGHTS = {"box": 5, "mask": 5, "keypoint": 10}
_LEAST_TAUGHT_SCORE, _MOST_TAUGHT_PLACES, _MOST_TAUGHT_MASKS = 0.02, 400, 40
_OURS_PER_TAUGHT = 2


class Places(NamedTuple):
    """Positions are shares of the input. All but the prototypes have a row for each image and place."""

    corners: Tensor
    scores: Tensor
    coefficients: Tensor | None
    prototypes: Tensor | None
    keypoints: Tensor | None

    def masks(self, image: int, places: Tensor) -> Tensor:
        """Their logits."""
        assert self.coefficients is not None and self.prototypes is not None
        return torch.einsum("pc,chw->phw", self.coefficients[image, places], self.prototypes[image])


def label_loss(ours: Places, targets: Sequence[Objects], *, one_to_one: bool) -> Tensor:
    wanted, loss = torch.zeros_like(ours.scores), ours.scores.new_zeros(())
    for image, objects in enumerate(targets):
        if not (boxes := [box for box in objects if not box.crowd]):
            continue
        truth = ours.corners.new_tensor([box[:5] for box in boxes])
        places, owners, weights = _assigned(ours.corners[image], ours.scores[image], truth, one_to_one)
        wanted[image, places, truth[owners, 4].long()] = weights
        corners, own = truth[owners, :4], [boxes[owner] for owner in owners.tolist()]
        errors = _LABEL_WEIGHTS["box"] * complete_box_iou_loss(ours.corners[image, places], corners)
        if ours.prototypes is not None:
            size = tuple(ours.prototypes.shape[2:])
            masks = ours.scores.new_tensor(np.stack([_shape(box).pixels(size) for box in boxes]))[owners]
            errors = errors + _LABEL_WEIGHTS["mask"] * _mask_errors(ours.masks(image, places), masks, corners)
        if ours.keypoints is not None and own:
            points = ours.scores.new_tensor([_shape(box).points for box in own])
            points[..., 2] = points[..., 2] > 0
            errors = errors + _LABEL_WEIGHTS["keypoint"] * _point_errors(ours.keypoints[image, places], points, corners)
        loss = loss + weights @ errors
    loss = loss + functional.binary_cross_entropy(ours.scores.clamp(0, 1), wanted, reduction="sum")
    return loss / wanted.sum().clamp_min(1)


def distillation_loss(ours: Places, theirs: Places, *, same_places: bool) -> Tensor:
    """At another input size, each place that the teacher answers with is paired with one of ours."""
    corners, scores = theirs.corners, theirs.scores
    if not same_places:
        corners, scores = ours.corners.detach().clone(), torch.zeros_like(ours.scores)
    loss = ours.scores.new_zeros(())
    for image in range(len(scores)):
        best, taught = theirs.scores[image].amax(1).topk(min(_MOST_TAUGHT_PLACES, theirs.scores.shape[1]))
        places = taught = taught[(best > _LEAST_TAUGHT_SCORE) | (best == best[0])]
        if not same_places:
            places, taught = _paired(ours, theirs, image, taught)
            corners[image, places], scores[image, places] = theirs.corners[image, taught], theirs.scores[image, taught]
        weights, boxes = BOX_WEIGHT * theirs.scores[image, taught].amax(1).square(), theirs.corners[image, taught]
        if ours.prototypes is not None:
            some = slice(_MOST_TAUGHT_MASKS)
            masks = theirs.masks(image, taught[some]).sigmoid()
            masks = functional.interpolate(masks[None], ours.prototypes.shape[2:], mode="bilinear")[0]
            loss = loss + weights[some] @ _mask_errors(ours.masks(image, places[some]), masks, boxes[some])
        if ours.keypoints is not None and theirs.keypoints is not None:
            loss = loss + 4 * weights @ _point_errors(
                ours.keypoints[image, places], theirs.keypoints[image, taught], boxes
            )
    return loss / len(scores) + imitation_loss(ours.corners, ours.scores, corners, scores)


def _shape(box: Box) -> Any:
    assert box.shape, "a dataset for masks or keypoints gives them for each object that counts"
    return box.shape


@torch.no_grad()
def _assigned(corners: Tensor, scores: Tensor, truth: Tensor, one_to_one: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The places that answer for an object, which object that is, and the score that they should give it."""
    overlaps = box_iou(truth[:, :4], corners).nan_to_num().clamp_min(0).double()
    merits = (scores[:, truth[:, 4].long()].T + 1e-9).sqrt() * overlaps**_OVERLAP_POWER
    leading = merits.topk(1 if one_to_one else min(_PLACES_PER_OBJECT, len(corners))).indices
    closest, owners = (overlaps * torch.zeros_like(merits).scatter(1, leading, 1)).max(0)
    places = closest.nonzero()[:, 0]
    weights = merits / merits.amax(1, keepdim=True).clamp_min(1e-300) * overlaps.amax(1, keepdim=True)
    return places, owners[places], weights[owners[places], places].float()


@torch.no_grad()
def _paired(ours: Places, theirs: Places, image: int, taught: Tensor) -> tuple[Tensor, Tensor]:
    """One to one, so that an object keeps as many places as the teacher gives it. In the order of `taught`."""
    wanted, labels = theirs.scores[image, taught].max(1)
    likely = ours.scores[image].amax(1).topk(min(_OURS_PER_TAUGHT * len(taught) + 50, ours.scores.shape[1])).indices
    overlaps = box_iou(theirs.corners[image, taught], ours.corners[image, likely]).nan_to_num()
    affinity = overlaps * wanted[:, None] * (0.1 + ours.scores[image, likely][:, labels].T)
    pairs = linear_sum_assignment(affinity.cpu(), maximize=True)
    rows, columns = (torch.from_numpy(each).to(likely.device) for each in pairs)
    is_alike = (overlaps[rows, columns] > 0.2) | (rows == rows[0])
    return likely[columns[is_alike]], taught[rows[is_alike]]


def _mask_errors(logits: Tensor, wanted: Tensor, corners: Tensor) -> Tensor:
    """For each mask, the mean divergence within its box."""
    down, across = ((torch.arange(side, device=logits.device) + 0.5) / side for side in logits.shape[1:])
    left, top, right, bottom = corners[:, :, None].unbind(1)
    inside = ((top <= down) & (down <= bottom))[:, :, None] & ((left <= across) & (across <= right))[:, None]
    own = torch.special.entr(wanted) + torch.special.entr(1 - wanted)
    errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none") - own
    return (errors * inside).sum((1, 2)) / inside.sum((1, 2)).clamp_min(1)


def _point_errors(points: Tensor, wanted: Tensor, corners: Tensor) -> Tensor:
    """For each object, in shares of its size. A hidden keypoint may lie anywhere."""
    size = (corners[:, 2:] - corners[:, :2]).clamp_min(0.01).prod(1).sqrt()[:, None, None]
    visible = wanted[..., 2] if wanted.shape[2] > 2 else 1
    errors = gentle((points[..., :2] - wanted[..., :2]) / size).sum(2) * visible
    if points.shape[2] > 2:
        errors = errors + 0.1 * (points[..., 2] - visible).square()
    return errors.mean(1)
