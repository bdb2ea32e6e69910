"""From a picture to a model's input: crop, stretch or letterbox, and then normalize."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from otx_opt.data.images import Picture
from otx_opt.entities.dataset import Region
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError

Box = tuple[float, float, float, float]
_MOST_UNSEEN = 16


class Placement(NamedTuple):
    """The size that an image is resized to, and where on that the input begins. Padding makes a start negative."""

    width: int
    height: int
    left: int
    top: int


def placement(size: tuple[int, int], preprocessing: Preprocessing) -> Placement:
    """For an image of this width and height. Crops round as torchvision's and timm's do."""
    (own_width, own_height), (height, width) = size, preprocessing.input_size
    whole: Any = round if preprocessing.crop_offset == "round" else math.floor
    if preprocessing.resize == "letterbox":
        new_width = min(max(whole(own_width * height / own_height), 1), width)
        new_height = min(max(whole(own_height * width / own_width), 1), height)
        if preprocessing.pad_position == "corner":
            return Placement(new_width, new_height, 0, 0)
        return Placement(new_width, new_height, -((width - new_width) // 2), -((height - new_height) // 2))
    new_height, new_width = size_before_crop(preprocessing)
    if preprocessing.resize == "crop":
        wide, high = new_height * own_width // own_height, new_width * own_height // own_width
        new_width, new_height = max(wide, new_width), max(high, new_height)
    return Placement(new_width, new_height, whole((new_width - width) / 2), whole((new_height - height) / 2))


def size_before_crop(preprocessing: Preprocessing) -> tuple[int, int]:
    height, width = (math.floor(side / preprocessing.crop_pct + 1e-6) for side in preprocessing.input_size)
    return height, width


def window(size: tuple[int, int], preprocessing: Preprocessing) -> Region:
    """What the input shows of an image of this width and height. That is the way back for boxes and masks."""
    (width, height, left, top), (rows, columns) = placement(size, preprocessing), preprocessing.input_size
    return Region(left / width, top / height, (left + columns) / width, (top + rows) / height)


def to_input(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    """A batch of one."""
    return normalize(to_pixels(picture, preprocessing), preprocessing)[None]


def to_pixels(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    """The input's 8-bit RGB or grey pixels, channels first. A ready tensor stays as it is."""
    if isinstance(picture, np.ndarray):
        return _checked_tensor(picture, preprocessing)
    preprocessing.require_known()
    width, height, left, top = placement(picture.size, preprocessing)
    if width * height > _MOST_UNSEEN * math.prod(preprocessing.input_size):  # a long strip would fill the memory
        return region_pixels(picture, window(picture.size, preprocessing), preprocessing)
    return _framed(_resized(picture, (0, 0, *picture.size), (width, height), preprocessing), -left, -top, preprocessing)


def region_pixels(image: Image.Image, region: Region, preprocessing: Preprocessing) -> np.ndarray:
    """As `to_pixels`, for a region that training chose."""
    rows, columns = preprocessing.input_size
    left, top, right, bottom = np.clip(region[:4], 0, 1).tolist()
    across, down = columns / (region.right - region.left), rows / (region.bottom - region.top)
    box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    size = max(round((right - left) * across), 1), max(round((bottom - top) * down), 1)
    corner = round((left - region.left) * across), round((top - region.top) * down)
    pixels = _framed(_resized(image, box, size, preprocessing), *corner, preprocessing)
    return pixels[..., ::-1] if region.mirrored else pixels


def normalize(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return pixels
    gain, offset = gain_and_offset(preprocessing)
    values = (pixels[::-1] if preprocessing.channel_order == "bgr" else pixels) * gain
    values += offset
    return values


def gain_and_offset(preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray]:
    """From levels of 0 to 255 to the input's values, by channel in the model's order."""
    mean, std = (np.array(each, np.float32).reshape(-1, 1, 1) for each in (preprocessing.mean, preprocessing.std))
    return 1 / (255 * std), -mean / std


def _resized(image: Image.Image, box: Box, size: tuple[int, int], preprocessing: Preprocessing) -> Image.Image:
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.antialias or resampling == Image.Resampling.LANCZOS:
        return image.resize(size, resampling, box)
    return image.transform(size, Image.Transform.EXTENT, box, resampling)


def _framed(image: Image.Image, left: int, top: int, preprocessing: Preprocessing) -> np.ndarray:
    """The input's frame, with the image's corner at that place on it."""
    frame = Image.new("RGB", preprocessing.input_size[::-1], (preprocessing.pad_value * 3)[:3])
    frame.paste(image, (left, top))
    if len(preprocessing.mean) == 1:
        return np.array(frame.convert("L"))[None]
    return np.ascontiguousarray(np.asarray(frame).transpose(2, 0, 1))


def _checked_tensor(tensor: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if tensor.shape != preprocessing.input_shape[1:]:
        raise InputError(
            f"A dataset item is a tensor of shape {tensor.shape}, and the model takes "
            f"{preprocessing.input_shape[1:]}. Give tensors of that one shape, or raw images."
        )
    return tensor
