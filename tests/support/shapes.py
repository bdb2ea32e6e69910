"""Coloured rectangles on noise, and tiny models that learn to find them."""

import json

import numpy as np
from PIL import Image
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

from tests.support import tiny

WIDTH, HEIGHT = 96, 64
COUNTS = {"train": 48, "val": 16}


def scene(random):
    """An image, its mask with 0 for the background, and its boxes as (left, top, right, bottom, class)."""
    pixels, mask, boxes = random.normal(120, 12, (HEIGHT, WIDTH, 3)), np.zeros((HEIGHT, WIDTH), np.uint8), []
    for start in (0, WIDTH // 2):
        if random.random() < 0.85:
            width, height, label = (int(random.integers(*bounds)) for bounds in ((22, 36), (22, 36), (0, 3)))
            left, top = start + int(random.integers(WIDTH // 2 - width)), int(random.integers(HEIGHT - height))
            pixels[top : top + height, left : left + width] += np.array(tiny.COLORS[label]) - 120
            mask[top : top + height, left : left + width] = label + 1
            boxes.append((left, top, left + width, top + height, label))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask, boxes


def scenes(counts=COUNTS):
    random = np.random.default_rng(0)
    return [(split, f"{split[0]}{number}", *scene(random)) for split in counts for number in range(counts[split])]


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_coco(folder, counts=COUNTS, ids=(1, 2, 7)):
    categories = [{"id": number, "name": name} for number, name in zip(ids, tiny.CLASSES, strict=True)]
    files = {split: {"images": [], "annotations": [], "categories": categories} for split in counts}
    for number, (split, name, image, _, boxes) in enumerate(scenes(counts)):
        save(image, folder / f"{split}2017/{name}.png")
        files[split]["images"].append({"id": number, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT})
        files[split]["annotations"] += [
            {"image_id": number, "category_id": ids[label], "bbox": [left, top, right - left, bottom - top]}
            for left, top, right, bottom, label in boxes
        ]
    for split, content in files.items():
        write(folder / f"annotations/instances_{split}2017.json", json.dumps(content))
    return folder


def write_masks(folder, counts=COUNTS, encode=Image.fromarray):
    for split, name, image, mask, _ in scenes(counts):
        save(image, folder / f"images/{split}/{name}.png")
        save(encode(mask), folder / f"masks/{split}/{name}.png")
    write(folder / "classes.txt", "\n".join(["background", *tiny.CLASSES]))
    return folder


def write_tags(folder, counts=COUNTS):
    lines = ["image,labels,split"]
    for split, name, image, _, boxes in scenes(counts):
        save(image, folder / f"images/{name}.png")
        lines.append(f"{name}.png,{';'.join(tiny.CLASSES[box[4]] for box in boxes)},{split}")
    write(folder / "labels.csv", "\n".join(lines))
    return folder


def backbone():
    layers = nn.Sequential(tiny.unit(3, 32, 2), tiny.unit(32, 64, 2), tiny.Residual(64), tiny.unit(64, 32, 2))
    layers.out_channels = 32
    return layers


def detector():
    head = FCOSHead(32, 1, 3, num_convs=1)
    return FCOS(backbone(), 3, min_size=HEIGHT, anchor_generator=AnchorGenerator([(8,)], [(1.0,)]), head=head)


def segmenter():
    return nn.Sequential(backbone(), nn.Conv2d(32, 4, 1), nn.Upsample(scale_factor=8, mode="bilinear"))
