"""Labelled images, by reference: pixels are read only when they are needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from otx_opt.entities.labels import LabelSchemaEntity


class Subset(IntEnum):
    NONE = 0
    TRAINING = 1
    VALIDATION = 2
    TESTING = 3
    UNLABELED = 4
    PSEUDOLABELED = 5
    UNASSIGNED = 6


_SUBSET_NAMES = {
    "train": Subset.TRAINING,
    "training": Subset.TRAINING,
    "val": Subset.VALIDATION,
    "valid": Subset.VALIDATION,
    "validation": Subset.VALIDATION,
    "test": Subset.TESTING,
    "testing": Subset.TESTING,
}


def subset_named(name: str) -> Subset | None:
    return _SUBSET_NAMES.get(name.strip().lower())


@dataclass(frozen=True, eq=False, slots=True)
class DatasetItemEntity:
    media: Path | Callable[[], Any]
    """An image file, or a function that returns a PIL image, an 8-bit array or a ready float tensor."""
    target: Any
    """What the task scores against. For classification, an index into the dataset's labels. None is no label."""
    subset: Subset = Subset.NONE


class Region(NamedTuple):
    """A part of an image, in shares of its width and height. Whatever lies outside 0 to 1 is padding."""

    left: float = 0
    top: float = 0
    right: float = 1
    bottom: float = 1
    mirrored: bool = False


@dataclass
class DatasetEntity:
    items: list[DatasetItemEntity]
    label_schema: LabelSchemaEntity = field(default_factory=lambda: LabelSchemaEntity([]))
    in_model_order: bool = False
    """True if targets already count the model's outputs. Otherwise classes are matched to them by name."""
    labels_are_partial: bool = False
    """True if the model may have more classes than the data names. An unknown name is empty."""
    class_ids: list[int] | None = None
    """The data's own numbers for its classes, where it has some. A model may count by these."""
    folder: Path | None = None
    labels_file: Path | None = None
    unlabelled_folder: Path | None = None
    """Where the items of `Subset.UNLABELED` are from."""
    notes: list[str] = field(default_factory=list)
    """What the reader passed over."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[DatasetItemEntity]:
        return iter(self.items)

    def __getitem__(self, index: int) -> DatasetItemEntity:
        return self.items[index]

    @property
    def has_labels(self) -> bool:
        return any(item.target is not None for item in self.items)

    def get_subset(self, subset: Subset) -> Self:
        return replace(self, items=[item for item in self.items if item.subset == subset])
