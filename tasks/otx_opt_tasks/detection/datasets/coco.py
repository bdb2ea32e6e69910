"""COCO's JSON, as COCO itself, CVAT and Roboflow lay it out."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from otx_opt import DataFolder, DatasetEntity, InputError, first_line, image_size, label_key, read_text, some_of
from otx_opt_tasks.detection.boxes import Shape
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

_OTHER_KINDS = re.compile(r"captions|image_info|labels_|panoptic|person_keypoints|stuff")
# pandas writes the id 7 as 7.0.
_Id = Annotated[str, AfterValidator(lambda text: text.removesuffix(".0"))]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Image(_Record):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(_Record):
    model_config = ConfigDict(extra="allow")

    id: int
    name: str


class _Annotation(_Record):
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False

    @model_validator(mode="before")
    @classmethod
    def _box_around_polygons(cls, record: Any) -> Any:
        """Some tools give a polygon no box."""
        if isinstance(record, dict) and not record.get("bbox") and isinstance(record.get("segmentation"), list):
            corners = np.hstack(record["segmentation"]).astype(float).reshape(-1, 2)
            return record | {"bbox": (*corners.min(0), *np.ptp(corners, axis=0))}
        return record


class _WholeAnnotation(_Annotation):
    model_config = ConfigDict(extra="allow")


class _File(_Record):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


class _WholeFile(_File):
    annotations: list[_WholeAnnotation] = []  # type: ignore[assignment]


def files_in(folder: DataFolder, shapes: ShapeReader | None = None) -> list[Path]:
    files = [path for path in folder.with_suffix(".json") if _holds(path, '"images"', '"categories"')]
    if shapes and shapes.takes_poses and (poses := [path for path in files if _holds(path, '"keypoints"')]):
        return poses
    plain = [path for path in files if path == folder.chosen or not _OTHER_KINDS.match(path.name)]
    return plain or [path for path in files if _holds(path, '"bbox"') and not _holds(path, '"segments_info"')]


def read(folder: DataFolder, files: list[Path], shapes: ShapeReader | None = None) -> DatasetEntity:
    contents = {
        subset: (path, _parse(path, _WholeFile if shapes else _File))
        for subset, path in folder.by_subset(files).items()
    }
    # Files that were exported one by one may number the same classes differently, so names are what count.
    categories: dict[str, _Category] = {}
    for _, (_, content) in sorted(contents.items()):
        # Roboflow's parent of all classes may share its name with one of them.
        used = {each.category_id for each in content.annotations}
        for category in sorted(content.categories, key=lambda each: each.id not in used):
            categories.setdefault(label_key(category.name), category)
    ordered = sorted(categories, key=lambda key: categories[key].id)

    collector = Collector(folder)
    for subset, (path, content) in contents.items():
        places = {category.id: ordered.index(label_key(category.name)) for category in content.categories}
        own = {category.id: category.model_dump() for category in content.categories}
        by_image: dict[str, list[_Annotation]] = defaultdict(list)
        for each in content.annotations:
            if each.category_id not in places:
                raise InputError(f"{path} has a box of category {each.category_id}, which it does not list.")
            by_image[each.image_id].append(each)
        ids = {image.id for image in content.images}
        if len(ids) < len(content.images):
            raise InputError(f"{path} gives several images the same id.")
        if unknown := by_image.keys() - ids:
            raise InputError(f"{path} has boxes for images that it does not list, with the ids {some_of(unknown, 3)}.")
        paths = folder.find_images((image.file_name for image in content.images), path, subset)
        for image in content.images:
            file = paths[image.file_name]
            found: list[Annotation] = []
            for each in by_image[image.id]:
                left, top, width, height = each.bbox
                shape = _shape(shapes, each, own[each.category_id], image, file, path) if shapes else None
                corners = left, top, left + width, top + height
                found.append((corners, places[each.category_id], bool(each.iscrowd), shape))
            collector.add_pixels(file, subset or folder.subset_of(file), found, (image.width or 0, image.height or 0))
    numbers = [categories[key].id for key in ordered]
    return collector.dataset(
        [categories[key].name for key in ordered], numbers if len(set(numbers)) == len(numbers) else None
    )


def _shape(
    shapes: ShapeReader, record: _Annotation, category: dict[str, Any], image: _Image, file: Path, source: Path
) -> Shape | None:
    size = (round(image.width), round(image.height)) if image.width and image.height else image_size(file)
    try:
        return shapes.from_coco(dict(record), category, size)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source} has a bad `{shapes.coco_key}` for {image.file_name}: {first_line(error)}."
        ) from error


def _holds(path: Path, *keys: str) -> bool:
    return all(map(read_text(path, "replace").__contains__, keys))


def _parse(path: Path, kind: type[_File]) -> _File:
    try:
        return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not valid COCO JSON. {place}{': ' if place else ''}{first['msg']}.") from error
