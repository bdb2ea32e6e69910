"""The files that passes write and read."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from otx_opt.errors import InputError
from otx_opt.files import atomic_path

if TYPE_CHECKING:
    from otx_opt.job.job import Job

Row = Sequence[object]


def stays_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and not ({"/", "//", ".."} & {*parts}) and not {"\\", ":", "\0"} & {*path}


def _check_output(path: str) -> str:
    if not stays_inside(path) or PurePosixPath(path).parts[0].lower() == "transformed_ckpt":
        raise ValueError("Input should be a relative path within the result, outside transformed_ckpt")
    return path


OutputPath = Annotated[str, Field(max_length=200), AfterValidator(_check_output)]


def output_file(job: Job, path: str | Path) -> Path:
    file = job.outputs / "passes" / path
    if file.is_dir() or any(each.is_file() for each in file.parents):
        raise InputError(f"A pass cannot write {path}: another has used a part of that path.")
    return file


def input_file(job: Job, path: str) -> Path:
    """What an earlier pass wrote comes first."""
    if stays_inside(path) and (own := job.outputs / "passes" / path).exists():
        return own
    if job.terms.confined:
        raise InputError(f"No earlier pass of this job wrote {path}, and the service reads no other files.")
    return Path(path)


def write_text(file: Path, text: str) -> None:
    with atomic_path(file) as staging:
        staging.write_text(text, encoding="utf-8")


def as_csv(header: Row, rows: Iterable[Row]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run a name that looks like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in (header, *rows))
    return text.getvalue()


def as_table(header: Row, rows: Iterable[Row]) -> str:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)
