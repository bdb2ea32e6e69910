"""CSV files of images and their labels."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from otx_opt import (
    DataFolder,
    DatasetEntity,
    DatasetItemEntity,
    InputError,
    JsonLines,
    LabelSchemaEntity,
    Row,
    Subset,
    Table,
    read_text,
    some_of,
)
from otx_opt_tasks.classification.targets import indexed, ordered_by
from otx_opt_tasks.common.labels import NAME_FILES, first_spellings
from otx_opt_tasks.detection.datasets.table import holds_boxes

_LABEL_COLUMNS: tuple[str, ...] = (
    "label",
    "labels",
    "labelname",
    "class",
    "classes",
    "classname",
    "category",
    "tags",
    "target",
)
_LABEL_COLUMNS += ("choice", "choices", "classid", "labelid", "categoryid")
_FEW = 0.05
_SWITCHES = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True, "x": True}
_SWITCHES |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False)


def read_tables(folder: DataFolder, files: Sequence[Path], labels_file: Path | None) -> DatasetEntity:
    if (chosen := folder.chosen) and folder.subset_of(chosen, by_name=True):
        files = [path for path in folder.with_suffix(chosen.suffix.lower()) if path.parent == chosen.parent]
    rows, columns = _read_rows(folder, files)
    # A test list without labels, as competitions ship, is no reason to stop.
    labelled = {subset for (_, subset), each in rows.items() if any(each)}
    if not labelled:
        raise InputError(f"{folder.listing(files)} gives no image a label.")
    rows = {key: each for key, each in rows.items() if key[1] in labelled}
    folder.pass_over(sorted({*folder.images} - {image for image, _ in rows}), "images have no label")
    spelling = first_spellings([*columns, *(name for each in rows.values() for row in each for name in sorted(row))])
    given = {key: {spelling[name] for row in each for name in row} for key, each in rows.items()}

    several = [image for (image, _), names in given.items() if len(names) > 1]
    blank = [image for (image, _), names in given.items() if not names]
    if blank and not several and not columns:
        raise InputError(f"{len(blank)} images have an empty label: {folder.listing(blank)}. Fill it in, or drop them.")
    by_repeats_alone = all(len(row) == 1 for each in rows.values() for row in each)
    if by_repeats_alone and 0 < len(several) < _FEW * len(given):
        raise InputError(f"{len(several)} images have rows with different labels: {folder.listing(several)}. Keep one.")
    if multi_label := bool(several or blank):
        folder.notes.append(
            f"The data is multi-label: these images have several classes or none: {folder.listing(several + blank)}."
        )

    numbers = not columns and all(re.fullmatch(r"\d{1,5}(\.0)?", name) for name in spelling)
    names = list(dict.fromkeys(spelling.values())) if columns else sorted(set(spelling.values()))
    places = {name: int(float(name)) if numbers else place for place, name in enumerate(names)}
    items = []
    for (image, subset), own in given.items():
        target = tuple(sorted({places[name] for name in own}))
        items.append(DatasetItemEntity(image, target if multi_label else target[0], subset))
    schema = LabelSchemaEntity.from_labels(names)
    schema.multi_label = multi_label
    dataset = DatasetEntity(items, schema, folder=folder.source, notes=folder.notes)
    return (
        indexed(dataset, {}, labels_file or folder.named(*NAME_FILES)) if numbers else ordered_by(dataset, labels_file)
    )


def _read_rows(
    folder: DataFolder, files: Sequence[Path]
) -> tuple[dict[tuple[Path, Subset], list[set[str]]], list[str]]:
    """For each image, the labels in each of its rows. Also the classes that have a column of their own."""
    rows, columns = defaultdict(list), []
    headers: set[str] = set()
    for subset, path in sorted(folder.by_subset(files).items()):
        if subset == Subset.TESTING and headers and not any(header in read_text(path) for header in headers):
            continue
        table = (JsonLines if path.suffix.lower() == ".jsonl" else Table)(path)
        headless = folder.find_image(table.header[table.image_column], path, subset)
        table.rows = [table.first, *table.rows] if headless else table.rows
        label, switches = _label_columns(table, folder.notes if not headless else [])
        columns += [table.header[column] for column in switches]
        headers |= set() if headless else {table.header[column] for column in switches or [label or 0]}
        if label is not None:
            _check_spaces(table, label)
            # Were they lists, every image would end in class 0.
            if (
                table.whole_numbers(label)
                and len({"," in row.cells[label] for row in table.rows if row.cells[label]}) == 1
            ):
                for row in table.rows:
                    row.cells[label] = re.sub("[.,].*", "", row.cells[label])
        for row, image, own_subset in table.images(folder, subset):
            rows[image, own_subset].append(_switched_on(table, row, switches) if label is None else _listed(row, label))
    return rows, columns


def _check_spaces(table: Table, column: int) -> None:
    names = {name for row in table.rows for name in _listed(row, column)}
    doubtful = [name for name in sorted(names) if " " in name and names & {*name.split()}]
    if doubtful and table.header[column].lower() in ("tags", "labels", "classes"):
        raise table.first.error(
            f"'{doubtful[0]}' may be one class or several. Separate classes by `;`, or name the column `label`"
        )


def _label_columns(table: Table, notes: list[str]) -> tuple[int | None, list[int]]:
    """One column of names, or else a column of 0 and 1 for each class."""
    label = table.column(*_LABEL_COLUMNS)
    if holds_boxes(table):
        raise table.first.error("these are boxes. Add --task detection")
    if label is not None:
        return label, []
    taken = (table.image_column, table.split_column, table.column("id", "index"))
    named = [column for column, name in enumerate(table.header) if name and column not in taken]
    # A class may be called `text`, so a column of 0 and 1 counts whatever its name.
    if len(named) > 1 and all(row.cells[column].lower() in _SWITCHES for row in table.rows for column in named):
        return None, named
    if not (others := table.other_columns()):
        raise table.first.error(f"none of its columns ({some_of(table.header)}) holds classes. Name that one `label`")
    if len(others) > 1:
        return None, others
    notes.append(f"The column '{table.header[others[0]]}' of {table.path.name} is taken for the classes.")
    return others[0], []


def _listed(row: Row, column: int) -> set[str]:
    """Names may hold spaces, so only other marks separate several, unless they are numbers."""
    with suppress(ValueError, TypeError, KeyError):  # Label Studio's form for several
        return set(map(str, json.loads(row.cells[column])["choices"]))
    text = row.cells[column].strip("[]")
    return {name.strip(" '\"") for name in re.split("[,;|]" if re.search(r"[^\d ]", text) else " ", text)} - {""}


def _switched_on(table: Table, row: Row, columns: Sequence[int]) -> set[str]:
    for column in columns:
        if row.cells[column].lower() not in _SWITCHES:
            raise row.error(
                f"the column '{table.header[column]}' holds '{row.cells[column][:40]}'. "
                "Valid: one column named `label`, or a column of 0 and 1 for each class"
            )
    return {table.header[column] for column in columns if _SWITCHES[row.cells[column].lower()]}
