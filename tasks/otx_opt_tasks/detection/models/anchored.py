"""torchvision's one-stage detectors. A place holds 4 box values, its anchor's corners, and then logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from otx_opt import Network
from otx_opt_tasks.detection.boxes import Objects, as_array
from otx_opt_tasks.detection.models.detector import Detector, Selection

_BOX, _ANCHOR, _LOGITS = slice(4), slice(4, 8), slice(8, None)
_LARGEST_GROWTH = math.log(1000 / 16)


class AnchoredDetector(Detector):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layouts: dict[tuple[int, int], tuple[Tensor, list[int]]] = {}
        """By input size: the anchors, and how many each level has. Kept so that exports see them as a constant."""
        self._nearest: dict[tuple[int, int], Tensor] = {}

    @property
    def selection(self) -> Selection:
        return Selection(self.model.score_thresh, self.model.nms_thresh, self.model.detections_per_img)

    def forward(self, images: Tensor) -> Tensor:
        features = self.model.backbone(images)
        features = [features] if isinstance(features, Tensor) else list(features.values())
        heads = self.model.head(features)
        height, width = size = int(images.shape[2]), int(images.shape[3])
        if size not in self._layouts:
            anchors = self.model.anchor_generator(ImageList(images[:1], [size]), features)[0]
            counts = [int(level.shape[2] * level.shape[3]) for level in features]
            self._layouts[size] = anchors.detach() / anchors.new_tensor([width, height, width, height]), counts
        anchors = self._layouts[size][0].to(images.device).expand(images.shape[0], -1, -1)
        logits = [heads[key] for key in ("cls_logits", "bbox_ctrness") if key in heads]
        return torch.cat([heads["bbox_regression"], anchors, *logits], 2)

    def corners(self, raw: Tensor) -> Tensor:
        centres, sides = _centres_and_sides(raw[..., _ANCHOR])
        shifts, growths = (raw[..., _BOX] / raw.new_tensor(self.model.box_coder.weights)).split(2, -1)
        centres, halves = centres + shifts * sides, growths.clamp(max=_LARGEST_GROWTH).exp() * sides / 2
        return torch.cat([centres - halves, centres + halves], -1)

    def loss(self, raw: Tensor, targets: Sequence[Objects], network: Network) -> Tensor:
        size = network.working_size
        pixels = raw.new_tensor([size[1], size[0]] * 2)
        truth = [raw.new_tensor(as_array(objects)) for objects in targets]
        wanted = [{"boxes": each[:, :4] * pixels, "labels": each[:, 4].long()} for each in truth]
        heads = {"bbox_regression": raw[..., _BOX], "cls_logits": raw[..., _LOGITS]}
        losses = self._losses(wanted, heads, list(raw[..., _ANCHOR].detach() * pixels), size)
        return torch.stack(list(losses.values())).sum()

    def aligned(self, raw: Tensor, teacher: Tensor) -> Tensor:
        """At another input size, each anchor follows the teacher's that is most like it."""
        key = raw.shape[1], teacher.shape[1]
        if key[0] == key[1]:
            return teacher
        if key not in self._nearest:
            ours, theirs = (_for_comparison(each[0, :, _ANCHOR].detach().cpu()) for each in (raw, teacher))
            self._nearest[key] = torch.from_numpy(KDTree(theirs).query(ours)[1])
        return teacher[:, self._nearest[key]]

    def _losses(self, wanted: Any, heads: dict[str, Tensor], anchors: list[Tensor], size: Any) -> dict[str, Tensor]:
        return self.model.compute_loss(wanted, heads, anchors)


class RetinaDetector(AnchoredDetector):
    def scores(self, raw: Tensor) -> Tensor:
        return raw[..., _LOGITS].sigmoid()


class SsdDetector(AnchoredDetector):
    def scores(self, raw: Tensor) -> Tensor:
        """The background keeps its place, so that labels count as torchvision's do."""
        return torch.nn.functional.pad(raw[..., _LOGITS].softmax(-1)[..., 1:], (1, 0))

    def _losses(self, wanted: Any, heads: dict[str, Tensor], anchors: list[Tensor], size: Any) -> dict[str, Tensor]:
        matches = [
            self.model.proposal_matcher(box_iou(each["boxes"], own))
            if len(each["boxes"])
            else own.new_full((len(own),), -1, dtype=torch.long)
            for each, own in zip(wanted, anchors, strict=True)
        ]
        return self.model.compute_loss(wanted, heads, anchors, matches)


class FcosDetector(AnchoredDetector):
    """Its last logit says how near a place is to its object's centre."""

    def scores(self, raw: Tensor) -> Tensor:
        chances = raw[..., _LOGITS].sigmoid()
        return (chances[..., :-1] * chances[..., -1:] + 1e-12).sqrt()

    def corners(self, raw: Tensor) -> Tensor:
        centres, sides = _centres_and_sides(raw[..., _ANCHOR])
        return torch.cat([centres - raw[..., :2] * sides, centres + raw[..., 2:4] * sides], -1)

    def _losses(self, wanted: Any, heads: dict[str, Tensor], anchors: list[Tensor], size: Any) -> dict[str, Tensor]:
        heads = heads | {"cls_logits": heads["cls_logits"][..., :-1], "bbox_ctrness": heads["cls_logits"][..., -1:]}
        return self.model.compute_loss(wanted, heads, anchors, self._layouts[size][1])


def _centres_and_sides(corners: Tensor) -> tuple[Tensor, Tensor]:
    return (corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]


def _for_comparison(anchors: Tensor) -> Tensor:
    """Sizes count by their ratio, and enough that an anchor finds its like before a nearer one of another shape."""
    centres, sides = _centres_and_sides(anchors)
    return torch.cat([centres, sides.log() / 2], -1)
