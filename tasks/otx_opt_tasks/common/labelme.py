"""LabelMe: a JSON file for each image, with the shapes that were drawn on it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from otx_opt import DataFolder, InputError, Subset, image_size, read_text
from otx_opt_tasks.common.labels import NAME_FILES, read_labels

IGNORED_LABEL = "__ignore__"
_CIRCLE_CORNERS = 32


class Shape(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True)

    label: str = Field(min_length=1)
    points: list[tuple[float, float]]
    shape_type: Annotated[str, AfterValidator(str.lower)] | None = None
    group_id: int | None = None

    @property
    def outline(self) -> np.ndarray:
        """Its corners in pixels. There are none for points and lines, which enclose nothing."""
        points = np.array(self.points).reshape(-1, 2)
        if self.shape_type == "rectangle" and len(points) == 2:
            return np.array([points[0], (points[1, 0], points[0, 1]), points[1], (points[0, 0], points[1, 1])])
        if self.shape_type == "circle" and len(points) == 2:
            angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
            return points[0] + np.linalg.norm(points[1] - points[0]) * np.c_[np.cos(angles), np.sin(angles)]
        encloses = self.shape_type in (None, "polygon", "rectangle", "rotation", "oriented_rectangle")
        return points if encloses and len(points) > 2 else points[:0]


class Drawing(BaseModel):
    image: str = Field(alias="imagePath")
    width: int | None = Field(None, alias="imageWidth")
    height: int | None = Field(None, alias="imageHeight")
    shapes: list[Shape]

    def size(self, image: Path) -> tuple[int, int]:
        """That which its points count in."""
        return (self.width, self.height) if self.width and self.height else image_size(image)


def files_in(folder: DataFolder) -> list[Path]:
    return [path for path in folder.with_suffix(".json") if '"imagePath"' in read_text(path, "replace")]


def has_polygons(folder: DataFolder) -> bool:
    return any('"polygon"' in read_text(path) for path in files_in(folder))


def drawings(folder: DataFolder, files: Sequence[Path]) -> Iterator[tuple[Path, Subset, Drawing]]:
    """With each its image and its split. Only shapes that have an outline stay."""
    seen, with_others = dict[Path, Path](), []
    for path in files:
        try:
            drawing = Drawing.model_validate_json(read_text(path))
        except ValidationError as error:
            first = error.errors()[0]
            place = f" at {'.'.join(map(str, first['loc']))}" * bool(first["loc"])
            raise InputError(f"{path} is not valid for LabelMe{place}: {first['msg']}.") from error
        subset = folder.subset_of(path)
        if not (image := folder.find_image(path.stem, path, subset) or folder.find_image(drawing.image, path, subset)):
            raise InputError(f"{path} is for the image {drawing.image[:200]}, which is not under {folder.root}.")
        if seen.setdefault(image, path) != path:
            raise InputError(f"{seen[image]} and {path} are both for {image}. Keep one.")
        outlined = [each for each in drawing.shapes if len(each.outline)]
        with_others += [path] * (len(outlined) < len(drawing.shapes))
        yield image, folder.subset_of(image) or subset, drawing.model_copy(update={"shapes": outlined})
    if with_others:
        folder.notes.append(f"Points, lines and painted masks were passed over, in {folder.listing(with_others)}.")


def listed_names(folder: DataFolder) -> list[str]:
    """Without the two that LabelMe's own lists begin with."""
    names = read_labels(listing, ()).names if (listing := folder.named(*NAME_FILES)) else []
    return [name for name in names if name not in (IGNORED_LABEL, "_background_")]
