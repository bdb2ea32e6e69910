"""CSV files as spreadsheets save them."""

import csv
import io
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from otx_opt.data.folder import DataFolder
from otx_opt.entities.dataset import Subset, subset_named
from otx_opt.errors import InputError, some_of
from otx_opt.files import read_text

_IMAGE_COLUMNS = (
    *("filepath", "filepaths", "imagepath", "path", "filename", "filenames", "file"),
    *("imagename", "image", "img", "imageid", "id"),
)


@dataclass
class Row:
    path: Path
    line: int
    cells: list[str]

    def number(self, column: int) -> float:
        text = self.cells[column]
        try:
            # A decimal comma is read as one, unless it may as well separate thousands.
            value = float(text if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"'{text[:40]}' is not a plain number, such as 12.5")
        return value

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {problem}.")


class Table:
    """The header is the first row with two cells, so a title may stand above it."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, read_text(path).replace("\xa0", " ")
        rows = max((_rows(path, text, delimiter) for delimiter in ",;\t|"), key=_regularity)
        start = next((place for place, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), None)
        if start is None:
            raise InputError(f"{path} has no row with two columns. Valid: CSV with a header, such as `image,label`.")
        self.first, *rest = rows[start:]
        self.header = self.first.cells
        self.rows = [row for row in rest if row.cells != self.header]
        width = max(place for place, cell in enumerate(self.header) if cell) + 1
        for row in self.rows:
            if any(row.cells[width:]):
                raise row.error(f"it has more cells than the header's {width}. Put quotes round a cell with a comma")
            row.cells += [""] * (width - len(row.cells))

    def column(self, *names: str) -> int | None:
        """The first of these that the header has, whatever its case, spaces and punctuation."""
        keys = [re.sub(r"[\W_]+", "", cell.lower()) for cell in self.header]
        for name in names:
            if keys.count(name) > 1:
                raise self.first.error(f"the header has the column '{name}' twice")
            if name in keys:
                return keys.index(name)
        return None

    @property
    def image_column(self) -> int:
        found = self.column(*_IMAGE_COLUMNS)
        return next(place for place, cell in enumerate(self.header) if cell) if found is None else found

    @property
    def split_column(self) -> int | None:
        return self.column("split", "subset", "dataset", "set")

    def images(self, folder: DataFolder, subset: Subset) -> list[tuple[Row, Path, Subset]]:
        """Each row with its image and its split, which a `split` column may give."""
        column, split = self.image_column, self.split_column
        subsets = [subset if split is None else subset_named(row.cells[split]) for row in self.rows]
        if unknown := [row for row, each in zip(self.rows, subsets, strict=True) if each is None]:
            raise unknown[0].error(f"its split is not train, val or test, but '{unknown[0].cells[split or 0][:40]}'")
        if empty := [row.line for row in self.rows if not row.cells[column]]:
            raise InputError(f"{self.path} names no image on line {some_of(empty, 3)}.")
        found = []
        for each in {each: None for each in subsets if each is not None}:
            rows = [row for row, own in zip(self.rows, subsets, strict=True) if own == each]
            paths = folder.find_images((row.cells[column] for row in rows), self.path, each)
            images = (paths[row.cells[column]] for row in rows)
            found += [(row, image, each or folder.subset_of(image)) for row, image in zip(rows, images, strict=True)]
        return found


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(path, reader.line_num, [cell.replace("\0", "").strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from error
    return [row for row in rows if any(row.cells)]


def _regularity(rows: list[Row]) -> tuple[int, int]:
    """The right delimiter gives the most rows the same number of cells."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
