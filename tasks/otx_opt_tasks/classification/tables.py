"""CSV files of images and their labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from otx_opt import DataFolder, DatasetEntity, DatasetItemEntity, InputError, LabelSchemaEntity, Row, Subset, Table
from otx_opt_tasks.classification.targets import indexed, ordered_by
from otx_opt_tasks.common.labels import NAME_FILES, first_spellings

_LABEL_COLUMNS = ("label", "labels", "labelname", "class", "classes", "classname", "category", "tags", "target")
_SWITCHES = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True, "x": True}
_SWITCHES |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False)


def read_tables(folder: DataFolder, files: Sequence[Path], labels_file: Path | None) -> DatasetEntity:
    if folder.chosen and folder.subset_of(folder.chosen, by_name=True):
        files = [path for path in folder.with_suffix(folder.chosen.suffix.lower()) if path.parent == folder.root]
    given: dict[tuple[Path, Subset], set[str]] = defaultdict(set)
    columns: list[str] = []
    for subset, path in folder.by_subset(files).items():
        table = Table(path)
        if folder.find_image(table.header[table.image_column], path, subset):  # there is no header
            table.rows.insert(0, table.first)
        label, switches = _label_columns(table)
        columns += [table.header[column] for column in switches]
        for row, image, own_subset in table.images(folder, subset):
            given[image, own_subset] |= _switched_on(table, row, switches) if label is None else _listed(row, label)
    if not any(given.values()):
        raise InputError(f"{folder.listing(files)} gives no image a label.")

    # A test list without labels, as competitions ship, is no reason to stop.
    labelled = {subset for (_, subset), names in given.items() if names}
    folder.pass_over([image for image, subset in given if subset not in labelled], "images of a split have no label")
    given = {key: names for key, names in given.items() if key[1] in labelled}
    folder.pass_over(sorted({*folder.images} - {image for image, _ in given}), "images are in no list")
    spelling = first_spellings([*columns, *(name for names in given.values() for name in sorted(names))])
    multi_label = any(len({spelling[name] for name in names}) > 1 for names in given.values())
    if not multi_label and not columns and (blank := [image for (image, _), names in given.items() if not names]):
        raise InputError(f"{len(blank)} images have an empty label: {folder.listing(blank)}. Fill it in, or drop them.")
    multi_label = multi_label or not all(given.values())

    numbers = not columns and all(re.fullmatch(r"\d{1,5}(\.0)?", name) for name in spelling)
    names = list(dict.fromkeys(spelling.values())) if columns else sorted(set(spelling.values()))
    places = {name: int(float(name)) if numbers else place for place, name in enumerate(names)}
    items = []
    for (image, subset), own in given.items():
        target = tuple(sorted({places[spelling[name]] for name in own}))
        items.append(DatasetItemEntity(image, target if multi_label else target[0], subset))
    schema = LabelSchemaEntity.from_labels(names)
    schema.multi_label = multi_label
    dataset = DatasetEntity(items, schema, folder=folder.source, notes=folder.notes)
    return (
        indexed(dataset, {}, labels_file or folder.named(*NAME_FILES)) if numbers else ordered_by(dataset, labels_file)
    )


def _label_columns(table: Table) -> tuple[int | None, list[int]]:
    """One column of names, or else a column of 0 and 1 for each class."""
    if table.column("xmin", "x1", "bbox") is not None:
        raise table.first.error("these are boxes. Add --task detection")
    if (label := table.column(*_LABEL_COLUMNS)) is not None:
        return label, []
    taken = (table.image_column, table.split_column, table.column("id", "index"))
    others = [column for column, name in enumerate(table.header) if name and column not in taken]
    return (others[0], []) if len(others) == 1 else (None, others)


def _listed(row: Row, column: int) -> set[str]:
    """Names may hold spaces, so only these marks separate several."""
    return {name.strip(" '\"") for name in re.split("[,;|]", row.cells[column].strip("[]"))} - {""}


def _switched_on(table: Table, row: Row, columns: Sequence[int]) -> set[str]:
    for column in columns:
        if row.cells[column].lower() not in _SWITCHES:
            raise row.error(
                f"the column '{table.header[column]}' holds '{row.cells[column][:40]}'. "
                "Valid: one column named `label`, or a column of 0 and 1 for each class"
            )
    return {table.header[column] for column in columns if _SWITCHES[row.cells[column].lower()]}
