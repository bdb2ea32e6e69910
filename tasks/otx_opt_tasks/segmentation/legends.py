"""The files that name a segmentation dataset's classes, and may give their colours."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from otx_opt import DataFolder, InputError, LabelEntity, Table, read_text
from otx_opt_tasks.common.labelme import IGNORED_LABEL
from otx_opt_tasks.common.labels import NAME_FILES, read_labels
from otx_opt_tasks.segmentation.masks import VOID, Colors

_VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)
_VOC_OUTLINE = (224, 224, 192)
_COLOR = r"(?P<red>\d{1,3})[\s,;]+(?P<green>\d{1,3})[\s,;]+(?P<blue>\d{1,3})"
_LINES = (rf"(?P<name>[^:]+?)\s*:\s*{_COLOR}\s*(:.*)?", rf"{_COLOR}[\s,;]+(?P<name>.+)")


@dataclass
class Legend:
    labels: list[LabelEntity] = field(default_factory=list)
    """By stored value."""
    is_drawn: bool = False
    """The masks were made from shapes, so 255 is never a class."""

    @property
    def colors(self) -> Colors:
        colors = {label.color: index for index, label in enumerate(self.labels) if label.color}
        return {_VOC_OUTLINE: VOID} | colors if colors else {}


def find_legend(folder: DataFolder) -> Legend:
    if path := folder.named("dataset_meta.json"):
        labels = _from_datumaro(path)
    elif path := folder.named("labelmap.txt", "label_colors.txt"):
        labels = _from_lines(path)
    elif path := folder.named("labelmap.csv", "class_dict.csv", "labels_class_dict.csv", "_classes.csv"):
        labels = _from_table(Table(path))
    elif path := folder.named(*NAME_FILES):
        labels = [label for label in read_labels(path, ()).labels if label.name != IGNORED_LABEL]
    elif any("segmentationclass" in folder.parts(mask) for mask in folder.masks):
        labels = [LabelEntity(name, color=_voc_color(index)) for index, name in enumerate(_VOC_CLASSES.split())]
    else:
        return Legend()
    colors = [label.color for label in labels if label.color]
    if len(set(colors)) < len(colors) or any(max(color) > 255 for color in colors):
        raise InputError(f"{path} must give each class a colour of its own, with values from 0 to 255.")
    return Legend(labels)


def _from_datumaro(path: Path) -> list[LabelEntity]:
    try:
        meta = json.loads(read_text(path))
        names = meta.get("labels") or [meta["label_map"][key] for key in sorted(meta["label_map"], key=int)]
        colors = meta.get("segmentation_colors") or [()] * len(names)
        return [LabelEntity(str(name), color=tuple(map(int, color))) for name, color in zip(names, colors, strict=True)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} needs a `label_map`, with as many `segmentation_colors`: {error!r}.") from error


def _from_lines(path: Path) -> list[LabelEntity]:
    labels = []
    for number, text in enumerate(read_text(path).splitlines(), 1):
        if not (line := text.strip()) or line.startswith("#"):
            continue
        if not (found := next(filter(None, (re.fullmatch(form, line) for form in _LINES)), None)):
            raise InputError(f"{path}, line {number}: '{line[:80]}' is not `name:r,g,b` or `r g b name`.")
        labels.append(LabelEntity(found["name"], color=tuple(int(found[part]) for part in ("red", "green", "blue"))))
    return labels


def _from_table(table: Table) -> list[LabelEntity]:
    name, value = table.column("name", "class", "classname", "classnames", "label"), table.column("pixelvalue", "value")
    channels = [
        column
        for names in (("r", "red"), ("g", "green"), ("b", "blue"))
        if (column := table.column(*names)) is not None
    ]
    if name is None or (len(channels) < 3 and value is None):
        raise table.first.error("it needs the columns name, r, g and b; or class and pixel value")
    by_value = {
        place if value is None else int(row.number(value)): LabelEntity(
            row.cells[name], color=tuple(int(row.number(column)) for column in channels)
        )
        for place, row in enumerate(table.rows)
    }
    count = max((value + 1 for value in by_value if value < VOID), default=0)
    return [by_value.get(value, LabelEntity("N/A")) for value in range(count)]


def _voc_color(index: int) -> tuple[int, ...]:
    """VOC deals an index's bits out to the channels, from the highest bit of each down."""
    return tuple(sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3))
