"""Decoding images, and turning them into model inputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError, first_line

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
# Naming the formats keeps Pillow from handing a disguised PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")

Picture = Image.Image | np.ndarray
"""An 8-bit RGB image, or a float array (channels first) that is ready for the model."""


def open_picture(media: Any, draft_size: int | None = None) -> Picture:
    """Reads a dataset item's media. With `draft_size`, a JPEG may be decoded smaller, which is faster."""
    if isinstance(media, Path):
        return _open_file(media, draft_size)
    content = media()
    if isinstance(content, Image.Image):
        return _to_rgb(content)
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


def _open_file(path: Path, draft_size: int | None) -> Image.Image:
    with open_image(path) as image:
        if draft_size:
            image.draft(None, (draft_size, draft_size))
        return _to_rgb(ImageOps.exif_transpose(image))


def image_size(path: Path) -> tuple[int, int]:
    """Width and height once it stands upright, without decoding it."""
    with open_image(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if on_its_side else image.size


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The file as it is stored. Whatever goes wrong with it in the block becomes an `InputError`."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except FileNotFoundError as error:
        raise InputError(f"The image {path} does not exist.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path}: {first_line(error)}. Replace or remove it. "
            f"Valid formats: {', '.join(_FORMATS)}."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips these modes at 255 rather than scaling them.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 1:
            raise ValueError("its floating-point pixels lie outside 0-1")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    return image.convert("RGB")


def to_pixels(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    """Resizes and centre-crops, rounding as torchvision and timm do. The result is channels first."""
    if isinstance(picture, np.ndarray):
        return _checked_tensor(picture, preprocessing)
    preprocessing.require_known()
    height, width = preprocessing.input_size
    full_height, full_width = (math.floor(side / preprocessing.crop_pct + 1e-6) for side in (height, width))
    if preprocessing.resize == "crop":
        if picture.width * full_height >= picture.height * full_width:
            full_width = full_height * picture.width // picture.height
        else:
            full_height = full_width * picture.height // picture.width
    resized = _resized(picture, (0, 0, *picture.size), (full_width, full_height), preprocessing)
    whole: Any = round if preprocessing.crop_offset == "round" else math.floor
    left, top = whole((full_width - width) / 2), whole((full_height - height) / 2)
    return _channels_first(resized.crop((left, top, left + width, top + height)), preprocessing)


def region_pixels(
    image: Image.Image, box: tuple[float, float, float, float], preprocessing: Preprocessing
) -> np.ndarray:
    height, width = preprocessing.input_size
    return _channels_first(_resized(image, box, (width, height), preprocessing), preprocessing)


def normalize(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return pixels
    mean = np.array(preprocessing.mean, np.float32).reshape(-1, 1, 1)
    std = np.array(preprocessing.std, np.float32).reshape(-1, 1, 1)
    values = pixels * (1 / (255 * std))
    values -= mean / std
    return values


def _resized(
    image: Image.Image, box: tuple[float, float, float, float], size: tuple[int, int], preprocessing: Preprocessing
) -> Image.Image:
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.antialias or resampling == Image.Resampling.LANCZOS:
        return image.resize(size, resampling, box)
    return image.transform(size, Image.Transform.EXTENT, box, resampling)


def _channels_first(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    if len(preprocessing.mean) == 1:
        return np.array(image.convert("L"))[None]
    pixels = np.asarray(image).transpose(2, 0, 1)
    return np.ascontiguousarray(pixels[::-1] if preprocessing.channel_order == "bgr" else pixels)


def _checked_tensor(tensor: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if tensor.shape != preprocessing.input_shape[1:]:
        raise InputError(
            f"A dataset item is a tensor of shape {tensor.shape}, and the model takes "
            f"{preprocessing.input_shape[1:]}. Give tensors of that one shape, or raw images."
        )
    return tensor
