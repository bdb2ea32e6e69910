"""Masks and keypoints: their labels, and their scores beside those of COCO's own evaluation."""

import json

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as codec

from otx_opt import Description, InputError, LabelSchemaEntity, Preprocessing, Region, Subset
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.instance_segmentation import InstanceSegmentationTask as Instances
from otx_opt_tasks.keypoints import KeypointsTask as Keypoints
from tests.support import layouts, shapes, yolo
from tests.support.shapes import HEIGHT, WIDTH

STEPS = Preprocessing(input_size=(HEIGHT, WIDTH), resize="stretch", crop_pct=1)
DESCRIPTION = Description("", LabelSchemaEntity.from_labels("abc"), STEPS)


def edited(folder, change, counts=layouts.FEW):
    for file in yolo.write_coco(folder, counts).glob("annotations/*"):
        content = json.loads(file.read_text(encoding="utf-8"))
        for number, each in enumerate(content["annotations"]):
            each["id"] = number + 1
            change(each)
        shapes.write(file, json.dumps(content))
    return folder


def as_runs(record, compressed):
    left, top, width, height = record["bbox"]
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[top : top + height, left : left + width] = 1
    plain = np.diff(np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2)), prepend=0).tolist()
    record["segmentation"] = {
        "size": [HEIGHT, WIDTH],
        "counts": codec.encode(pixels)["counts"].decode() if compressed else plain,
    }


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: yolo.write_coco(folder, layouts.FEW),
        lambda folder: edited(folder, lambda each: as_runs(each, True)),
        lambda folder: edited(folder, lambda each: as_runs(each, False)),
        lambda folder: yolo.write_labels(folder, "segment"),
    ],
)
def test_polygons_and_runs_give_the_same_masks(write, tmp_path):
    items = {item.media.stem: item for item in Instances.read_dataset(write(tmp_path))}
    for _, name, _, mask, _ in layouts.SCENES:
        found = sum((box.shape.pixels() * (box.label + 1) for box in items[name].target), np.zeros_like(mask))
        np.testing.assert_array_equal(found, mask)


def test_coco_and_yolo_give_the_same_keypoints(tmp_path):
    folders = yolo.write_coco(tmp_path / "a", layouts.FEW), yolo.write_labels(tmp_path / "b", "pose")
    expected = [np.reshape(yolo.keypoints(*box[:4]), (3, 3)) for *_, boxes in layouts.SCENES for box in boxes]
    for dataset in map(Keypoints.read_dataset, folders):
        found = [box.shape.points for item in sorted(dataset, key=lambda each: each.media.stem) for box in item.target]
        np.testing.assert_allclose(np.multiply(found, (WIDTH, HEIGHT, 1)), expected)


def test_a_mirrored_pose_swaps_its_sides(tmp_path):
    yolo.write_labels(tmp_path, "pose")
    shapes.write(tmp_path / "data.yaml", "names: [a, b, c]\nkpt_shape: [3, 3]\nflip_idx: [2, 1, 0]")
    pose = Keypoints.read_dataset(tmp_path)[0].target[0].shape
    x, y, _ = pose.points[2]
    assert pose.seen_in(Region(mirrored=True)).points[0][:2] == pytest.approx((1 - x, y))


@pytest.mark.parametrize("task", [Instances, Keypoints])
def test_boxes_alone_are_no_labels_for_them(task, tmp_path):
    dataset = task.read_dataset(shapes.write_coco(tmp_path, layouts.FEW))
    assert not dataset.has_labels
    assert "has boxes, but no" in dataset.notes[0]


@pytest.mark.parametrize(
    ("task", "change"),
    [
        (Instances, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [1, 2]}}),
        (Instances, {"segmentation": {"size": [2, 2], "counts": "o" * 40 + "1"}}),
        (Instances, {"segmentation": [[1, 2, 3]]}),
        (Instances, {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}),
        (Keypoints, {"keypoints": [1, 2]}),
    ],
)
def test_a_malformed_shape_is_refused_with_its_image(task, change, tmp_path):
    with pytest.raises(InputError, match=r"has a bad `\w+` for \w+\.png"):
        task.read_dataset(edited(tmp_path, lambda each: each.update(change)))


def guesses(objects, random):
    """Two rough detections of each object, as the outputs of a file."""
    corners = np.array([box[:4] for box in objects] * 2).reshape(-1, 4) * (WIDTH, HEIGHT, WIDTH, HEIGHT)
    corners = np.pad(corners + random.normal(0, 2.5, corners.shape), ((0, 4 - len(corners)), (0, 0))).clip(
        0, (WIDTH, HEIGHT) * 2
    )
    scores = np.sort(random.random(4))[::-1] * (corners[:, 2] > 0)
    labels = np.pad([box.label for box in objects] * 2, (0, 4 - 2 * len(objects))).astype(int)
    return np.column_stack([corners, scores])[None].astype(np.float32), labels[None]


@pytest.mark.parametrize("task", [DetectionTask, Instances, Keypoints])
def test_scores_are_cocos(task, tmp_path):
    random = np.random.default_rng(0)

    def vary(record):
        record["keypoints"] = [
            value for _ in range(17) for value in (*random.uniform(10, 50, 2), random.choice([0, 2]))
        ]
        if random.random() < 0.15:
            record["keypoints"] = [0] * 51
        record["keypoints"] = list(map(float, record["keypoints"]))
        record |= {
            "iscrowd": int(random.random() < 0.15),
            "num_keypoints": int(np.count_nonzero(record["keypoints"][2::3])),
        }

    items = task.read_dataset(edited(tmp_path, vary, {"train": 2, "val": 40})).get_subset(Subset.VALIDATION).items
    outputs, records = [], []
    for number, item in enumerate(items, 2):
        boxes, labels = guesses(item.target, random)
        coefficients, prototypes = (
            random.normal(0, 1, (1, 4, 2)).astype(np.float32),
            random.normal(0, 1, (1, 2, 16, 24)).astype(np.float32),
        )
        coefficients[..., 0], prototypes[:, 0] = 2, 1
        truth = [box.shape.points for box in item.target] * 2 if task is Keypoints else []
        points = np.pad(np.reshape(truth, (-1, 17, 3)), ((0, 4 - len(truth)), (0, 0), (0, 0))) * (WIDTH, HEIGHT, 1)
        points += random.normal(0, 1.5, points.shape)
        outputs.append(
            (boxes, labels, *{Instances: (coefficients, prototypes), Keypoints: (points[None],)}.get(task, ()))
        )
        logits = torch.nn.functional.interpolate(
            torch.tensor(np.tensordot(coefficients, prototypes[0], 1)), (HEIGHT, WIDTH), mode="bilinear"
        )
        down, across = np.indices((HEIGHT, WIDTH)) + 0.5
        for (left, top, right, bottom, score), label, own, pose in zip(
            boxes[0].tolist(), labels[0], logits[0].numpy(), points, strict=True
        ):
            pixels = (own > 0) & (left <= across) & (across < right) & (top <= down) & (down < bottom)
            shape = {
                DetectionTask: {"bbox": [left, top, right - left, bottom - top]},
                Instances: {"segmentation": codec.encode(np.asfortranarray(pixels, np.uint8))},
                Keypoints: {"keypoints": pose.ravel().tolist()},
            }[task]
            records += [{"image_id": number, "category_id": (1, 2, 7)[label], "score": score, **shape}] * (score > 0)

    truth = COCO(str(tmp_path / "annotations/instances_val2017.json"))
    kind = {DetectionTask: "bbox", Instances: "segm", Keypoints: "keypoints"}[task]
    (theirs := COCOeval_faster(truth, truth.loadRes(records), kind)).run()
    targets = [item.target for item in items]
    ours = task.metrics(DESCRIPTION.label_schema)[0].score(task.summarize(outputs, targets, DESCRIPTION), targets)
    assert 10 < ours < 90
    assert ours == pytest.approx(100 * theirs.stats[0], abs=0.01)


def test_agreement_counts_only_clear_differences():
    def outputs(*rows):
        padded = np.pad(np.array(rows, np.float32), ((0, 4 - len(rows)), (0, 0)))
        return padded[None, :, :5], padded[None, :, 5]

    original = outputs((0, 0, 20, 20, 0.9, 0), (40, 0, 60, 20, 0.6, 1), (0, 40, 20, 60, 0.2, 2))
    targets, metric = (
        [DetectionTask.own_target(original, DESCRIPTION, (WIDTH, HEIGHT))],
        DetectionTask.metric_without_labels(None),
    )

    def score(*rows):
        return metric.score(DetectionTask.summarize([outputs(*rows)], targets, DESCRIPTION), targets)

    assert score((0, 40, 20, 60, 0.7, 2), (1, 0, 20, 20, 0.6, 0), (40, 0, 60, 20, 0.2, 1)) == 100
    assert score((0, 0, 20, 20, 0.9, 0)) == pytest.approx(200 / 3)
    assert score((0, 0, 20, 20, 0.9, 0), (40, 0, 60, 20, 0.6, 2)) == 50
