"""Files that end in their own choice of boxes. Their raw outputs are rows of corners (0-1), score and label."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from otx_opt import Network
from otx_opt_tasks.detection.boxes import LABEL, SCORE
from otx_opt_tasks.detection.models.detector import Detector, rows_at

MOST_ROWS = 300


def rows_of(layout: str, outputs: Sequence[Tensor], size: tuple[int, int]) -> Tensor:
    """Best first, and always as many."""
    first, *others = (each.float() for each in outputs)
    columns = [each.reshape(1, -1, 1) for each in others]
    if layout == "caffe":
        rows = first.reshape(1, -1, 7)[..., [3, 4, 5, 6, 2, 1]]
    elif layout == "centres":
        rows = torch.cat(
            [first[..., :2] - first[..., 2:4] / 2, first[..., :2] + first[..., 2:4] / 2, first[..., 4:]], 2
        )
    elif layout == "corners":
        rows = first.reshape(1, -1, 6) / first.new_tensor([*size[::-1] * 2, 1, 1])
    elif layout == "bboxes":
        rows = torch.cat([first.reshape(1, -1, 4), *columns], 2)
    else:
        rows = torch.cat([first.reshape(1, -1, 5) / first.new_tensor([*size[::-1] * 2, 1]), *columns], 2)
    rows = nn.functional.pad(rows, (0, 0, 0, MOST_ROWS))
    return rows_at(rows, rows[..., SCORE].topk(MOST_ROWS).indices).reshape(-1, MOST_ROWS, 6)


class FinalRows(Detector):
    def __init__(self, model: nn.Module, layout: str = "boxes") -> None:
        super().__init__(model)
        self._layout = layout

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def count_classes(self, network: Network) -> int:
        return len(network.label_schema.labels) if network.label_schema else 0

    def detections(self, raw: Tensor, size: tuple[int, int]) -> tuple[Tensor, ...]:
        return raw[..., :LABEL] * raw.new_tensor([*size[::-1] * 2, 1]), raw[..., LABEL].long()

    def distillation_loss(self, raw: Tensor, teacher: Tensor, network: Network) -> Tensor:
        return (raw - teacher)[..., SCORE].square().sum() / len(raw)

    def as_given(self, raw: Tensor, network: Network) -> tuple[Tensor, ...]:
        assert network.interface
        if (count := network.interface.outputs[0].shape[-2]) > 0:
            raw = nn.functional.pad(raw[:, :count], (0, 0, 0, max(count - MOST_ROWS, 0)))
        near, far = raw[..., :2], raw[..., 2:4]
        if self._layout == "caffe":
            return (nn.functional.pad(raw[..., [LABEL, SCORE, 0, 1, 2, 3]], (1, 0)),)
        if self._layout == "centres":
            return (torch.cat([(near + far) / 2, far - near, raw[..., 4:]], 2),)
        if self._layout == "corners":
            return (raw * raw.new_tensor([*network.preprocessing.input_size[::-1] * 2, 1, 1]),)
        if self._layout == "bboxes":
            return raw[..., :4], raw[..., SCORE], raw[..., LABEL]
        return self.detections(raw, network.preprocessing.input_size)

    def from_given(self, outputs: Sequence[Tensor], network: Network) -> Any:
        return rows_of(self._layout, outputs, network.preprocessing.input_size)
