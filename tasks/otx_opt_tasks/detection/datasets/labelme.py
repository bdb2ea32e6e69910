"""LabelMe's shapes as objects. Those of one label and one group are the parts of one object."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from otx_opt import DataFolder, DatasetEntity, InputError, first_line
from otx_opt_tasks.common import labelme
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

files_in = labelme.files_in


def read(folder: DataFolder, files: list[Path], shapes: ShapeReader | None = None) -> DatasetEntity:
    collector = Collector(folder)
    for image, subset, drawing in labelme.drawings(folder, files):
        objects, size, found = defaultdict(list), drawing.size(image), list[Annotation]()
        for place, shape in enumerate(each for each in drawing.shapes if each.label != labelme.IGNORED_LABEL):
            objects[shape.label, -1 - place if shape.group_id is None else shape.group_id].append(shape)
        for (label, _), parts in objects.items():
            corners = np.concatenate([part.outline for part in parts])
            polygons = [np.ravel(part.outline).tolist() for part in parts if part.shape_type != "rectangle"]
            try:
                own = (
                    shapes.from_coco({"segmentation": polygons}, {}, size)
                    if shapes and not shapes.takes_poses
                    else None
                )
            except ValueError as error:
                raise InputError(f"The shapes of {image} are bad: {first_line(error)}.") from error
            found.append(([*corners.min(0).tolist(), *corners.max(0).tolist()], label, False, own))
        collector.add_pixels(image, subset, found, size)
    return collector.dataset(labelme.listed_names(folder))
