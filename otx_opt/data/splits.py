"""Checks every image, and keeps the images that steer a job apart from those that it is fitted on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from otx_opt.data.duplicates import Duplicates, Items, Signature, signature
from otx_opt.entities.dataset import DatasetEntity, DatasetItemEntity, Subset
from otx_opt.errors import InputError

_VALIDATION_SHARE = 0.2
_SHARE_WITHOUT_LABELS = 0.4  # images cost nothing to label then, and evidence is worth more than fitting
_MOST_SET_ASIDE = 5000
_ENOUGH_TO_FIT_ON = 100


@dataclass
class Splits:
    train: Items
    """Shuffled, so that its start is a fair sample."""
    validation: Items
    independent: list[int]
    """Places in `validation`: one image of each group of near-duplicates."""
    test: Items
    independent_test: list[int]
    duplicates_left_out: int
    """Of the training images."""
    validation_left_out: int
    test_left_out: int
    validation_set_aside: bool
    fingerprint: str
    test_fingerprint: str
    evidence: Items = field(default_factory=list)
    """Unlabelled images on which a candidate's distance from the original is measured too."""
    unlabelled: int = 0
    """How many of the training images are such."""


def fingerprint(signatures: Iterable[Signature]) -> str:
    return hashlib.sha256(b"".join(sorted(each.digest for each in signatures))).hexdigest()


def shuffled(items: Items, seed: int = 0) -> Items:
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))]


def make_splits(
    dataset: DatasetEntity,
    seed: int,
    track: Callable[[Iterable[Signature], int], Iterable[Signature]],
    most_evidence: int = 0,
) -> Splits:
    pool = ThreadPoolExecutor()
    try:
        # A user's own dataset may hold a file handle that threads must not share.
        mapper = map if any(callable(item.media) for item in dataset) else pool.map
        signatures = dict(zip(dataset, track(mapper(signature, dataset), len(dataset)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)

    given_validation, given_test = (dataset.get_subset(each).items for each in (Subset.VALIDATION, Subset.TESTING))
    given = [item for item in dataset if item.subset in (Subset.TRAINING, Subset.NONE)]
    if not given:
        raise InputError(
            f"{dataset.folder or 'The dataset'} has no training images. Calibration needs some that are not "
            "validation or test images: add a train split."
        )
    given = shuffled(given, seed)
    if {signatures[item].digest for item in given} <= {
        signatures[item].digest for item in given_validation + given_test
    }:
        raise InputError("Every training image also stands in the validation or test split. Add others.")

    duplicates = Duplicates(signatures)
    enough = min(len(given) / 2, _ENOUGH_TO_FIT_ON)
    groups = duplicates.groups(given_validation) if given_validation else _set_aside(duplicates.groups(given))
    if not groups:
        raise InputError("There are too few images to set a validation split aside: no class has two that differ.")
    if given_validation and len(duplicates.apart_from(given, given_validation)) < enough:
        # The data was split frame by frame, and its scenes lie on both sides. Every other one goes to training.
        shared = {*given_validation} - {*duplicates.apart_from(given_validation, given)}
        moved = [group for group in groups if shared.intersection(group)][1::2]
        groups = [group for group in groups if group not in moved]
    members = {item for group in groups for item in group}
    validation = [item for item in given_validation or given if item in members]
    test = duplicates.apart_from(given_test, validation)
    if len(train := duplicates.apart_from(given, validation + test)) < enough:
        train = duplicates.apart_from(given, validation)
        test = duplicates.apart_from(test, train)
    if not train:
        raise InputError("Every training image is nearly the same as a validation image. Add others.")
    further = shuffled(dataset.get_subset(Subset.UNLABELED).items, seed)
    scenes = duplicates.groups(duplicates.apart_from(further, validation + test + train))
    witnesses = min(len(scenes) // 2, most_evidence)
    for_fitting = [item for scene in scenes[witnesses:] for item in scene]
    return Splits(
        train=shuffled(train + for_fitting, seed) if for_fitting else train,
        evidence=[scene[0] for scene in scenes[:witnesses]],
        unlabelled=len(for_fitting),
        validation=validation,
        independent=_leaders(validation, groups),
        test=test,
        independent_test=_leaders(test, duplicates.groups(test)),
        duplicates_left_out=len(given) - len(train) - (0 if given_validation else len(validation)),
        validation_left_out=max(len(given_validation) - len(validation), 0),
        test_left_out=len(given_test) - len(test),
        validation_set_aside=not given_validation,
        fingerprint=hashlib.sha256(
            repr([(signatures[item].digest, item.target, item.subset) for item in dataset]).encode()
        ).hexdigest(),
        test_fingerprint=fingerprint(signatures[item] for item in given_test),
    )


def _leaders(items: Items, groups: Sequence[Items]) -> list[int]:
    first = {group[0] for group in groups}
    return [place for place, item in enumerate(items) if item in first]


def _set_aside(groups: Sequence[Items]) -> list[Items]:
    """The same share of each class's groups of near-duplicates. A class's only group stays in training."""
    usual = _SHARE_WITHOUT_LABELS if groups[0][0].target is None else _VALIDATION_SHARE
    share = min(usual, _MOST_SET_ASIDE / sum(map(len, groups)))
    classes: dict[object, list[Items]] = defaultdict(list)
    for group in groups:
        classes[_class_of(group[0])].append(group)
    return [group for own in classes.values() if len(own) > 1 for group in own[: max(1, round(share * len(own)))]]


def _class_of(item: DatasetItemEntity) -> int | None:
    return item.target if isinstance(item.target, int) else None
