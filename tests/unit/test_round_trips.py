"""A random dataset, written in each layout and each encoding, is read back the same."""

import csv
import io
import json
from collections import Counter
from urllib.parse import quote
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from otx_opt import Subset
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.segmentation import SegmentationTask
from tests.support.shapes import save

SPLITS = {"train": Subset.TRAINING, "val": Subset.VALIDATION}
NAMES = ["crème & co", "license_plate", "sea lion"]
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@st.composite
def scenes(draw):
    """Each has a split, a name, a size, and boxes of corners and a class, which do not overlap."""
    found = []
    for number in range(draw(st.integers(4, 6))):
        cells, height = draw(st.integers(1, 3)), draw(st.integers(20, 40))
        corners = st.tuples(st.integers(0, 8), st.integers(0, 8), st.integers(11, 19), st.integers(11, 19))
        boxes = [(np.add(draw(corners), (20 * cell, 0) * 2).tolist(), (number + cell) % 3) for cell in range(cells)]
        found.append((list(SPLITS)[number % 2], f"my é{number}", (20 * cells, height), boxes))
    return found


class Folder:
    def __init__(self, root, encoding):
        self.root, self.encoding = root, encoding

    def image(self, name, size):
        save(Image.new("RGB", size), self.root / name)

    def text(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, self.encoding, newline="\r\n")

    def json(self, name, *records):
        self.text(name, "\n".join(json.dumps(each, ensure_ascii=False) for each in records))

    def table(self, name, rows):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        self.text(name, text.getvalue())


def sized(corners):
    return [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]]


def coco(folder, scenes, file_name=lambda name: name):
    for split in SPLITS:
        own = [scene for scene in scenes if scene[0] == split]
        images = [{"id": name, "file_name": file_name(f"{name}.png"), "width": None} for _, name, *_ in own]
        boxes = [
            {"image_id": name, "category_id": label, "bbox": sized(box)}
            for _, name, _, each in own
            for box, label in each
        ]
        categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
        folder.json(f"{split}/result.json", {"images": images, "annotations": boxes, "categories": categories})
    for split, name, size, _ in scenes:
        folder.image(f"{split}/images/{name}.png", size)


def label_studio_coco(folder, scenes):
    coco(folder, scenes, lambda name: f"/data/local-files/?d=store/{quote(name)}")


def voc(folder, scenes):
    for split, name, size, boxes in scenes:
        folder.image(f"{split}/JPEGImages/{name}.jpg", size)
        folder.image(f"{split}/AnnotationsVisualization/{name}.jpg", size)
        corners = "".join(f"<v:{name}>\n {{}}\n</v:{name}>" for name in ("xmin", "ymin", "xmax", "ymax"))
        form = f"<v:Object><!-- drawn --><v:name>{{}}</v:name><v:bndbox>{corners}</v:bndbox></v:Object>"
        objects = "".join(form.format(escape(NAMES[label]), *box) for box, label in boxes)
        start = f'<?xml version="1.0" encoding="{folder.encoding.removesuffix("-sig")}"?>\n'
        folder.text(
            f"{split}/Annotations/{name}.xml", f'{start}<v:annotation xmlns:v="urn:voc">{objects}</v:annotation>'
        )


def yolo(folder, scenes):
    for split, name, size, boxes in scenes:
        folder.image(f"images/{split}/{name}.png", size)
        rows = [
            [label, *np.divide([(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, *sized(box)[2:]], size * 2)]
            for box, label in boxes
        ]
        folder.text(f"labels/{split}/{name}.txt", "\n".join(" ".join(map(str, row)) for row in rows))
    folder.text("data.yaml", f"names: {json.dumps(NAMES)}")


def labelme(folder, scenes):
    for split, name, size, boxes in scenes:
        folder.image(f"{split}/{name}.png", size)
        shapes = [{"label": "landmark", "shape_type": "point", "points": [[1, 1]]}]
        for (left, top, right, bottom), label in boxes:
            corners = (
                [[right, bottom], [left, top]]
                if label
                else [[left, top], [right, top], [right, bottom], [left, bottom]]
            )
            shapes.append({"label": NAMES[label], "shape_type": "Rectangle" if label else "polygon", "points": corners})
        folder.json(f"{split}/{name}.json", {"imagePath": f"..\\old\\{name}.png", "imageData": None, "shapes": shapes})


def box_table(folder, scenes):
    rows = [
        ["Boxes", " batch 2"],
        ["image", "width", "height", "x", "y", "box_width", "box_height", "class_id", "phase"],
    ]
    for split, name, size, boxes in scenes:
        folder.image(f"all/{name}.png", (2 * size[0], 2 * size[1]))
        rows += [[f"{name}.png", *size, *sized(box), label, split] for box, label in boxes]
    folder.table("boxes.csv", rows)
    folder.text("classes.txt", "\n".join(NAMES))


def label_studio_table(folder, scenes):
    rows = [["annotation_id", "id", "image", "label"]]
    for number, (split, name, size, boxes) in enumerate(scenes):
        folder.image(f"{split}/{name}.png", size)
        keys = ("x", "y", "width", "height")
        regions = [
            dict(zip(keys, 100 * np.divide(sized(box), size * 2), strict=True), rectanglelabels=[NAMES[label]])
            for box, label in boxes
        ]
        rows.append([number, number, f"/data/upload/1/{quote(name)}.png", json.dumps(regions)])
    folder.table("project-1.csv", rows)


def metadata_lines(folder, scenes):
    for split in SPLITS:
        records = []
        for _, name, size, boxes in (scene for scene in scenes if scene[0] == split):
            folder.image(f"{split}/{name}.png", size)
            objects = {"bbox": [sized(box) for box, _ in boxes], "category": [NAMES[label] for _, label in boxes]}
            records.append({"file_name": f"{name}.png", "objects": objects})
        folder.json(f"{split}/metadata.jsonl", *records)


def read_back(task, write, scenes, encoding, tmp_path_factory):
    write(folder := Folder(tmp_path_factory.mktemp("layout"), encoding), scenes)
    dataset = task.configure(task.read_dataset(folder.root), task.options())
    assert Counter(item.subset for item in dataset) == Counter(SPLITS[scene[0]] for scene in scenes)
    by_name = {item.media.stem: item.target for item in dataset}
    return dataset.label_schema.names, [by_name[scene[1]] for scene in scenes]


@pytest.mark.parametrize(
    "write", [coco, label_studio_coco, voc, yolo, labelme, box_table, label_studio_table, metadata_lines]
)
@settings(max_examples=12)
@given(scenes(), ENCODINGS)
def test_boxes(tmp_path_factory, write, scenes, encoding):
    names, targets = read_back(DetectionTask, write, scenes, encoding, tmp_path_factory)
    for (*_, size, boxes), found in zip(scenes, targets, strict=True):
        assert [(np.multiply(box[:4], size * 2).round(3).tolist(), names[box.label]) for box in found] == [
            (box, NAMES[label]) for box, label in boxes
        ]


def class_folders(folder, scenes):
    for split, name, size, boxes in scenes:
        folder.image(f"{split}/{NAMES[boxes[0][1]]}/{name}.png", size)
    (folder.root / "train/up").symlink_to("..")
    (folder.root / f"train/{NAMES[0]}/again").symlink_to("../..")


def lists(folder, scenes):
    for split in SPLITS:
        folder.text(
            f"{split}.txt", "\n".join(f"all/{name}.png {boxes[0][1]}" for own, name, _, boxes in scenes if own == split)
        )
    for _, name, size, _ in scenes:
        folder.image(f"all/{name}.png", size)
    folder.text("classes.txt", "\n".join(NAMES))


def label_table(folder, scenes):
    rows = [[f"{name}.png", f"{boxes[0][1]},0", split] for split, name, _, boxes in scenes]
    folder.table("labels.csv", [["Labels", " batch 3", ""], ["image", "label", "partition"], *rows])
    for _, name, size, _ in scenes:
        folder.image(f"images/{name}.png", size)
    folder.text("classes.txt", "\n".join(NAMES))


def choices(folder, scenes):
    rows = [[1, NAMES[boxes[0][1]], 9, f"/data/upload/1/{quote(name)}.png", 1.5] for _, name, _, boxes in scenes]
    folder.table("project-1.csv", [["annotator", "choice", "id", "image", "lead_time"], *rows])
    for split, name, size, _ in scenes:
        folder.image(f"{split}/{name}.png", size)


def label_lines(folder, scenes):
    for split in SPLITS:
        own = [scene for scene in scenes if scene[0] == split]
        folder.json(
            f"{split}/metadata.jsonl",
            *({"file_name": f"{s[1]}.png", "label": NAMES[s[3][0][1]], "text": "a"} for s in own),
        )
    for split, name, size, _ in scenes:
        folder.image(f"{split}/{name}.png", size)


@pytest.mark.parametrize("write", [class_folders, lists, label_table, choices, label_lines])
@settings(max_examples=12)
@given(scenes(), ENCODINGS)
def test_classes(tmp_path_factory, write, scenes, encoding):
    names, targets = read_back(ClassificationTask, write, scenes, encoding, tmp_path_factory)
    assert [names[each] for each in targets] == [NAMES[boxes[0][1]] for *_, boxes in scenes]


def painted(size, boxes):
    mask = np.zeros(size[::-1], np.uint8)
    for (left, top, right, bottom), label in boxes:
        mask[top : bottom + 1, left : right + 1] = label + 1
    return mask


def masks(image, mask, first=0):
    def write(folder, scenes):
        for split, name, size, boxes in scenes:
            folder.image(f"{split}/{image.format(name)}", size)
            save(Image.fromarray(painted(size, boxes) + first), folder.root / split / mask.format(name))
            folder.image(f"{split}/SegmentationClassVisualization/{name}.jpg", size) if "JPEG" in image else None
        folder.text("class_names.txt", "\n".join(["_background_", *NAMES]))

    return write


@pytest.mark.parametrize(
    "write",
    [
        masks("images/{}.png", "masks/{}.png"),
        masks("images/{}.png", "trimaps/{}.png", first=1),
        masks("images/{}.png", "ground_truth/truth-{}_manual1.png"),
        masks("{}.jpg", "{}_seg.png"),
        masks("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        labelme,
    ],
)
@settings(max_examples=12)
@given(scenes(), ENCODINGS)
def test_masks(tmp_path_factory, write, scenes, encoding):
    names, targets = read_back(SegmentationTask, write, scenes, encoding, tmp_path_factory)
    assert names[1:] == NAMES
    for (*_, size, boxes), found in zip(scenes, targets, strict=True):
        np.testing.assert_array_equal(found.load(), painted(size, boxes))
