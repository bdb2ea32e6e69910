"""Gathers what a layout's reader finds into a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from otx_opt import DataFolder, DatasetEntity, DatasetItemEntity, InputError, LabelSchemaEntity, Subset, image_size
from otx_opt_tasks.common.labels import first_spellings
from otx_opt_tasks.detection.boxes import Box, Shape

Annotation = tuple[Sequence[float], str | int, bool] | tuple[Sequence[float], str | int, bool, Shape | None]
"""Corners, a class by name or index, whether it is a crowd, and any mask or keypoints."""


class Collector:
    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._found: dict[tuple[Path, Subset], list[Annotation]] = {}
        self._with_empty_boxes: list[Path] = []

    def add_shares(self, image: Path, subset: Subset, annotations: Iterable[Annotation]) -> None:
        kept = self._found.setdefault((image, subset), [])
        for corners, *rest in annotations:
            left, top, right, bottom = (min(max(value, 0.0), 1.0) for value in corners)
            if left < right and top < bottom:
                kept.append(((left, top, right, bottom), *rest))  # type: ignore[arg-type]
            else:
                self._with_empty_boxes.append(image)

    def add_pixels(
        self, image: Path, subset: Subset, annotations: Iterable[Annotation], stated: Sequence[float] = (0, 0)
    ) -> None:
        """Corners count in the size that the annotation states, since the image may have been resized since."""
        actual = image_size(image)
        width, height = stated if all(stated) else actual
        if (height, width) == actual and width != height:
            raise InputError(
                f"The boxes of {image} are for {width:g}x{height:g} pixels, and upright it has {height:g}x{width:g}. "
                "They were drawn without its EXIF rotation. Remove that tag, or export the data again."
            )
        sides = (width, height, width, height)
        shares = (([a / b for a, b in zip(corners, sides, strict=True)], *rest) for corners, *rest in annotations)
        self.add_shares(image, subset, shares)  # type: ignore[arg-type]

    def dataset(self, names: Sequence[str] | None, ids: list[int] | None = None) -> DatasetEntity:
        """Names that only the boxes give follow `names`, sorted."""
        folder, found = self._folder, self._found
        # Padding sorts names that are numbers by their value.
        given = sorted(
            {label for each in found.values() for _, label, *_ in each if isinstance(label, str)},
            key=lambda name: name.zfill(8) if name.isdigit() else name,
        )
        spelling = first_spellings([*(names or ()), *given])
        if not names or given:
            names = list(dict.fromkeys(spelling.values()))
        places = {name: place for place, name in enumerate(names)}

        # A test split without boxes, as competitions ship, cannot be scored and is no reason to stop.
        labelled = {subset for (_, subset), each in found.items() if each}
        if bare := {subset for _, subset in found} - labelled - {Subset.TESTING}:
            raise InputError(f"No image of the {min(bare).name.lower()} split in {folder.root} has a box.")
        items = [
            DatasetItemEntity(
                image,
                tuple(
                    Box(*corners, places[spelling[label]] if isinstance(label, str) else label, *rest)  # type: ignore[call-arg, arg-type]
                    for corners, label, *rest in annotations
                ),
                subset,
            )
            for (image, subset), annotations in found.items()
            if subset in labelled
        ]
        if empty := self._with_empty_boxes:
            folder.notes.append(f"{len(empty)} boxes have no area and were left out, in {folder.listing(empty)}.")
        folder.pass_over(sorted({*folder.images} - {item.media for item in items}), "images have no annotation")
        schema = LabelSchemaEntity.from_labels(names)
        return DatasetEntity(items, schema, class_ids=ids, folder=folder.source, notes=folder.notes)
