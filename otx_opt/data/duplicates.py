"""Finds images that show the same thing: copies, and near-duplicates such as neighbouring frames of a video."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from otx_opt.data.images import largest_deep_value, open_picture
from otx_opt.entities.dataset import DatasetItemEntity

Items = list[DatasetItemEntity]
_THUMBNAIL = (16, 16)
_ROWS_AT_ONCE = 256
_REFERENCE_IMAGES = 500
# Nearness is relative, since digits or parts on a conveyor all look alike. The yardstick is an image's distance to
# the nearest tenth of the dataset. This share of it takes in noise, recompression and shifts of about 2%.
_NEAR = 0.05
# If that tenth is all one scene, the median distance stands in, times this.
_LEAST_SHARE_OF_MEDIAN = 0.4


class Signature(NamedTuple):
    digest: bytes
    """Of the pixels, so that a copy under another name or with other metadata is found too."""
    pattern: np.ndarray
    """A grey thumbnail with a mean of 0 and a length of 1. The product of two is their correlation."""


def signature(item: DatasetItemEntity) -> Signature:
    # A 16-bit file that uses few of its bits would come out black, like every other.
    largest = largest_deep_value(item.media) if isinstance(item.media, Path) else None
    picture = open_picture(item.media, draft_size=64, bit_depth=max((largest or 2**15).bit_length(), 8))
    pixels = np.asarray(picture)
    grey = Image.fromarray(picture.mean(0)) if isinstance(picture, np.ndarray) else picture.convert("F")
    pattern = np.asarray(grey.resize(_THUMBNAIL, Image.Resampling.BILINEAR)).ravel()
    pattern = pattern - pattern.mean()
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
    return Signature(digest, pattern / (np.linalg.norm(pattern) + 1e-3))


class Duplicates:
    """Near-duplicates must have the same class, where images have one: a small flaw may be all that parts two."""

    def __init__(self, signatures: Mapping[DatasetItemEntity, Signature]) -> None:
        self._places = {item: place for place, item in enumerate(signatures)}
        self._patterns = np.stack([each.pattern for each in signatures.values()])
        self._contents = np.unique([each.digest.hex() for each in signatures.values()], return_inverse=True)[1]
        self._classes = np.array([item.target if isinstance(item.target, int) else -1 for item in signatures])
        reference = np.random.default_rng(0).permutation(len(signatures))[:_REFERENCE_IMAGES]
        self._reference = self._patterns[reference]

    def groups(self, items: Sequence[DatasetItemEntity]) -> list[Items]:
        """Each is an image and its duplicates, so a long video falls into many groups, and not into one chain."""
        free, groups = np.ones(len(items), bool), []
        for place, alike in enumerate(self._matches(items, items)):
            if free[place]:
                groups.append([items[each] for each in np.flatnonzero(alike & free).tolist()])
                free &= ~alike
        return groups

    def apart_from(self, items: Sequence[DatasetItemEntity], others: Sequence[DatasetItemEntity]) -> Items:
        """Those of `items` that have no duplicate among `others`."""
        return [item for item, alike in zip(items, self._matches(items, others), strict=True) if not alike.any()]

    def _matches(self, items: Sequence[DatasetItemEntity], others: Sequence[DatasetItemEntity]) -> Iterator[np.ndarray]:
        """For each item, which of the others are its duplicates."""
        rows, columns = (np.array([self._places[item] for item in each], int) for each in (items, others))
        patterns = self._patterns[columns].T
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            tenth, median = np.quantile(1 - self._patterns[some] @ self._reference.T, (0.1, 0.5), axis=1, keepdims=True)
            near = 1 - self._patterns[some] @ patterns < _NEAR * np.maximum(tenth, _LEAST_SHARE_OF_MEDIAN * median)
            ours, theirs = self._classes[some, None], self._classes[columns]
            same_class = (ours == theirs) | (ours < 0) | (theirs < 0)
            yield from (near & same_class) | (self._contents[some, None] == self._contents[columns])
