"""CSV files with a row for each box, in pixels."""

import re
from collections import defaultdict
from pathlib import Path

from otx_opt import DataFolder, DatasetEntity, Row, Subset, Table
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector

_BOX_HEADER = re.compile(rb"(?<![a-z])(x[_ ]?(min|1)?|bbox|left)(?![a-z0-9])", re.IGNORECASE)
_LABELS = ("label", "labels", "labelname", "class", "classname", "category", "classid", "categoryid")


def files_in(folder: DataFolder) -> list[Path]:
    files = folder.with_suffix(".csv", ".tsv")
    return [path for path in files if any(map(_BOX_HEADER.search, path.read_bytes().splitlines()[:5]))]


def read(folder: DataFolder, files: list[Path]) -> DatasetEntity:
    collector = Collector(folder)
    for subset, path in folder.by_subset(files).items():
        table = Table(path)
        columns, as_sizes = _box_columns(table)
        label = _label_column(table, columns)
        found: dict[tuple[Path, Subset], list[Annotation]] = defaultdict(list)
        for row, image, own_subset in table.images(folder, subset):
            boxes = found[image, own_subset]
            if any(row.cells[column] for column in columns):  # else it only says that the image is empty
                boxes.append((_corners(row, columns, as_sizes), _name(row, label), False))
        for (image, own_subset), boxes in found.items():
            collector.add_pixels(image, own_subset, boxes)
    return collector.dataset(None)


def _box_columns(table: Table) -> tuple[list[int], bool]:
    """Also says whether the last two are a width and a height."""
    near = [table.column("xmin", "x1", "left", "x"), table.column("ymin", "y1", "top", "y")]
    far = [table.column("xmax", "x2", "right"), table.column("ymax", "y2", "bottom")]
    sizes = [table.column("w", "width"), table.column("h", "height")]
    columns = [column for column in near + (sizes if None in far else far) if column is not None]
    if len(columns) < 4:
        raise table.first.error(
            f"its columns ({', '.join(table.header)}) do not say how a box is given. "
            "Valid: xmin, ymin, xmax and ymax; or x, y, width and height, from the top left"
        )
    return columns, None in far


def _label_column(table: Table, box_columns: list[int]) -> int | None:
    """None if the boxes are all of one kind."""
    if (named := table.column(*_LABELS)) is not None:
        return named
    taken = {*box_columns, table.image_column, table.split_column, table.column("width"), table.column("height")}
    others = [column for column, name in enumerate(table.header) if name and column not in taken]
    if len(others) > 1:
        names = ", ".join(table.header[column] for column in others)
        raise table.first.error(f"any of {names} may hold the class. Name that column `label`")
    return others[0] if others else None


def _corners(row: Row, columns: list[int], as_sizes: bool) -> list[float]:
    left, top, right, bottom = map(row.number, columns)
    if 0 < max(left, top, right, bottom) < 1:
        raise row.error("the box is smaller than a pixel. Give it in pixels, not as shares of the image")
    return [left, top, left + right, top + bottom] if as_sizes else [left, top, right, bottom]


def _name(row: Row, column: int | None) -> str:
    if column is not None and not row.cells[column]:
        raise row.error("the box has no label")
    return "object" if column is None else row.cells[column]
