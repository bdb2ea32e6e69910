"""CSV files as spreadsheets save them."""

import csv
import io
import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from otx_opt.data.folder import DataFolder
from otx_opt.data.images import IMAGE_SUFFIXES
from otx_opt.entities.dataset import Subset, subset_named
from otx_opt.errors import InputError, some_of
from otx_opt.files import read_text

_IMAGE_COLUMNS = (
    *("filepath", "filepaths", "imagepath", "path", "filename", "filenames", "file"),
    *("imagename", "image", "img", "imageid", "id"),
)
_BOOKKEEPING = re.compile(
    r"(annotation|image|row)?(id|index)|unnamed\d*|(image|img)?(width|height)|area|conf(idence)?|score|annotator|leadtime"
    r"|(created|updated)(at|by)|date|time(stamp)?|url|source|licen[cs]e|author|text|caption|description|comments?|notes?"
)
_MOST_TITLE_ROWS = 20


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
    """A title may stand above the header."""

    def __init__(self, path: Path) -> None:
        self.path, rows = path, self._read(path)
        if (start := _header_place(rows)) is None:
            raise InputError(f"{path} has no row with two columns. Valid: CSV with a header, such as `image,label`.")
        self.first, *rest = rows[start:]
        self.header = self.first.cells
        self.rows = [row for row in rest if row.cells != self.header]
        width = max(place for place, cell in enumerate(self.header) if cell) + 1
        for row in self.rows:
            if any(row.cells[width:]):
                raise row.error(f"it has more cells than the header's {width}. Put quotes round a cell with a comma")
            row.cells += [""] * (width - len(row.cells))

    def _read(self, path: Path) -> list[Row]:
        text = read_text(path).replace("\xa0", " ")
        return max((_rows(path, text, delimiter) for delimiter in ",;\t|"), key=_regularity)

    def column(self, *names: str) -> int | None:
        """The first of these that the header has, whatever its case, spaces and punctuation."""
        keys = list(map(_key, self.header))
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

    @cached_property
    def split_column(self) -> int | None:
        """One that names a split in every row, or else one whose own name says that it should."""
        for column in range(len(self.header)):
            if self.rows and all(column < len(row.cells) and subset_named(row.cells[column]) for row in self.rows):
                return column
        return self.column("split", "subset", "partition", "dataset", "set")

    def other_columns(self, *taken: int | None) -> list[int]:
        """Those that might hold classes, beside the image's and the split's."""
        taken += (self.image_column, self.split_column)
        named = (column for column, name in enumerate(self.header) if name and column not in taken)
        return [column for column in named if not _BOOKKEEPING.fullmatch(_key(self.header[column]))]

    def whole_numbers(self, column: int) -> bool:
        """Whether all that a column holds are indices, which a spreadsheet may show as 2.0 or 2,0."""
        return all(re.fullmatch(r"(\d{1,5}([.,]0+)?)?", row.cells[column]) for row in self.rows)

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


class JsonLines(Table):
    """An object on each line, as in Hugging Face's metadata.jsonl. A list or an object stays JSON in its cell."""

    def _read(self, path: Path) -> list[Row]:
        records: dict[int, dict[str, object]] = {}
        for number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                records |= {number: dict(json.loads(line).items())} if line.strip() else {}
            except (AttributeError, ValueError, RecursionError) as error:
                raise Row(path, number, []).error("it is not a JSON object") from error
        keys = list(dict.fromkeys(key for record in records.values() for key in record))
        rows = [Row(path, number, [_cell(record.get(key)) for key in keys]) for number, record in records.items()]
        return [Row(path, 1, keys), *rows]


def _cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _header_place(rows: list[Row]) -> int | None:
    """A title may have a comma in it, and so several cells. A header is told from that by its names or its width."""
    wide = [place for place, row in enumerate(rows[:_MOST_TITLE_ROWS]) if sum(map(bool, row.cells)) > 1]
    for place in wide:
        if any(Path(cell).suffix.lower() in IMAGE_SUFFIXES for cell in rows[place].cells):
            as_wide = [each for each in wide if each < place and len(rows[each].cells) >= len(rows[place].cells)]
            return min(as_wide, default=wide[0])
        if {*map(_key, rows[place].cells)} & {*_IMAGE_COLUMNS}:
            return place
    return min(wide, default=None)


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
