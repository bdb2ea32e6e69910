"""Serves model inputs: as they are for scoring, and randomly cropped for training."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from otx_opt.data.images import Picture, normalize, open_picture, region_pixels, to_pixels
from otx_opt.entities.dataset import DatasetItemEntity, Region
from otx_opt.entities.preprocessing import Preprocessing

_CACHE_BYTES = 200 * 2**20


class ImageLoader:
    """Remembers resized pixels up to a fixed size: decoding takes longer than running a small model."""

    def __init__(self) -> None:
        self._cache: dict[DatasetItemEntity, np.ndarray] = {}
        self._cached_for: Preprocessing | None = None

    def inputs(self, items: Iterable[DatasetItemEntity], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
        """Yields batches of one image."""
        for item in items:
            yield normalize(self._pixels(item, preprocessing), preprocessing)[None]

    def _pixels(self, item: DatasetItemEntity, preprocessing: Preprocessing) -> np.ndarray:
        if preprocessing != self._cached_for:
            self._cache, self._cached_for = {}, preprocessing
        if item in self._cache:
            return self._cache[item]
        pixels = to_pixels(open_picture(item.media), preprocessing)
        if (len(self._cache) + 1) * pixels.nbytes <= _CACHE_BYTES:
            self._cache[item] = pixels
        return pixels


@dataclass
class View:
    """One random crop of an image. It can be rendered at several sizes: a student's and its teacher's."""

    item: DatasetItemEntity
    seed: tuple[int, ...]
    smallest_area: float
    flip: bool

    @cached_property
    def picture(self) -> Picture:
        return open_picture(self.item.media)

    def region(self, preprocessing: Preprocessing) -> Region:
        """Ready tensors stay whole: their dataset does its own augmentation."""
        picture, random = self.picture, np.random.default_rng(self.seed)
        if isinstance(picture, np.ndarray):
            return Region()
        width = height = 1.0
        if preprocessing.resize == "crop":
            aspect = preprocessing.input_size[1] / preprocessing.input_size[0] * picture.height / picture.width
            width, height = min(1, aspect), min(1, 1 / aspect)
        scale, skew = math.sqrt(random.uniform(self.smallest_area, 1)), math.exp(random.uniform(-0.1, 0.1))
        width, height = min(1, width * scale * skew), min(1, height * scale / skew)
        left, top = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
        return Region(left, top, min(1, left + width), min(1, top + height), self.flip and random.random() < 0.5)

    def render(self, preprocessing: Preprocessing) -> np.ndarray:
        picture, (left, top, right, bottom, mirrored) = self.picture, self.region(preprocessing)
        if isinstance(picture, np.ndarray):
            return to_pixels(picture, preprocessing)
        box = (left * picture.width, top * picture.height, right * picture.width, bottom * picture.height)
        return normalize(region_pixels(picture, box, preprocessing)[..., :: -1 if mirrored else 1], preprocessing)
