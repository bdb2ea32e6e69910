"""Decoding images."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from otx_opt.errors import InputError, first_line

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
# Naming the formats keeps Pillow from handing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_LONGEST_SIDE = 65_535

Picture = Image.Image | np.ndarray
"""An 8-bit RGB image, or a float array (channels first) that is ready for the model."""


def open_picture(media: Any, draft_size: int | None = None, bit_depth: int = 16) -> Picture:
    """Reads a dataset item's media. With `draft_size`, a JPEG may be decoded smaller, which is faster."""
    if isinstance(media, Path):
        return _open_file(media, draft_size, bit_depth)
    content = media()
    if isinstance(content, Image.Image):
        return _to_rgb(content, _deep_scale(content), bit_depth)
    array = np.asarray(content)
    if array.dtype == np.uint8:
        if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] > 4:
            array = array.transpose(1, 2, 0)
        return _to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
    if array.dtype.kind != "f" or array.ndim != 3 or array.shape[0] not in (1, 3):
        raise InputError(
            f"A dataset item is a {array.dtype} array of shape {array.shape}. Valid: a PIL image, "
            "an 8-bit array, or a float tensor of shape (channels, height, width)."
        )
    return array.astype(np.float32)


def _open_file(path: Path, draft_size: int | None, bit_depth: int) -> Image.Image:
    with open_image(path) as image:
        if draft_size:
            image.draft(None, (draft_size, draft_size))
        scale = _deep_scale(image)
        return _to_rgb(ImageOps.exif_transpose(image), scale, bit_depth)


def size_of(picture: Picture) -> tuple[int, int]:
    """Width and height."""
    return (picture.shape[2], picture.shape[1]) if isinstance(picture, np.ndarray) else picture.size


def image_size(path: Path) -> tuple[int, int]:
    """Width and height once it stands upright, without decoding it."""
    with open_image(path) as image:
        # Pillow turns a TIFF by itself, and gives the size that it will then have.
        on_its_side = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if on_its_side else image.size


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The file as it is stored. Whatever goes wrong with it in the block becomes an `InputError`."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if max(image.size) > _LONGEST_SIDE:
                raise InputError(
                    f"The image {path} has {image.width:,}x{image.height:,} pixels, and the limit for a side is "
                    f"{_LONGEST_SIDE:,}. Shrink or remove it."
                )
            yield image
    except FileNotFoundError as error:
        raise InputError(f"The image {path} does not exist.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise InputError(
            f"Cannot read the image {path}: {cause}. Replace or remove it. Valid formats: {', '.join(_FORMATS)}."
        ) from error


def largest_deep_value(media: Any) -> int | None:
    """Of an image with 16 bits for a value. None for any other."""
    with open_image(media) if isinstance(media, Path) else nullcontext(media()) as image:
        if not isinstance(image, Image.Image) or not (scale := _deep_scale(image)):
            return None
        return scale * int(np.asarray(image if scale == 1 else image.convert("RGB")).max())


def _deep_scale(image: Image.Image) -> int | None:
    """What Pillow's values are to be multiplied by to give the stored 16-bit ones, before the image is decoded.

    Of colour images it keeps only the upper byte.
    """
    if image.mode.startswith("I"):
        return 1
    return (
        257 if any("RGB" in str(tile.args) and ";16" in str(tile.args) for tile in getattr(image, "tile", ())) else None
    )


def _to_rgb(image: Image.Image, scale: int | None = None, bit_depth: int = 16) -> Image.Image:
    # Pillow's own conversion clips these modes at 255 rather than scaling them.
    if scale:
        values = np.asarray(image if scale == 1 else image.convert("RGB")) * np.float32(
            scale * 255 / (2**bit_depth - 1)
        )
        return Image.fromarray(values.round().clip(0, 255).astype(np.uint8)).convert("RGB")
    if image.mode == "F":
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 1:
            raise ValueError("its floating-point pixels lie outside 0-1")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    return image.convert("RGB")
