"""The scenes of shapes.py, as each labelling tool would export them."""

import json
import shutil

import numpy as np
from PIL import Image

from tests.support import shapes, tiny
from tests.support.shapes import HEIGHT, WIDTH, save, write

FEW = {"train": 6, "val": 3}
SCENES = shapes.scenes(FEW)
PALETTE = [(0, 0, 0), *tiny.COLORS]


def roboflow_coco(folder):
    shapes.write_coco(folder, FEW)
    for split, name in (("train", "train"), ("val", "valid")):
        (folder / f"{split}2017").rename(folder / name)
        content = json.loads((folder / f"annotations/instances_{split}2017.json").read_text())
        content["categories"].insert(0, {"id": 0, "name": "shapes"})
        write(folder / name / "_annotations.coco.json", "\ufeff" + json.dumps(content))
    shutil.rmtree(folder / "annotations")


def voc(folder):
    for _, name, image, _, boxes in SCENES:
        save(image.resize((2 * WIDTH, 2 * HEIGHT)), folder / f"JPEGImages/{name}.JPG")
        objects = "".join(
            f"<object><name> {tiny.CLASSES[label]} </name><bndbox><xmin>{left}.0</xmin><ymin>{top}</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for left, top, right, bottom, label in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        write(
            folder / f"Annotations/{name}.xml", f"<annotation><filename>old.png</filename>{size}{objects}</annotation>"
        )
    for split in FEW:
        write(folder / f"ImageSets/Main/{split}.txt", "\r\n".join(name for own, name, *_ in SCENES if own == split))


def yolo(folder, place="{kind}/{split}", description="path: /elsewhere\ntrain: images/train\nval: images\\val"):
    for split, name, image, _, boxes in SCENES:
        save(image, folder / place.format(kind="images", split=split) / f"{name}.png")
        lines = [
            f"{label} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} "
            f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}"
            for left, top, right, bottom, label in boxes
        ]
        if lines:
            write(folder / place.format(kind="labels", split=split) / f"{name}.txt", "\r\n\r\n".join(lines))
    write(
        folder / "data.yaml", f"{description}\nnames:\n" + "".join(f"  {n}: {c}\n" for n, c in enumerate(tiny.CLASSES))
    )


def roboflow_yolo(folder):
    yolo(folder, "{split}/{kind}", "train: ../train/images\nval: ../valid/images\ntest: ../test/images")


def box_table(folder):
    lines = ["My boxes;;", "File Name;Class;X Min;Y Min;X Max;Y Max;Split"]
    for split, name, image, _, boxes in SCENES:
        save(image, folder / f"pictures/{name}.png")
        cells = [f"{tiny.CLASSES[box[4]]};{box[0]},0;{box[1]};{box[2]};{box[3]}" for box in boxes] or [";;;;"]
        lines += [f"C:\\data\\{name.upper()}.png;{each};{split.title()}" for each in cells]
    write(folder / "boxes.csv", "\r\n".join([*lines, ";;;;;;"]))


def labelme(folder):
    for split, name, image, _, boxes in SCENES:
        save(image, folder / split / f"{name}.png")
        drawn = [
            {"label": tiny.CLASSES[label], "shape_type": "polygon", "points": [[x, y], [far, y], [far, low], [x, low]]}
            for x, y, far, low, label in boxes
        ]
        write(folder / split / f"{name}.json", json.dumps({"imagePath": f"{name}.png", "shapes": drawn}))


def coco(folder):
    shapes.write_coco(folder, FEW)


def colored(mask):
    return Image.fromarray(np.array(PALETTE, np.uint8)[mask])


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([value for color in PALETTE for value in color])
    return image


def write_lists(folder):
    tiny.write_dataset(folder / "images", {"train": 2, "val": 1})
    for split in ("train", "val"):
        images = sorted(folder.glob(f"images/{split}/*/*"))
        lines = [f"{path.relative_to(folder)} {tiny.CLASSES.index(path.parent.name)}" for path in images]
        shapes.write(folder / f"{split}.txt", "\n".join(lines))


def write_colour_masks(folder):
    shapes.write_masks(folder, FEW, colored)
    legend = zip(["background", *tiny.CLASSES], PALETTE, strict=True)
    shapes.write(folder / "labelmap.txt", "\n".join("{}:{},{},{}::".format(name, *color) for name, color in legend))
