"""Tables with a row for each box, in pixels, or with a row for each image and its boxes as JSON."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from otx_opt import DataFolder, DatasetEntity, JsonLines, Row, Subset, Table, first_line, image_size, read_text, some_of
from otx_opt_tasks.common.labels import MOST_CLASSES, NAME_FILES, read_labels
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector
from otx_opt_tasks.detection.datasets.shapes import ShapeReader

_BOX_HEADER = re.compile(
    r"(?<![a-z])(c?x[_ ]?(min|1|cent(er|re))?|bbox|left|rectanglelabels)(?![a-z0-9])", re.IGNORECASE
)
_LABELS = ("label", "labels", "labelname", "class", "classname", "category", "classid", "categoryid", "labelid")
_NEAR = ("xmin", "x1", "left", "x", "bboxx", "boxx"), ("ymin", "y1", "top", "y", "bboxy", "boxy")
_FAR = ("xmax", "x2", "right"), ("ymax", "y2", "bottom")
_CENTRE = ("xcenter", "xcentre", "centerx", "centrex", "cx"), ("ycenter", "ycentre", "centery", "centrey", "cy")
_SIDES = (
    ("boxwidth", "bboxwidth", "boxw", "bboxw", "w", "width"),
    ("boxheight", "bboxheight", "boxh", "bboxh", "h", "height"),
)
_IMAGE_SIDES = ("imagewidth", "imgwidth", "width"), ("imageheight", "imgheight", "height")
_LINES_TO_LOOK_AT = 10


def files_in(folder: DataFolder) -> list[Path]:
    def has_boxes(path: Path) -> bool:
        return any(map(_BOX_HEADER.search, read_text(path, "replace").splitlines()[:_LINES_TO_LOOK_AT]))

    return list(filter(has_boxes, folder.with_suffix(".csv", ".tsv", ".jsonl")))


def holds_boxes(table: Table) -> bool:
    return _json_column(table) is not None or table.column("bbox") is not None or len(_box_columns(table)) == 4


def read(folder: DataFolder, files: list[Path], shapes: ShapeReader | None = None) -> DatasetEntity:
    collector, indices = Collector(folder), set()
    for subset, path in folder.by_subset(files).items():
        table = (JsonLines if path.suffix.lower() == ".jsonl" else Table)(path)
        rows, column = table.images(folder, subset), _json_column(table)
        boxes_of, size_of = _by_json(column) if column is not None else _by_columns(table, rows, folder)
        found: dict[tuple[Path, Subset, tuple[float, float]], list[Annotation]] = defaultdict(list)
        for row, image, own_subset in rows:
            found[image, own_subset, size_of(row)] += boxes_of(row, image)
        for (image, own_subset, size), boxes in found.items():
            indices |= {label for _, label, *_ in boxes if isinstance(label, int)}
            collector.add_pixels(image, own_subset, boxes, size)
    listing = folder.named(*NAME_FILES) if indices else None
    names = read_labels(listing, ()).names if listing else None
    if names and max(indices) >= len(names):
        raise table.first.error(f"it has the class {max(indices)}, and {listing} lists {len(names)}. They count from 0")
    return collector.dataset(names)


_Readers = tuple[Callable[[Row, Path], list[Annotation]], Callable[[Row], tuple[float, float]]]
"""For a row: its boxes, and the size that they count in, or zeros for the image's own."""


def _pair(table: Table, names: tuple[tuple[str, ...], ...]) -> list[int]:
    found = [column for each in names if (column := table.column(*each)) is not None]
    return found if len(found) == 2 else []


def _box_columns(table: Table) -> list[int]:
    """Fewer than four if they give no box."""
    near, far, centre, sides = (_pair(table, names) for names in (_NEAR, _FAR, _CENTRE, _SIDES))
    return near + far if near and far else (near or centre) + sides


def _by_columns(table: Table, rows: list[tuple[Row, Path, Subset]], folder: DataFolder) -> _Readers:
    near, sides = _pair(table, _NEAR), _pair(table, _SIDES)
    if len(columns := _box_columns(table)) < 4:
        raise table.first.error(
            f"its columns ({', '.join(table.header)}) do not say how a box is given. "
            "Valid: xmin, ymin, xmax and ymax; or x, y, width and height, from the top left"
        )
    stated = [column for column in _pair(table, _IMAGE_SIDES) if column not in columns]
    filled = [(row, image) for row, image, _ in rows if any(row.cells[column] for column in columns)]
    if columns[2:] == sides and filled and all(_is_image_size(row, image, columns) for row, image in filled):
        names = " and ".join(table.header[column] for column in sides)
        raise table.first.error(f"{names} are the image's size. Give a box's as box_width and box_height")
    label = _label_column(table, [*columns, *stated], folder)
    are_indices = label is not None and table.whole_numbers(label)

    def boxes_of(row: Row, image: Path) -> list[Annotation]:
        if not any(row.cells[column] for column in columns):  # it only says that the image is empty
            return []
        if label is not None and not row.cells[label]:
            raise row.error("the box has no label")
        x, y, third, fourth = map(row.number, columns)
        x, y = (x, y) if near else (x - third / 2, y - fourth / 2)
        corners = [x, y, x + third, y + fourth] if columns[2:] == sides else [x, y, third, fourth]
        name = "object" if label is None else int(row.number(label)) if are_indices else row.cells[label]
        return [(corners, name, False)]

    def size_of(row: Row) -> tuple[float, float]:
        is_stated = len(stated) == 2 and all(row.cells[column] for column in stated)
        return (row.number(stated[0]), row.number(stated[1])) if is_stated else (0, 0)

    return boxes_of, size_of


def _is_image_size(row: Row, image: Path, columns: list[int]) -> bool:
    x, y, *sides = map(row.number, columns)
    return bool(x or y) and tuple(sides) == image_size(image)


def _label_column(table: Table, taken: list[int], folder: DataFolder) -> int | None:
    """None if the boxes are all of one kind."""
    if (named := table.column(*_LABELS)) is not None:
        return named
    if not (others := table.other_columns(*taken)):
        folder.notes.append(f"{table.path.name} has no column `label`, so all its boxes are of one class.")
        return None
    names = some_of(table.header[column] for column in others)
    if len(others) > 1 or not any(re.search(r"[^\W\d]", row.cells[others[0]]) for row in table.rows):
        raise table.first.error(f"it is unclear whether {names} holds the class. Name that column `label`, or drop it")
    folder.notes.append(f"The column '{names}' of {table.path.name} is taken for the classes.")
    return others[0]


def _json_column(table: Table) -> int | None:
    marks = ('"rectanglelabels"', '"bbox"')
    found = (place for row in table.rows for place, cell in enumerate(row.cells) if any(map(cell.__contains__, marks)))
    return next(found, None)


def _by_json(column: int) -> _Readers:
    def boxes_of(row: Row, image: Path) -> list[Annotation]:
        try:
            content = json.loads(row.cells[column] or "[]")
            reader = _hugging_face_boxes if isinstance(content, dict) else partial(_label_studio_boxes, image=image)
            return list(reader(content))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise row.error(f"its boxes cannot be read ({type(error).__name__}: {first_line(error)})") from error

    return boxes_of, lambda row: (0, 0)


def _hugging_face_boxes(objects: dict) -> Iterator[Annotation]:
    """They are given as in COCO."""
    key = next((key for key in ("category", "categories", "label", "labels") if key in objects), "category")
    for box, label in zip(objects["bbox"], objects[key], strict=True):
        if not isinstance(label, str) and label not in range(MOST_CLASSES):
            raise ValueError(f"{label} is no class")
        x, y, width, height = map(_finite, box)
        yield [x, y, x + width, y + height], label if isinstance(label, str) else int(label), False


def _label_studio_boxes(regions: list[dict], image: Path) -> Iterator[Annotation]:
    """They are given in percent."""
    across, down = (side / 100 for side in image_size(image))
    for each in regions:
        if each.get("rotation"):
            raise ValueError("a box is rotated")
        x, y, width, height = (_finite(each[key]) for key in ("x", "y", "width", "height"))
        yield [x * across, y * down, (x + width) * across, (y + height) * down], str(each["rectanglelabels"][0]), False


def _finite(value: float | str) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is no coordinate")
    return number
