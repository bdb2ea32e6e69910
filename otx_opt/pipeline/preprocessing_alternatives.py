"""The usual ways to prepare an image, each as changes to the current way."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from otx_opt.data.images import largest_deep_value, open_picture, size_of
from otx_opt.data.loader import ImageLoader
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.preprocessing import Preprocessing, Resize

Changes = dict[str, Any]
Items = Sequence[DatasetItemEntity]
_USUAL_SIDES = (32, 64, 128, 224, 299)
_LARGEST_SIDE = 512
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_IMAGENET = Preprocessing()
_GREY_IMAGENET = (0.449,), (0.226,)


def bit_depths(items: Items) -> list[Changes]:
    """Those that hold the images' values, least first. None if they are not 16-bit files."""
    values = [value for item in items if (value := largest_deep_value(item.media)) is not None]
    return [{"bit_depth": depth} for depth in _BIT_DEPTHS if values and max(values) < 2**depth]


def sizes(items: Items) -> list[Changes]:
    width, height = np.median([size_of(open_picture(item.media)) for item in items], 0).astype(int).tolist()
    own = [{"input_size": (height, width), "crop_pct": 1.0}] * (max(width, height) <= _LARGEST_SIDE)
    return [*own, *({"input_size": (side, side)} for side in _USUAL_SIDES)]


def normalizations(items: Items, current: Preprocessing, given: Collection[str]) -> Iterator[Changes]:
    """`given` names what the user set. Beside a mean of theirs each usual std is tried too, and the reverse."""
    channels, left_open = len(current.mean), {"mean", "std"} - {*given}
    pixels = np.concatenate(list(ImageLoader().inputs(items, current.changed(mean=[0] * channels, std=[1] * channels))))
    of_data = [each((0, 2, 3)).clip(1e-3).astype(float).round(3).tolist() for each in (pixels.mean, pixels.std)]
    ranges = [([mean] * channels, [std] * channels) for mean, std in ((0.0, 1.0), (0.5, 0.5), (0.0, 1 / 255))]
    for mean, std in ((_IMAGENET.mean, _IMAGENET.std) if channels == 3 else _GREY_IMAGENET, *ranges, of_data):
        yield (both := {"mean": tuple(mean), "std": tuple(std)})
        yield {key: both[key] for key in left_open}
    if channels == 3:
        yield {"channel_order": "rgb" if current.channel_order == "bgr" else "bgr"}
        yield {"mean": _IMAGENET.mean[::-1], "std": (1 / 255,) * 3, "channel_order": "bgr"}  # Caffe's


def framings(resizes: Collection[Resize]) -> list[Changes]:
    with_margin = [{"resize": "crop", "crop_pct": _IMAGENET.crop_pct}] * ("crop" in resizes)
    return [*({"resize": resize, "crop_pct": 1.0} for resize in resizes), *with_margin]
