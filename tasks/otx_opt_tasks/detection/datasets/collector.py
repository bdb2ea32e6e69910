"""Gathers what a layout's reader finds into a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from otx_opt import DataFolder, DatasetEntity, DatasetItemEntity, InputError, LabelSchemaEntity, Subset, image_size
from otx_opt_tasks.common.labels import first_spellings
from otx_opt_tasks.detection.boxes import Box, Shape

Annotation = tuple[Sequence[float], str | int, bool] | tuple[Sequence[float], str | int, bool, Shape | None]
"""Corners, a class by name or index, whether it is a crowd, and any mask or keypoints."""
_SLACK = 0.02


class Collector:
    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._found: dict[tuple[Path, Subset], list[Annotation]] = {}
        self._with_empty_boxes: list[Path] = []
        self._given: list[Sequence[float]] = []
        """Each box's corners before they were clipped, as shares."""
        self._under_a_pixel = 0

    def add_shares(self, image: Path, subset: Subset, annotations: Iterable[Annotation]) -> None:
        kept = self._found.setdefault((image, subset), [])
        for corners, *rest in annotations:
            self._given.append(corners)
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
        sides, annotations = (width, height, width, height), list(annotations)
        self._under_a_pixel += sum(
            0 < max(box[2] - box[0], box[3] - box[1]) <= 1 and max(box) <= 2 and any(value % 1 for value in box)
            for box, *_ in annotations
        )
        shares = (([a / b for a, b in zip(corners, sides, strict=True)], *rest) for corners, *rest in annotations)
        self.add_shares(image, subset, shares)  # type: ignore[arg-type]

    def dataset(self, names: Sequence[str] | None, ids: list[int] | None = None) -> DatasetEntity:
        """Names that only the boxes give follow `names`, sorted."""
        folder, found = self._folder, self._found
        if mistake := self._other_convention():
            raise InputError(f"The boxes in {folder.root} follow another convention than their layout's: {mistake}.")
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

    def _other_convention(self) -> str | None:
        """A few boxes may reach past the image or be empty, but not most."""
        boxes = np.array(self._given).reshape(-1, 4)
        near, sides, half = boxes[:, :2], boxes[:, 2:] - boxes[:, :2], len(boxes) / 2
        clipped = int((np.abs(boxes - 0.5) > 0.5 + _SLACK).any(1).sum())
        if self._under_a_pixel > half:
            return "most are under a pixel, so they are probably normalized to shares of the image. Give them in pixels"
        if (sides < 0).any(1).sum() > half / 2:
            return "many end before they begin, so the far corner is probably a width and a height. Give two corners"
        # Were these real widths, some would be less than their box's distance from the left edge.
        if clipped > half / 5 and ((near < sides) & (sides <= 1 + _SLACK)).all() and (clipped > 2 or clipped > half):
            return "many reach past the image, and all fit as two corners (x1, y1, x2, y2). Give a width and a height"
        if clipped > half and len(boxes) > 2:
            return "most reach past the image. They may count from their centre, or be for images of another size"
        return None
