"""Serves model inputs: as they are for scoring, and randomly cropped for training."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from otx_opt.data.images import Picture, open_picture, size_of
from otx_opt.data.transform import normalize, region_pixels, to_pixels, window
from otx_opt.entities.dataset import DatasetItemEntity, Region
from otx_opt.entities.preprocessing import Preprocessing

_CACHE_BYTES = 200 * 2**20


class ImageLoader:
    """Remembers resized pixels up to a fixed size: decoding takes longer than running a small model."""

    def __init__(self) -> None:
        self._cache: dict[DatasetItemEntity, np.ndarray] = {}
        self._cached_for: dict[str, object] = {}
        self.sizes: dict[DatasetItemEntity, tuple[int, int]] = {}
        """The width and height of each image that has been served."""

    def inputs(self, items: Iterable[DatasetItemEntity], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
        """Yields batches of one image."""
        resizing = preprocessing.model_dump(exclude={"mean", "std", "channel_order"})
        resizing["channels"] = len(preprocessing.mean)
        for item in items:
            if resizing != self._cached_for:
                self._cache, self._cached_for = {}, resizing
            if (pixels := self._cache.get(item)) is None:
                pixels = to_pixels(self._open(item, preprocessing), preprocessing)
                if (len(self._cache) + 1) * pixels.nbytes <= _CACHE_BYTES:
                    self._cache[item] = pixels
            yield normalize(pixels, preprocessing)[None]

    def photos(self, items: Iterable[DatasetItemEntity], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
        """As `inputs`, for a model that does its own preprocessing."""
        return (np.array(self._open(item, preprocessing))[None] for item in items)

    def _open(self, item: DatasetItemEntity, preprocessing: Preprocessing) -> Picture:
        picture = open_picture(item.media, bit_depth=preprocessing.bit_depth)
        self.sizes[item] = size_of(picture)
        return picture


@dataclass
class View:
    """One random crop of an image. It can be rendered in several ways: a student's and its teacher's."""

    item: DatasetItemEntity
    seed: tuple[int, ...]
    smallest_area: float
    flip: bool
    bit_depth: int = 16
    _size: tuple[int, int] | None = field(default=None, repr=False)
    _rendered: tuple[Preprocessing, np.ndarray] | None = field(default=None, repr=False)

    @property
    def is_repeatable(self) -> bool:
        """Once rendered. A ready tensor may come out of its dataset differently each time."""
        return self._size is not None

    def region(self, preprocessing: Preprocessing) -> Region:
        """Once rendered. Ready tensors stay whole: their dataset does its own augmentation."""
        if self._size is None:
            return Region()
        (own_width, own_height), random = self._size, np.random.default_rng(self.seed)
        bounds = window(self._size, preprocessing) if preprocessing.resize == "letterbox" else Region()
        widest, highest = width, height = bounds.right - bounds.left, bounds.bottom - bounds.top
        if preprocessing.resize == "crop":
            aspect = preprocessing.input_size[1] / preprocessing.input_size[0] * own_height / own_width
            width, height = min(1, aspect), min(1, 1 / aspect)
        scale, skew = math.sqrt(random.uniform(self.smallest_area, 1)), math.exp(random.uniform(-0.1, 0.1))
        width, height = min(widest, width * scale * skew), min(highest, height * scale / skew)
        left, top = _start(random, width, bounds.left, widest), _start(random, height, bounds.top, highest)
        return Region(left, top, left + width, top + height, self.flip and random.random() < 0.5)

    def render(self, preprocessing: Preprocessing) -> np.ndarray:
        """It keeps the crop's pixels and not the photo, so that memory follows the input size."""
        if self._rendered is None or (self.is_repeatable and self._rendered[0] != preprocessing):
            picture = open_picture(self.item.media, bit_depth=self.bit_depth)
            if isinstance(picture, np.ndarray):
                self._rendered = preprocessing, picture
            else:
                self._size = picture.size
                self._rendered = preprocessing, region_pixels(picture, self.region(preprocessing), preprocessing)
        pixels = self._rendered[1]
        return normalize(pixels, preprocessing) if self.is_repeatable else to_pixels(pixels, preprocessing)


def _start(random: np.random.Generator, length: float, earliest: float, room: float) -> float:
    """Of a crop along one side. It shows padding only if it is longer than the image."""
    if length <= 1:
        return random.uniform(0, 1 - length)
    return float(np.clip(earliest + random.uniform(0, room - length), 1 - length, 0))
