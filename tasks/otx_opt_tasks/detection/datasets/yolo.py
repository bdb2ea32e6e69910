"""YOLO: a text file for each image, as Ultralytics, Roboflow and Darknet lay them out."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from otx_opt import (
    DataFolder,
    DatasetEntity,
    InputError,
    Row,
    Subset,
    first_line,
    image_size,
    name_key,
    read_text,
    read_yaml,
    some_of,
    subset_named,
)
from otx_opt_tasks.common.labels import MOST_CLASSES, NAME_FILES, read_labels
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

_BOX_LINE = re.compile(r"^\W*\d+(\.0*)?(\s+[-\d.,eE]+){4}", re.MULTILINE)
_SLACK = 1.05


def files_in(folder: DataFolder) -> list[Path]:
    """The description first, if there is one."""
    stems = {name_key(image.stem) for image in folder.images}
    texts = [
        path
        for path in folder.with_suffix(".txt")
        if path.name.lower() not in NAME_FILES
        and (name_key(path.stem) in stems or _BOX_LINE.match(read_text(path, "replace")[:200]))
    ]
    if not any(_BOX_LINE.search(read_text(path, "replace")) for path in texts):
        return []
    return [path for path in folder.with_suffix(".yaml", ".yml") if "names" in read_text(path, "replace")] + texts


def read(folder: DataFolder, files: list[Path], shapes: ShapeReader | None = None) -> DatasetEntity:
    descriptions = [path for path in files if path.suffix.lower() != ".txt"]
    if len(descriptions) > 1 and folder.chosen not in descriptions:
        raise InputError(f"{folder.root} has several YOLO files: {folder.listing(descriptions)}. Name one as --data.")
    described = folder.chosen if folder.chosen in descriptions else next(iter(descriptions), None)
    config = {str(key).lower(): value for key, value in read_yaml(described).items()} if described else {}
    listing = folder.named(*NAME_FILES)
    names = _names(config, described) if described else read_labels(listing, ()).names if listing else None

    texts = {path: _image_of(folder, path) for path in files if path not in descriptions}
    if missing := [path for path, image in texts.items() if image is None]:
        raise InputError(f"{len(missing)} label files have no image under {folder.root}: {folder.listing(missing)}.")
    labelled: dict[Path | None, Path] = {}
    for path, image in texts.items():
        if labelled.setdefault(image, path) != path:
            raise InputError(f"{labelled[image]} and {path} are both for {image}. Keep one.")

    collector, splits = Collector(folder), _splits(folder, config, described)
    rows = {image: _rows(labelled[image]) for images in splits.values() for image in images if image in labelled}
    has_keypoints = "kpt_shape" in config or _are_poses([values for own in rows.values() for _, _, values in own])

    def annotation(row: Row, label: float, values: list[float], image: Path) -> Annotation:
        box = _annotation(row, label, values, names, has_keypoints)
        if not shapes or shapes.takes_poses != has_keypoints or len(values) == 4:
            return box
        try:
            return *box[:3], shapes.from_yolo(values, config, image_size(image))
        except (TypeError, ValueError) as error:
            raise row.error(first_line(error)) from error

    for subset, images in splits.items():
        for image in images:
            collector.add_shares(image, subset, [annotation(*row, image) for row in rows.get(image, ())])
    if bare := [image for images in splits.values() for image in images if image not in labelled]:
        folder.notes.append(f"{len(bare)} images have no label file, and count as empty: {folder.listing(bare)}.")
    return collector.dataset(names)


def _image_of(folder: DataFolder, text: Path) -> Path | None:
    *parents, _ = folder.parts(text)
    subset = folder.subset_of(text)
    mirrored = "/".join(["images" if part == "labels" else part for part in parents] + [text.stem])
    return folder.find_image(mirrored, text, subset) or (
        None if "labels" in parents[:-1] else folder.find_image(text.stem, text, subset)
    )


def _names(config: dict[str, Any], path: Path) -> list[str]:
    names = config.get("names")
    if isinstance(names, dict) and {str(key) for key in names} == {str(index) for index in range(len(names))}:
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list) or not names:
        raise InputError(f"{path}: `names` should list the classes, or map 0, 1, 2 and so on to them.")
    if unquoted := [index for index, name in enumerate(names) if type(name) not in (str, int)]:
        raise InputError(f"{path}: YAML does not read the name of class {unquoted[0]} as text. Put it in quotes.")
    return [str(name) for name in names]


def _splits(folder: DataFolder, config: dict[str, Any], described: Path | None) -> dict[Subset, list[Path]]:
    by_folder: dict[Subset, list[Path]] = defaultdict(list)
    for image in folder.images:
        by_folder[folder.subset_of(image)].append(image)
    entries = {subset: value for key, value in config.items() if (subset := subset_named(key)) and value}
    if not entries:
        lists = folder.split_lists("")
        return {subset: folder.listed_images(path, subset) for subset, path in lists.items()} or by_folder

    splits = {}
    for subset, value in entries.items():
        places = value if isinstance(value, list) else [value]
        if not all(isinstance(place, str) for place in places):
            raise InputError(f"{described}: each split should be a path, or a list of paths.")
        found = {place: _images_at(folder, place, subset) for place in places}
        # Roboflow's `../valid/images` may be in a folder that has been renamed since.
        splits[subset] = [image for images in found.values() for image in images] or by_folder[subset]
        if absent := [place for place, images in found.items() if not images]:
            problem = f"{described} names {some_of(absent, 3)}, which is not under {folder.root}."
            if subset != Subset.TESTING and (len(places) > 1 or not splits[subset]):
                raise InputError(problem)
            folder.notes.append(problem + (" The split's own folder is read instead." if splits[subset] else ""))
    if splits.get(Subset.VALIDATION) == splits.get(Subset.TRAINING):
        splits.pop(Subset.VALIDATION, None)
    return splits


def _images_at(folder: DataFolder, place: str, subset: Subset) -> list[Path]:
    """The path may be relative to anything, or from another machine, so its longest ending that exists counts."""
    parts = [name_key(part) for part in PurePosixPath(place.replace("\\", "/")).parts if part not in ("/", "..")]
    if parts and parts[-1].endswith(".txt"):
        listing = folder.named(parts[-1])
        return folder.listed_images(listing, subset) if listing else []
    for start in range(max(len(parts), 1)):
        ending = "".join(f"/{part}" for part in parts[start:]) + "/"
        if start and ending == "/images/":
            break
        if found := [image for image in folder.images if ending in "/" + "/".join(folder.parts(image))]:
            return found
    return []


def _rows(path: Path) -> list[tuple[Row, float, list[float]]]:
    """Each with its class and its other numbers."""
    rows = (Row(path, number, line.split()) for number, line in enumerate(read_text(path).splitlines(), 1))
    return [
        (row, row.number(0), [row.number(column) for column in range(1, len(row.cells))]) for row in rows if row.cells
    ]


def _are_poses(lines: list[list[float]]) -> bool:
    """A pose is a box and then keypoints, as many in every line. A polygon's first corners do not make such a box."""
    if len({len(values) for values in lines}) != 1 or len(lines[0]) <= 4:
        return False
    numbers = np.array(lines)
    centres, halves, rest = numbers[:, None, :2], numbers[:, None, 2:4] / 2, numbers[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():  # each has a visibility
        return True
    if rest.shape[1] % 2 or (np.abs(centres - 0.5) + halves > _SLACK - 0.5).any():
        return False
    points = rest.reshape(len(lines), -1, 2)
    is_inside = (np.abs(points - centres) <= halves + _SLACK - 1).all(2) | (points == 0).all(2)
    return bool(is_inside.mean() >= 0.95)


def _annotation(
    row: Row, label: float, values: list[float], names: list[str] | None, has_keypoints: bool
) -> Annotation:
    values = values[:4] if has_keypoints else values
    if len(values) < 4 or len(values) % 2:
        raise row.error(f"it has {len(row.cells)} numbers. Valid: `class x y width height`, a pose, or a polygon")
    if max(values) > _SLACK:
        raise row.error(f"{max(values):g} is not a share of the image's size, between 0 and 1")
    if label != int(label) or not 0 <= label < (len(names) if names else MOST_CLASSES):
        raise row.error(f"there is no class {label:g}. They count from 0" + (f" to {len(names) - 1}" if names else ""))
    x, y, width, height = values[:4]
    box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    outline = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    return box if len(values) == 4 else outline, int(label), False
