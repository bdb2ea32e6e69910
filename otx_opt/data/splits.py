"""Checks every image, and keeps the images that steer a job apart from those that it is fitted on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from otx_opt.data.images import open_picture
from otx_opt.entities.dataset import DatasetEntity, DatasetItemEntity, Subset
from otx_opt.errors import InputError

_VALIDATION_SHARE = 0.2
_MOST_SET_ASIDE = 5000

Items = list[DatasetItemEntity]


@dataclass
class Splits:
    train: Items
    """Shuffled, so that its start is a fair sample."""
    validation: Items
    test: Items
    duplicates_left_out: int
    validation_set_aside: bool
    fingerprint: str
    test_fingerprint: str


def content_hash(item: DatasetItemEntity) -> bytes:
    """Of the pixels, so that a copy under another name or with other metadata is found too."""
    pixels = np.asarray(open_picture(item.media, draft_size=64))
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()


def fingerprint(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def make_splits(dataset: DatasetEntity, seed: int, track: Callable[[Iterable[bytes], int], Iterable[bytes]]) -> Splits:
    pool = ThreadPoolExecutor()
    try:
        # A user's own dataset may hold a file handle that threads must not share.
        mapper = map if any(callable(item.media) for item in dataset) else pool.map
        hashes = dict(zip(dataset, track(mapper(content_hash, dataset), len(dataset)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)

    random = np.random.default_rng(seed)
    validation, test = dataset.get_subset(Subset.VALIDATION).items, dataset.get_subset(Subset.TESTING).items
    given = [item for item in dataset if item.subset in (Subset.TRAINING, Subset.NONE)]
    if not given:
        raise InputError(
            f"{dataset.folder or 'The dataset'} has no training images. Calibration needs some that are not "
            "validation or test images: add a train split."
        )
    given = [given[index] for index in random.permutation(len(given))]
    held_out = {hashes[item] for item in validation + test}
    set_aside = [] if validation else _set_aside([item for item in given if hashes[item] not in held_out])
    held_out |= {hashes[item] for item in set_aside}
    train = [item for item in given if hashes[item] not in held_out]
    if not train:
        raise InputError("Every training image also stands in the validation or test split. Add others.")
    if not validation and not set_aside:
        raise InputError("There are too few images to set a validation split aside: no class has two.")
    return Splits(
        train=train,
        validation=validation or set_aside,
        test=test,
        duplicates_left_out=len(given) - len(train) - len(set_aside),
        validation_set_aside=not validation,
        fingerprint=hashlib.sha256(
            repr([(hashes[item], item.target, item.subset) for item in dataset]).encode()
        ).hexdigest(),
        test_fingerprint=fingerprint(hashes[item] for item in test),
    )


def _set_aside(shuffled: Sequence[DatasetItemEntity]) -> Items:
    """The same share of each class. A class's only image stays in training."""
    share = min(_VALIDATION_SHARE, _MOST_SET_ASIDE / max(len(shuffled), 1))
    classes: dict[object, Items] = defaultdict(list)
    for item in shuffled:
        classes[item.target if isinstance(item.target, int) else None].append(item)
    return [item for items in classes.values() if len(items) > 1 for item in items[: max(1, round(share * len(items)))]]
