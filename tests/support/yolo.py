"""A tiny model with a YOLO's parts and outputs, and files of it as Ultralytics would describe them."""

import json

import numpy as np
import onnx
import openvino as ov
import torch
import yaml
from torch import nn
from torchvision.ops import nms

from tests.support import layouts, shapes, tiny
from tests.support.shapes import HEIGHT, WIDTH

BINS, COEFFICIENTS, KEYPOINTS, ROWS = 6, 4, 3, 40
SIZE = (160, 96)
"""The scenes fill 64 of these rows."""


def unit(inputs, outputs, stride=1):
    return tiny.unit(inputs, outputs, stride, activation=nn.SiLU)


class SplitBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.inner, self.last = unit(width, 2 * width), unit(width, width), unit(3 * width, width)

    def forward(self, inputs):
        left, right = self.first(inputs).chunk(2, 1)
        return self.last(torch.cat([left, right, right + self.inner(right)], 1))


class Yolo(nn.Module):
    def __init__(self, task="detect"):
        super().__init__()
        self.task, self.extras = task, {"detect": 0, "segment": COEFFICIENTS, "pose": 3 * KEYPOINTS}[task]
        self.stem = nn.Sequential(unit(3, 16, 2), unit(16, 32, 2))
        self.levels = nn.ModuleList([nn.Sequential(unit(32, 32, 2), SplitBlock(32)), unit(32, 32, 2), unit(32, 32, 2)])
        self.heads = nn.ModuleList(nn.Conv2d(32, 4 * BINS + 3 + self.extras, 1) for _ in self.levels)
        for head in self.heads:
            head.bias.data[4 * BINS :][:3] = -4
        self.register_buffer("bins", torch.arange(float(BINS)).view(1, BINS, 1, 1))
        if task == "segment":
            self.prototypes = nn.Conv2d(32, COEFFICIENTS, 1)
        if task == "pose":
            self.kpt_shape = KEYPOINTS, 3

    def forward(self, images):
        maps = fine = self.stem(images)
        rows, cells = [], []
        for number, (level, head) in enumerate(zip(self.levels, self.heads, strict=True)):
            rows.append(head(maps := level(maps)).flatten(2))
            down, across = np.indices([int(side) for side in maps.shape[2:]]).reshape(2, -1) + 0.5
            cells.append([across, down, np.full(len(down), 8 << number)])
        table = images.new_tensor(np.concatenate(cells, 1))[None]
        centres, strides = table[:, :2], table[:, 2:]
        sides, logits, extras = (
            torch.cat(rows, 2).split([4 * BINS, 3, self.extras], 1)
            if self.extras
            else (*torch.cat(rows, 2).split([4 * BINS, 3], 1), None)
        )
        chances = sides.unflatten(1, (4, BINS)).transpose(1, 2).softmax(1)
        near, far = ((chances * self.bins).sum(1) if self.training else self._expected(chances)).split(2, 1)
        parts = [(centres + (far - near) / 2) * strides, (near + far) * strides, logits.sigmoid()]
        if self.task == "pose":
            points = extras.unflatten(1, (KEYPOINTS, 3))
            extras = torch.cat([(2 * points[:, :, :2] + centres) * strides, points[:, :, 2:].sigmoid()], 2).flatten(
                1, 2
            )
        values = torch.cat(parts + [extras] * bool(self.extras), 1)
        return (values, self.prototypes(fine)) if self.task == "segment" else values

    def _expected(self, chances):
        """Exports have a convolution here."""
        is_exported = torch.onnx.is_in_onnx_export() and torch.jit.is_tracing()
        return nn.functional.conv2d(chances, self.bins)[:, 0] if is_exported else (chances * self.bins).sum(1)


def detector():
    return Yolo()


def segmenter():
    return Yolo("segment")


def poser():
    return Yolo("pose")


class Choosing(nn.Module):
    """Ends in rows of corners, score, class and the rest: by NMS, or by the best scores alone."""

    def __init__(self, model, nms):
        super().__init__()
        self.model, self.nms = model, nms

    def forward(self, images):
        values = self.model(images)
        if not self.nms:
            values = torch.cat(
                [values[:, :2] - values[:, 2:4] / 2, values[:, :2] + values[:, 2:4] / 2, values[:, 4:]], 1
            )
        rows = values[0].T
        scores, labels = rows[:, 4:7].max(1)
        corners = (
            torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1) if self.nms else rows[:, :4]
        )
        rows = torch.cat([corners, scores[:, None], labels[:, None].float(), rows[:, 7:]], 1)
        if not self.nms:
            return rows[scores.topk(ROWS).indices][None]
        rows = rows[scores > 0.3]
        kept = rows[nms(rows[:, :4] + 1000 * rows[:, 5:6], rows[:, 4], 0.6)]
        return torch.cat([kept, rows.new_zeros(ROWS, rows.shape[1])])[:ROWS].reshape(1, ROWS, 6 + self.model.extras)


def metadata(task, **changes):
    own = {"kpt_shape": [KEYPOINTS, 3]} if task == "pose" else {}
    plain = {"description": "A tiny model", "stride": 32, "task": task, "batch": 1, "imgsz": list(SIZE)}
    return plain | {"names": dict(enumerate(tiny.CLASSES)), "args": {"nms": False}} | own | changes


def write_onnx(module, path, described, batch=1, **options):
    names = ["output0", "output1"][: 1 + (described.get("task") == "segment")]
    example = (torch.zeros(batch, 3, *SIZE),)
    torch.onnx.export(module.eval(), example, path, dynamo=False, input_names=["images"], output_names=names, **options)
    onnx.helper.set_model_props(model := onnx.load(path), {key: str(value) for key, value in described.items()})
    onnx.save(model, path)
    return path


def write_folder(onnx_file, folder, described):
    ov.save_model(ov.convert_model(onnx_file), folder / "best.xml")
    (folder / "metadata.yaml").write_text(yaml.safe_dump(described, allow_unicode=True), encoding="utf-8")
    return folder


def outline(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def keypoints(left, top, right, bottom):
    return [left, top, 2, (left + right) / 2, (top + bottom) / 2, 2, right, bottom, 2]


def write_coco(folder, counts=shapes.COUNTS):
    """With polygons and keypoints."""
    for file in shapes.write_coco(folder, counts).glob("annotations/*"):
        content = json.loads(file.read_text(encoding="utf-8"))
        for each in content["annotations"]:
            left, top, width, height = each["bbox"]
            corners = left, top, left + width, top + height
            each |= {"segmentation": [outline(*corners)], "keypoints": keypoints(*corners), "area": width * height}
        shapes.write(file, json.dumps(content))
    return folder


def write_labels(folder, task):
    layouts.yolo(folder, description="train: images/train\nval: images/val")
    for split, name, _, _, boxes in layouts.SCENES:
        lines = []
        for *corners, label in boxes:
            left, top, right, bottom = shares = np.divide(corners, (WIDTH, HEIGHT) * 2)
            box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            values = outline(*shares) if task == "segment" else box + keypoints(*shares)
            lines.append(" ".join(map(str, [label, *values])))
        shapes.write(folder / f"labels/{split}/{name}.txt", "\n".join(lines))
    return folder
