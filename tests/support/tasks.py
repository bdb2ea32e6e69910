"""For each built-in task: a tiny model, its data, and options under which it learns that in seconds."""

from typing import ClassVar

from tests.support import layouts, shapes, tiny, yolo

LEARNING = {
    "learning_parameters.learning_rate": 3e-3,
    "learning_parameters.batch_size": 8,
    "learning_parameters.enable_early_stopping": False,
    "recipe.stages.fine_tune.modifiers.learning_rate.head_factor": 1,
}


class Classification:
    task, model, options = "classification", tiny.SPEC, tiny.OPTIONS | LEARNING
    epochs = 3
    other_layouts: ClassVar = {"lists": layouts.write_lists, "CSV": shapes.write_tags}

    @staticmethod
    def write_data(folder):
        tiny.write_dataset(folder, {"train": 16, "val": 8})


class MultiLabel(Classification):
    options: ClassVar = tiny.OPTIONS | LEARNING | {"preprocessing.resize": "stretch", "preprocessing.crop_pct": 1}
    epochs = 8
    write_data = staticmethod(shapes.write_tags)


class Detection:
    task, model, options = "detection", "python:tests.support.shapes:detector", LEARNING
    epochs = 12
    write_data = staticmethod(shapes.write_coco)
    other_layouts: ClassVar = {
        "Pascal VOC": layouts.voc,
        "YOLO": layouts.yolo,
        "LabelMe": layouts.labelme,
        "CSV": layouts.box_table,
    }


class Segmentation:
    task, model, options = "segmentation", "python:tests.support.shapes:segmenter", LEARNING
    epochs = 6
    write_data = staticmethod(shapes.write_masks)
    other_layouts: ClassVar = {
        "palette masks": lambda folder: shapes.write_masks(folder, layouts.FEW, layouts.with_palette),
        "colour masks": layouts.write_colour_masks,
        "LabelMe": layouts.labelme,
    }


class InstanceSegmentation:
    task, model, epochs = "instance_segmentation", "python:tests.support.yolo:segmenter", 16
    options: ClassVar = LEARNING | {"preprocessing.mean": 0, "preprocessing.std": 1}
    write_data = staticmethod(yolo.write_coco)
    other_layouts: ClassVar = {"YOLO": lambda folder: yolo.write_labels(folder, "segment"), "LabelMe": layouts.labelme}


class Keypoints(InstanceSegmentation):
    task, model, epochs = "keypoints", "python:tests.support.yolo:poser", 28
    other_layouts: ClassVar = {"YOLO": lambda folder: yolo.write_labels(folder, "pose")}
