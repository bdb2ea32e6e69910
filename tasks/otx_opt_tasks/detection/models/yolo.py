"""YOLO's heads. The raw outputs are (images, values, places) in the input's pixels and, for masks, prototypes.

A place's values are its box, YOLOv5's objectness, a chance for each class, and then mask coefficients or keypoints.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from otx_opt import InnerResize, Network, Placing, all_of, one_or_all
from otx_opt_tasks.detection.boxes import LABEL, SCORE, Objects
from otx_opt_tasks.detection.models import yolo_losses
from otx_opt_tasks.detection.models.detector import Chosen, Detector, Selection, choose, rows_at
from otx_opt_tasks.detection.models.yolo_losses import Places

# Sorting every class of every place would take a tenth of a small model's time.
_MOST_PLACES, _MOST_CLASSES = 1000, 3
_SCORE_NOISE, _POSITION_NOISE = 0.3, 0.03


class Head(BaseModel):
    """Plain data, which is stored with the model."""

    classes: int
    coefficients: int = 0
    keypoints: tuple[int, int] = (0, 0)
    """How many, and the values of each: x, y and perhaps its chance to be visible."""
    objectness: bool = False
    corners: bool = False
    """A box is its corners, and not its centre and size."""
    in_shares: bool = False
    """Of the input's size, and not in pixels."""
    places_first: bool = False
    """In the file's own output."""
    final_rows: bool = False
    """The file itself makes the `selection`, and gives rows of corners, score, class and the rest."""
    one_class: bool = False
    """Only a place's best class is a candidate."""
    selection: Selection = Selection(least_score=0.001, nms_overlap=0.7, most=300)

    @property
    def first_extra(self) -> int:
        return 4 + self.objectness + self.classes


class _Gains(NamedTuple):
    """For each of a place's values: whether it counts pixels across, or down, and whether from the input's edge."""

    across: Tensor
    down: Tensor
    is_position: Tensor


class YoloDetector(Detector, Placing):
    def __init__(self, model: nn.Module, head: Head) -> None:
        super().__init__(model)
        self.head = head

    @property
    def selection(self) -> Selection:
        return self.head.selection

    def forward(self, images: Tensor) -> Any:
        return self.model(images)

    def count_classes(self, network: Network) -> int:
        return self.head.classes

    def placed_outside(self, outputs: tuple[Tensor, ...], resize: InnerResize) -> tuple[Tensor, ...]:
        """The places that a smaller input lacks come last, with a score of 0."""
        (values, *prototypes), kinds = outputs, self._kinds(outputs[0])
        assert resize.outer_size
        down, across = (outer / inner for outer, inner in zip(resize.outer_size, resize.size, strict=True))
        gain = 1 + kinds.across * (across - 1) + kinds.down * (down - 1)
        shift = kinds.is_position * (kinds.across * resize.trim[1] + kinds.down * resize.trim[0]) * gain
        missing = resize.output_shapes[0][1] - int(values.shape[2])
        return nn.functional.pad(values * gain[:, None] + shift[:, None], (0, missing)), *prototypes

    def places(self, raw: Any, size: tuple[int, int]) -> Places:
        (values, *prototypes), head = all_of(raw), self.head
        rows, (count, depth) = values.transpose(1, 2), head.keypoints
        scale = rows.new_tensor([1, 1] if head.in_shares else size[::-1])
        first, second, extras = rows[..., :2] / scale, rows[..., 2:4] / scale, rows[..., head.first_extra :]
        scores = rows[..., 4 + head.objectness : head.first_extra]
        return Places(
            torch.cat([first, second] if head.corners else [first - second / 2, first + second / 2], 2),
            scores * rows[..., 4:5] if head.objectness else scores,
            extras if prototypes else None,
            prototypes[0] if prototypes else None,
            extras.unflatten(2, (count, depth)) / rows.new_tensor([*size[::-1], 1][:depth]) if count else None,
        )

    def detections(self, raw: Any, size: tuple[int, int]) -> tuple[Tensor, ...]:
        """After `boxes` and `labels` come `coefficients` and `prototypes`, or `keypoints` with their visibility."""
        (values, *prototypes), (count, depth) = all_of(raw), self.head.keypoints
        chosen, extras = self._chosen(values, size)
        if count:
            points = extras.unflatten(2, (count, depth))
            return chosen.in_pixels(size), chosen.labels, nn.functional.pad(points, (0, 3 - depth), value=1)
        return chosen.in_pixels(size), chosen.labels, *((extras, *prototypes) if prototypes else ())

    def as_given(self, raw: Any, network: Network) -> tuple[Tensor, ...]:
        (values, *prototypes), size = all_of(raw), network.preprocessing.input_size
        if not self.head.final_rows:
            return values.transpose(1, 2) if self.head.places_first else values, *prototypes
        chosen, extras = self._chosen(values, size)
        rows = torch.cat([chosen.in_pixels(size), chosen.labels[..., None].float(), extras], 2)
        return rows * (chosen.scores[..., None] > 0), *prototypes

    def from_given(self, outputs: Sequence[Tensor], network: Network) -> Any:
        (rows, *prototypes), head = (each.float() for each in outputs), self.head
        if head.final_rows:
            near, far = rows[..., :2], rows[..., 2:4]
            scores = nn.functional.one_hot(rows[..., LABEL].long(), head.classes) * rows[..., SCORE, None]
            box = [near, far] if head.corners else [(near + far) / 2, far - near]
            rows = torch.cat([*box, scores, rows[..., LABEL + 1 :]], 2)
        return one_or_all([rows.transpose(1, 2) if head.final_rows or head.places_first else rows, *prototypes])

    def loss(self, raw: Any, targets: Sequence[Objects], network: Network) -> Tensor:
        places = self.places(raw, network.preprocessing.input_size)
        return yolo_losses.label_loss(places, targets, one_to_one=self.selection.nms_overlap >= 1)

    def distillation_loss(self, raw: Any, teacher: Any, network: Network) -> Tensor:
        ours, theirs = (self.places(each, network.preprocessing.input_size) for each in (raw, teacher))
        same_places = not network.edits.resize and ours.scores.shape == theirs.scores.shape and not self.head.in_shares
        return yolo_losses.distillation_loss(ours, theirs, same_places=same_places)

    def perturbed(self, raw: Any, noise: Any) -> Any:
        """A chance moves by its logit, and a position by a share of its box."""
        (values, *prototypes), (shakes, *others), head = all_of(raw), all_of(noise), self.head
        kinds, sides = self._kinds(values), (values[:, 2:4] - head.corners * values[:, :2]).abs().mean(1, keepdim=True)
        spread = torch.where((kinds.across + kinds.down)[:, None] > 0, _POSITION_NOISE * sides, 0)
        chances = (values.logit(1e-6) + _SCORE_NOISE * shakes).sigmoid()
        wrong = torch.where(spread > 0, values + spread * shakes, chances)
        if prototypes:
            wrong[:, head.first_extra :] = values[:, head.first_extra :]
        return one_or_all(
            [wrong, *(each + 0.1 * each.std() * own for each, own in zip(prototypes, others, strict=True))]
        )

    def _chosen(self, values: Tensor, size: tuple[int, int]) -> tuple[Chosen, Tensor]:
        """And what else their places hold."""
        head, has_nms = self.head, self.selection.nms_overlap < 1
        if int(values.shape[2]) > (places := _MOST_PLACES if has_nms else self.selection.most):
            best = values[:, 4 + head.objectness : head.first_extra].amax(1)
            likely = (best * values[:, 4] if head.objectness else best).topk(places, sorted=False).indices
            values = values.gather(2, likely[:, None].expand(-1, int(values.shape[1]), -1))
        corners, scores, *_ = self.places(values, size)
        chosen = choose(corners, scores, self.selection, 1 if head.one_class else _MOST_CLASSES if has_nms else None)
        return chosen, rows_at(values.transpose(1, 2), chosen.places)[..., head.first_extra :]

    def _kinds(self, values: Tensor) -> _Gains:
        head, (count, depth) = self.head, self.head.keypoints
        box = [(1, 0, 1), (0, 1, 1), (1, 0, head.corners), (0, 1, head.corners)]
        others = [(0, 0, 0)] * (head.first_extra - 4 + head.coefficients)
        kinds = box + others + [(1, 0, 1), (0, 1, 1), (0, 0, 0)][:depth] * count
        return _Gains(*torch.tensor(kinds, dtype=torch.float, device=values.device).unbind(1))
