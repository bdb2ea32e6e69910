"""Masks, by reference: each is read when it is needed, and then let go."""

import hashlib
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from otx_opt import InputError, Region, open_image

IGNORED = -1
VOID = 255
"""The stored value that nearly every dataset uses for pixels without a class."""
_MASKS_TO_LOOK_AT = 32
Colors = Mapping[tuple[int, ...], int]


@dataclass(frozen=True)
class Mask:
    read: Callable[[], np.ndarray] = field(repr=False)
    """Gives the stored values."""
    values: tuple[int, ...]
    """Those that occur, in rising order."""
    classes: tuple[int, ...]
    """The class of each of them."""
    digest: str
    region: Region = Region()  # noqa: RUF009

    @classmethod
    def of(cls, read: Callable[[], np.ndarray], stored: np.ndarray) -> "Mask":
        values = tuple(np.flatnonzero(np.bincount(stored.ravel())).tolist())
        return cls(read, values, values, hashlib.sha256(stored.tobytes()).hexdigest()[:16])

    @classmethod
    def holding(cls, classes: np.ndarray) -> "Mask":
        """One that has no file, and so stays in memory, packed."""
        packed, shape = zlib.compress(classes.astype(np.int16).tobytes(), 1), classes.shape
        return cls.of(lambda: np.frombuffer(zlib.decompress(packed), np.int16).reshape(shape), classes)

    def black_and_white(self) -> "Mask":
        def read() -> np.ndarray:
            return (self.read() > VOID // 2).astype(np.int16)

        values = tuple(sorted({int(value > VOID // 2) for value in self.values}))
        return Mask(read, values, values, self.digest)

    def load(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """The class of each pixel of the region, at this height and width or else at its own."""
        stored = self.read()
        table = np.full(self.values[-1] + 1, IGNORED, np.int16)
        table[list(self.values)] = self.classes
        if not size:
            return table[stored]
        return np.where(shown_part(size, self.region), table[resampled(stored, size, self.region)], np.int16(IGNORED))


def have_soft_edges(masks: Sequence[Mask]) -> bool:
    """Whether they are black and white, and their grey levels only seams. A class would fill areas."""
    values = {value for mask in masks for value in mask.values}
    if min(values) > 0 or not 0.9 * VOID <= max(values) <= VOID or not any(VOID / 4 <= each < VOID for each in values):
        return False
    grey = flat = 0
    for stored in (mask.read() for mask in masks[:: math.ceil(len(masks) / _MASKS_TO_LOOK_AT)]):
        corner = stored[:-1, :-1]
        is_grey = (corner > 0) & (corner < VOID)
        grey += is_grey.sum()
        flat += (is_grey & (corner == stored[1:, :-1]) & (corner == stored[:-1, 1:]) & (corner == stored[1:, 1:])).sum()
    return flat < grey / 4


def shown_part(size: tuple[int, int], region: Region) -> np.ndarray:
    """For each pixel of the region at this height and width, whether it is image and not padding."""
    down, across = _shares(size, region)
    return (np.abs(down - 0.5) <= 0.5)[:, None] & (np.abs(across - 0.5) <= 0.5)


def resampled(values: np.ndarray, size: tuple[int, int], region: Region = Region()) -> np.ndarray:  # noqa: B008
    """Nearest neighbour, to this height and width."""
    rows, columns = (
        (shares * length).astype(int).clip(0, length - 1)
        for shares, length in zip(_shares(size, region), values.shape, strict=True)
    )
    return values[rows][:, columns]


def _shares(size: tuple[int, int], region: Region) -> tuple[np.ndarray, np.ndarray]:
    """Where the centres of that many rows and columns lie on the image."""
    down, across = ((np.arange(count) + 0.5) / count for count in size)
    down, across = region.top + down * (region.bottom - region.top), region.left + across * (region.right - region.left)
    return down, across[::-1] if region.mirrored else across


def read_mask(path: Path, colors: Colors) -> np.ndarray:
    with open_image(path) as file:
        if file.format == "JPEG":
            raise InputError(f"The mask {path} is a JPEG, whose compression makes up classes. Export masks as PNG.")
        return mask_values(ImageOps.exif_transpose(file), colors, path)


def mask_values(image: Image.Image, colors: Colors, source: object) -> np.ndarray:
    """By colour if `colors` has all of the mask's. Otherwise by palette index or grey level."""
    grey_legend = bool(colors) and all(len(set(color)) == 1 for color, index in colors.items() if index != VOID)
    if image.mode in ("RGB", "RGBA") or (image.mode == "P" and colors) or (image.mode in ("1", "L") and grey_legend):
        rgb = np.asarray(image.convert("RGB"), np.int32)
        packed, first, inverse = np.unique(
            rgb @ np.array([65536, 256, 1], np.int32), return_index=True, return_inverse=True
        )
        used = [tuple(int(value).to_bytes(3)) for value in packed]
        if all(color in colors for color in used):
            return np.array([colors[color] for color in used])[inverse].reshape(rgb.shape[:2])
        indices = np.asarray(image) if image.mode in ("P", "L") else rgb[..., 0]
        # Indices must not say otherwise than the colours do, or one class would differ between masks.
        agree = all(colors.get(color, index) == index for color, index in zip(used, indices.flat[first], strict=True))
        if agree and (image.mode == "P" or all(len(set(color)) == 1 for color in used)):
            return indices.astype(np.int16)
        unknown = max((color for color in used if color not in colors), key=lambda color: len(set(color)) > 1)
        raise InputError(
            f"The mask {source} has the colour {unknown}, and nothing says which class that is. Put a "
            "labelmap.txt beside the data, with a line such as `road:128,64,128` for each class."
        )
    values = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
    if (
        values.ndim != 2
        or values.min() < 0
        or values.max() >= 2**15
        or (values.dtype.kind == "f" and (values % 1).any())
    ):
        raise InputError(f"The mask {source} does not hold a class index for each pixel.")
    return values.astype(np.int16)
