"""Detection, segmentation and CSV datasets, as their tools export them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from otx_opt import InputError, LabelSchemaEntity, Subset, Table
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.segmentation import SegmentationTask
from tests.support import shapes, tiny
from tests.support.layouts import (
    FEW,
    PALETTE,
    SCENES,
    box_table,
    coco,
    colored,
    roboflow_coco,
    roboflow_yolo,
    voc,
    with_palette,
    yolo,
)
from tests.support.shapes import HEIGHT, WIDTH, save, write

SUBSETS = {"train": Subset.TRAINING, "val": Subset.VALIDATION}


def boxes_of(dataset):
    def plain(box):
        return (*np.round(np.multiply(box[:4], (WIDTH, HEIGHT) * 2), 2), dataset.label_schema.names[box.label])

    return {(item.subset, item.media.stem): [plain(box) for box in item.target] for item in dataset}


EXPECTED_BOXES = {
    (SUBSETS[split], name): [(*box[:4], tiny.CLASSES[box[4]]) for box in boxes] for split, name, *_, boxes in SCENES
}


@pytest.mark.parametrize("export", [coco, roboflow_coco, voc, yolo, roboflow_yolo, box_table])
def test_every_box_layout_gives_the_same_objects(tmp_path, export):
    export(tmp_path)
    assert boxes_of(DetectionTask.read_dataset(tmp_path)) == EXPECTED_BOXES


@pytest.mark.parametrize("export", [coco, voc, yolo, box_table])
def test_a_missing_image_is_named(tmp_path, export):
    export(tmp_path)
    next(path for path in tmp_path.rglob("v1.*") if path.suffix.lower() in (".png", ".jpg")).unlink()
    with pytest.raises(InputError, match=r"(?i)v1\.(png|xml|txt)"):
        DetectionTask.read_dataset(tmp_path)


def test_a_namesake_in_another_split_does_not_stand_in(tmp_path):
    coco(tmp_path)
    (tmp_path / "val2017/v1.png").rename(tmp_path / "train2017/v1.png")
    with pytest.raises(InputError, match=r"v1\.png"):
        DetectionTask.read_dataset(tmp_path)


def test_annotations_cannot_name_files_outside_the_dataset(tmp_path):
    coco(tmp_path / "data")
    save(SCENES[0][2], tmp_path / "secret.png")
    path = tmp_path / "data/annotations/instances_val2017.json"
    for name in ("../../secret.png", str(tmp_path / "secret.png")):
        content = json.loads(path.read_text())
        content["images"][0]["file_name"] = name
        write(path, json.dumps(content))
        with pytest.raises(InputError, match="not under"):
            DetectionTask.read_dataset(tmp_path / "data")


def test_crowds_and_boxes_without_area_are_ordinary(tmp_path):
    coco(tmp_path)
    content = json.loads((path := tmp_path / "annotations/instances_train2017.json").read_text())
    content["annotations"][0]["iscrowd"] = 1
    content["annotations"].append({"image_id": 0, "category_id": 7, "bbox": [5, 5, 0, 9]})
    write(path, json.dumps(content))
    dataset = DetectionTask.read_dataset(tmp_path)
    assert boxes_of(dataset) == EXPECTED_BOXES
    assert sum(box.crowd for item in dataset for box in item.target) == 1
    assert "t0.png" in dataset.notes[0]


def test_two_layouts_are_ambiguous_until_a_file_is_named(tmp_path):
    box_table(tmp_path)
    write(tmp_path / "t0.xml", "<annotation><object><bndbox/></object></annotation>")
    with pytest.raises(InputError, match=r"several layouts: Pascal VOC \(t0.xml\) and CSV"):
        DetectionTask.read_dataset(tmp_path)
    assert boxes_of(DetectionTask.read_dataset(tmp_path / "boxes.csv")) == EXPECTED_BOXES


@pytest.mark.parametrize(
    ("line", "message"),
    [("3 0.5 0.5 0.1 0.1", "no class 3"), ("0 40 30 9 9", "not a share"), ("0 0.5 0.5 0.1", "4 numbers")],
)
def test_bad_yolo_lines_are_named(tmp_path, line, message):
    yolo(tmp_path)
    write(tmp_path / "labels/val/v1.txt", f"\n{line}")
    with pytest.raises(InputError, match=rf"v1\.txt, line 2: .*{message}"):
        DetectionTask.read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("task", "export", "message"),
    [
        (DetectionTask, shapes.write_masks, "holds 9 images, 9 masks.*Valid: COCO"),
        (SegmentationTask, shapes.write_coco, "holds 9 images, 2 .json files.*Valid: images/"),
        (ClassificationTask, shapes.write_coco, "--task detection"),
        (ClassificationTask, shapes.write_masks, "--task segmentation"),
    ],
)
def test_another_tasks_data_is_described(tmp_path, task, export, message):
    with pytest.raises(InputError, match=message):
        task.read_dataset(export(tmp_path, FEW))


@pytest.mark.parametrize(
    ("export", "known", "classes", "expected"),
    [
        (coco, None, 3, [0, 1, 2]),
        (coco, None, 4, [1, 2, 3]),
        (coco, None, 8, [1, 2, 7]),
        (roboflow_coco, None, 3, [0, 1, 2]),
        (coco, ["N/A", "красный", "other", "Green", "blue_sky"], 5, [4, 3, 1]),
    ],
)
def test_box_classes_find_the_models_outputs(tmp_path, export, known, classes, expected):
    export(tmp_path)
    schema = LabelSchemaEntity.from_labels(known) if known else None
    matched = DetectionTask.match_labels(DetectionTask.read_dataset(tmp_path), schema, classes)
    assert len(matched.label_schema.labels) == classes
    assert [[box.label for box in item.target] for item in matched] == [
        [expected[box[4]] for box in boxes] for *_, boxes in SCENES
    ]


def test_torch_datasets_of_boxes_and_masks():
    _, _, image, mask, boxes = SCENES[0]
    target = {"boxes": torch.tensor(boxes)[:, :4].float(), "labels": torch.tensor(boxes)[:, 4]}
    (found,) = DetectionTask.read_dataset([(image, target)])
    assert [(round(box.right * WIDTH), box.label) for box in found.target] == [(box[2], box[4]) for box in boxes]
    (found,) = SegmentationTask.read_dataset([(image, torch.from_numpy(mask)[None].long())])
    np.testing.assert_array_equal(found.target.load(), mask)


def read_masks(folder, **options):
    return SegmentationTask.configure(SegmentationTask.read_dataset(folder), SegmentationTask.options(**options))


@pytest.mark.parametrize(
    ("encode", "legend", "form"),
    [
        (Image.fromarray, None, None),
        (with_palette, None, None),
        (lambda mask: Image.fromarray(mask.astype(np.uint16)), None, None),
        (lambda mask: Image.fromarray(mask).convert("RGB"), None, None),
        (colored, "labelmap.txt", "{}:{},{},{}::"),
        (lambda mask: colored(mask).quantize(), "label_colors.txt", "{1} {2} {3}\t{0}"),
        (lambda mask: colored(mask).convert("RGBA"), "class_dict.csv", "{}; {}; {}; {}"),
    ],
)
def test_every_kind_of_mask_gives_the_same_classes(tmp_path, encode, legend, form):
    shapes.write_masks(tmp_path, FEW, encode)
    names = ["background", *tiny.CLASSES]
    if legend:
        lines = [form.format(name, *color) for name, color in zip(names, PALETTE, strict=True)]
        write(tmp_path / legend, "\r\n".join(["Name;R;G;B"] * legend.endswith("csv") + lines))
    dataset = read_masks(tmp_path)
    assert dataset.label_schema.names == names
    for item, (split, _, _, mask, _) in zip(dataset, SCENES, strict=True):
        assert item.subset == SUBSETS[split]
        np.testing.assert_array_equal(item.target.load(), mask)


def test_black_and_white_masks_are_two_classes(tmp_path):
    shapes.write_masks(tmp_path, FEW, lambda mask: Image.fromarray(np.uint8(255) * (mask > 0)))
    save(Image.fromarray(SCENES[1][3] > 0), tmp_path / "masks/train/t1.png")
    write(tmp_path / "classes.txt", "crack")
    dataset = read_masks(tmp_path)
    assert dataset.label_schema.names == ["background", "crack"]
    for item, scene in zip(dataset, SCENES, strict=True):
        np.testing.assert_array_equal(item.target.load(), scene[3] > 0)


@pytest.mark.parametrize(("value", "name", "options"), [(255, "", {}), (4, "Void", {}), (9, "", {"ignore_value": 9})])
def test_ignored_pixels(tmp_path, value, name, options):
    shapes.write_masks(
        tmp_path, FEW, lambda mask: Image.fromarray(np.where(np.arange(WIDTH) < 5, np.uint8(value), mask))
    )
    write(tmp_path / "classes.txt", "\n".join(["background", *tiny.CLASSES, name]))
    dataset = read_masks(tmp_path, **options)
    assert len(dataset.label_schema.labels) == 4
    np.testing.assert_array_equal(
        dataset[0].target.load(), np.where(np.arange(WIDTH) < 5, -1, SCENES[0][3].astype(int))
    )
    if options:
        with pytest.raises(InputError, match=r"has the value 9.*ignore_value=9"):
            read_masks(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "masks/val/v1.png").unlink(), r"no mask: images/val/v1\.png"),
        (lambda folder: (folder / "images/val/v1.png").unlink(), r"no image: masks/val/v1\.png"),
        (lambda folder: save(colored(SCENES[0][3]), folder / "masks/val/v1.png"), r"v1\.png has the colour"),
        (lambda folder: save(Image.new("L", (9, 30)), folder / "masks/val/v1.png"), "is 9x30, and its image is 96x64"),
        (lambda folder: Image.new("L", (96, 64)).save(folder / "masks/val/v1.png", "JPEG"), "is a JPEG"),
    ],
)
def test_bad_masks_are_named(tmp_path, damage, message):
    damage(shapes.write_masks(tmp_path, FEW))
    with pytest.raises(InputError, match=message):
        read_masks(tmp_path)


def labels_of(dataset):
    names = np.array(dataset.label_schema.names)
    return {item.media.stem: set(names[np.atleast_1d(item.target).astype(int)]) for item in dataset}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,label\nt0.png,cat\nt1,Cat\nt2.png,big dog", ["cat", "cat", "big dog"]),
        ("t0.png\tcat\nt1.png\tcat\nt2.png\tdog", ["cat", "cat", "dog"]),
        ("file;cat;dog\nt0.png;1;0\nt1.png;TRUE;FALSE\nt2.png;0;1", ["cat", "cat", "dog"]),
        ("file, cat, dog\nt0.png, 1, 1\nt1.png, 0, 0\nt2.png, 0, 1", ["cat|dog", "", "dog"]),
        ('image,tags\nt0.png,"cat, dog"\nt1.png,\nt2.png,dog', ["cat|dog", "", "dog"]),
        ("image,label\nt0.png,cat\nt0.png,dog\nt1.png,cat\nt2.png,dog", ["cat|dog", "cat", "dog"]),
    ],
)
def test_label_tables(tmp_path, text, expected):
    write(shapes.write_tags(tmp_path, {"train": 3}) / "labels.csv", text)
    dataset = ClassificationTask.read_dataset(tmp_path)
    assert labels_of(dataset) == {f"t{n}": set(each.split("|")) - {""} for n, each in enumerate(expected)}
    assert dataset.label_schema.multi_label == ("|" in expected[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\nt0.png,cat\nt9.png,dog", r"not under .*t9\.png"),
        ("image,label\nt0.png,cat\nt1.png,\nt2.png,dog", r"empty label: images/t1\.png"),
        ("image,age,city\nt0.png,31,Oslo", "line 2: the column 'age' holds '31'"),
        ("image,tags\nt0.png,haze primary\nt1.png,primary", "one class or several"),
        ("image,label,split\nt0.png,cat,holdout", "line 2: its split"),
    ],
)
def test_bad_label_tables(tmp_path, text, message):
    write(shapes.write_tags(tmp_path, {"train": 3}) / "labels.csv", text)
    with pytest.raises(InputError, match=message):
        ClassificationTask.read_dataset(tmp_path)


@given(
    st.lists(st.tuples(*[st.text('ab,; "é', min_size=1).map(str.strip).filter(bool)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_tables_give_back_what_a_spreadsheet_saved(tmp_path_factory, rows, delimiter, line_end):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if {delimiter, '"'} & set(cell) else cell

    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(line_end.join(delimiter.join(map(quoted, row)) for row in [("image", "label"), *rows]).encode())
    assert [tuple(row.cells) for row in Table(path).rows] == rows


def test_one_file_over_split_folders_keeps_the_splits(tmp_path):
    root = tmp_path / "training_data/face-mask-photos"
    for split, name, image, *_ in SCENES:
        save(image, root / f"{split}_images/{name}.png")
    write(root / "boxes.csv", "name,cell_type,xmin,ymin,xmax,ymax\n" + "".join(f"{s[1]},red,1,1,9,9\n" for s in SCENES))
    dataset = DetectionTask.read_dataset(tmp_path)
    assert boxes_of(dataset).keys() == EXPECTED_BOXES.keys()
    assert dataset.label_schema.names == ["red"]


def test_a_competitions_layout(tmp_path):
    for split, name, image, *_ in SCENES:
        save(image, tmp_path / f"{split.replace('val', 'test')}_images/{name}.png")
    write(tmp_path / "train.csv", "image_id,label\n" + "".join(f"t{n}.png,{n % 3}\n" for n in range(6)))
    write(tmp_path / "test.csv", "image_id\nv0.png")
    dataset = ClassificationTask.read_dataset(tmp_path)
    assert [(item.subset, item.target) for item in dataset] == [(Subset.TRAINING, n % 3) for n in range(6)]
    assert "test_images/v0.png" in dataset.notes[0]


def test_one_conflicting_row_does_not_make_data_multi_label(tmp_path):
    rows = "".join(f"t{n}.png,{'ab'[n % 2]}\n" for n in range(30))
    write(shapes.write_tags(tmp_path, {"train": 30}) / "labels.csv", f"image,label\n{rows}t0.png,b")
    with pytest.raises(InputError, match=r"different labels: images/t0\.png"):
        ClassificationTask.read_dataset(tmp_path)


def test_a_parent_category_with_a_classs_name_shifts_nothing(tmp_path):
    roboflow_coco(tmp_path)
    for path in tmp_path.rglob("*.json"):
        write(path, path.read_text("utf-8").replace('"shapes"', '"Green"'))
    assert DetectionTask.read_dataset(tmp_path).label_schema.names == tiny.CLASSES


def test_bare_indices_leave_room_for_a_background(tmp_path):
    yolo(tmp_path)
    (tmp_path / "data.yaml").unlink()
    dataset = DetectionTask.read_dataset(tmp_path)
    for known, first in ((None, 1), (LabelSchemaEntity.from_labels("abcd"), 0)):
        assert min(box.label for item in DetectionTask.match_labels(dataset, known, 4) for box in item.target) == first


@pytest.mark.parametrize(
    ("splits", "message"),
    [("train: [images/train, images/more]", "names images/more"), ("train: [[a, b]]", "a list of paths")],
)
def test_bad_yolo_splits(tmp_path, splits, message):
    yolo(tmp_path, description=splits)
    with pytest.raises(InputError, match=message):
        DetectionTask.read_dataset(tmp_path)


def test_grey_levels_need_a_legend(tmp_path):
    shapes.write_masks(tmp_path, FEW, lambda mask: Image.fromarray(255 - 85 * mask))
    (tmp_path / "classes.txt").unlink()
    with pytest.raises(InputError, match="grey levels"):
        read_masks(tmp_path)
    write(tmp_path / "labelmap.txt", "".join(f"c{n}:{255 - 85 * n},{255 - 85 * n},{255 - 85 * n}\n" for n in range(4)))
    np.testing.assert_array_equal(read_masks(tmp_path)[0].target.load(), SCENES[0][3])


@pytest.mark.parametrize(("export", "file"), [(coco, "annotations/instances_val2017.json"), (yolo, "data.yaml")])
def test_a_file_that_a_failed_export_left_empty_is_named(tmp_path, export, file):
    export(tmp_path)
    write(tmp_path / file, "")
    with pytest.raises(InputError, match=f"{file} is empty"):
        DetectionTask.read_dataset(tmp_path)


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("points", ["0.45 0.5 2 0 0 0", "0.45 0.5 0.55 0.4", "0.45 0.5 2 0.5 0.5 1 0 0 0"])
def test_the_keypoints_of_a_yolo_pose_are_no_polygon(tmp_path, points, described):
    shapes.save(Image.new("RGB", (20, 10)), tmp_path / "images/train/a.png")
    shapes.write(tmp_path / "labels/train/a.txt", f"0 0.5 0.5 0.2 0.4 {points}")
    if described:
        shapes.write(tmp_path / "data.yaml", "names: [person]\nkpt_shape: [2, 3]")
    assert DetectionTask.read_dataset(tmp_path)[0].target[0][:4] == pytest.approx((0.4, 0.3, 0.6, 0.7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, width, height: [x / WIDTH, y / HEIGHT, width / WIDTH, height / HEIGHT], "normalized"),
        (lambda x, y, width, height: [x, y, x + width, y + height], "two corners"),
        (lambda *box: [4 * each for each in box], "another size"),
    ],
)
def test_boxes_of_another_convention_are_named(tmp_path, change, message):
    coco(tmp_path)
    for path in tmp_path.rglob("*.json"):
        content = json.loads(path.read_text())
        content["annotations"] = [each | {"bbox": change(*each["bbox"])} for each in content["annotations"]]
        write(path, json.dumps(content))
    with pytest.raises(InputError, match=message):
        DetectionTask.read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        (DetectionTask, "image,x,y,width,height\nt0.png,5,5,96,64", "are the image's size"),
        (DetectionTask, "image,xmin,ymin,xmax,ymax,frame\nt0.png,5,5,9,9,17", "whether frame holds the class"),
        (DetectionTask, "image,xmin,ymin,xmax,ymax\nt0.png,50,40,9,9", "probably a width and a height"),
        (ClassificationTask, "image,caption\nt0.png,a red box", r"none of its columns \(image, caption\)"),
    ],
)
def test_a_table_is_not_guessed_at(tmp_path, task, text, message):
    write(shapes.write_tags(tmp_path, {"train": 1}) / "labels.csv", text)
    with pytest.raises(InputError, match=message):
        task.read_dataset(tmp_path)


def test_whole_numbers_as_pandas_writes_them(tmp_path):
    coco(tmp_path)
    for path in tmp_path.glob("annotations/*.json"):
        content = json.loads(path.read_text())
        for each in content["annotations"]:
            each.update(image_id=float(each["image_id"]), category_id=float(each["category_id"]))
        path.write_text(json.dumps(content))
    assert boxes_of(DetectionTask.read_dataset(tmp_path)) == EXPECTED_BOXES


def test_json_lines_take_whole_classes_and_finite_boxes(tmp_path):
    save(Image.new("RGB", (20, 20)), tmp_path / "a.png")
    line = '{"file_name": "a.png", "objects": {"bbox": [[%s, 2, 8, 8]], "category": [1.0]}}'
    write(tmp_path / "metadata.jsonl", line % 2)
    assert [box[:5] for box in DetectionTask.read_dataset(tmp_path).items[0].target] == [(0.1, 0.1, 0.5, 0.5, 1)]
    write(tmp_path / "metadata.jsonl", line % "NaN")
    with pytest.raises(InputError, match="nan is no coordinate"):
        DetectionTask.read_dataset(tmp_path)


def test_a_table_of_corners_and_sizes_is_not_read_as_classes(tmp_path):
    save(Image.new("RGB", (20, 20)), tmp_path / "a.png")
    write(tmp_path / "boxes.csv", "image,label,x,y,box_width,box_height\na.png,cat,2,2,8,8")
    with pytest.raises(InputError, match="detection"):
        ClassificationTask.read_dataset(tmp_path)


def test_a_tables_class_ids_are_the_models_outputs(tmp_path):
    rows = "".join(f"t{number}.png,{label},0.9,5,5,9,9\n" for number, label in enumerate((0, 2, 2)))
    write(shapes.write_tags(tmp_path, {"train": 3}) / "labels.csv", f"image,class_id,score,xmin,ymin,xmax,ymax\n{rows}")
    matched = DetectionTask.match_labels(DetectionTask.read_dataset(tmp_path), None, 3)
    assert [item.target[0].label for item in matched] == [0, 2, 2]


def test_one_folder_of_images_beside_their_boxes_is_no_class(tmp_path):
    shapes.write_coco(tmp_path, {"train": 3})
    (tmp_path / "annotations/instances_train2017.json").rename(tmp_path / "boxes.json")
    (tmp_path / "annotations").rmdir()
    with pytest.raises(InputError, match=r"holds boxes \(COCO\).*--task detection"):
        ClassificationTask.read_dataset(tmp_path)


def test_masks_with_soft_edges_are_black_and_white(tmp_path):
    blurred = ImageFilter.GaussianBlur(1)
    shapes.write_masks(tmp_path, FEW, lambda mask: Image.fromarray(np.uint8(255) * (mask > 0)).filter(blurred))
    (tmp_path / "classes.txt").unlink()
    for item, scene in zip(read_masks(tmp_path), SCENES, strict=True):
        assert np.mean(item.target.load() == (scene[3] > 0)) > 0.995


def test_masks_without_names_may_count_from_one(tmp_path):
    shapes.write_masks(tmp_path, FEW, lambda mask: Image.fromarray(mask + 1))
    (tmp_path / "classes.txt").unlink()
    for classes, first in ((4, 0), (5, 1)):
        matched = SegmentationTask.match_labels(read_masks(tmp_path), None, classes)
        np.testing.assert_array_equal(matched[0].target.load(), SCENES[0][3] + first)
