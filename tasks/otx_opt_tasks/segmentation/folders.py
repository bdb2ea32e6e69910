"""Finds each image's mask in a folder, or draws it from LabelMe's shapes."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from otx_opt import DataFolder, DatasetEntity, DatasetItemEntity, InputError, LabelEntity, Subset, image_size, name_key
from otx_opt_tasks.common import labelme
from otx_opt_tasks.common.labels import first_spellings
from otx_opt_tasks.segmentation.legends import Legend, find_legend
from otx_opt_tasks.segmentation.masks import VOID, Mask, read_mask

_VALID = (
    "Valid: images/ and masks/ with files of the same names, in or above train/, val/ and test/; "
    "Pascal VOC's SegmentationClass; Cityscapes' labelTrainIds; or LabelMe's JSON files."
)
_AFFIXES = re.compile(
    r"^(image|img|mask|gt|label)[_-]|[_.-]((mask|gt|label|seg|segmentation)s?|l|leftimg8bit|gtfine_labeltrainids)$"
)
_OTHER_MASKS = re.compile(r"segmentationobject|_gtfine_(?!labeltrainids)")


def read_folder(folder: DataFolder) -> tuple[DatasetEntity, Legend]:
    files = [path for path in folder.masks if not _OTHER_MASKS.search("/".join(folder.parts(path)))]
    if not files and (drawn := labelme.files_in(folder)):
        return _read_drawings(folder, drawn)
    if not files or not folder.images:
        raise InputError(f"No images with class masks were found. {folder.contents()} {_VALID}")
    masks, legend = _pair(folder, files), find_legend(folder)
    splits: dict[Subset, list[Path]] = defaultdict(list)
    for subset, listing in folder.split_lists("segmentation", "splits", "").items():
        splits[subset] = folder.listed_images(listing, subset)
    # VOC has masks for only some of its images.
    every = masks if any("segmentationclass" in folder.parts(path) for path in files) else folder.images
    for image in every if not splits else ():
        splits[folder.subset_of(image)].append(image)

    items = []
    for subset, images in splits.items():
        bare = [image for image in images if image not in masks]
        if bare and (subset != Subset.TESTING or len(bare) < len(images)):
            raise InputError(f"{len(bare)} images in {folder.root} have no mask: {folder.listing(bare)}.")
        items += [DatasetItemEntity(each, _file_mask(each, masks[each], legend), subset) for each in images if not bare]
    return _dataset(folder, items), legend


def _dataset(folder: DataFolder, items: list[DatasetItemEntity]) -> DatasetEntity:
    folder.pass_over(sorted({*folder.images} - {item.media for item in items}), "images are unlisted or have no mask")
    return DatasetEntity(items, folder=folder.source, notes=folder.notes)


def _pair(folder: DataFolder, files: Sequence[Path]) -> dict[Path, Path]:
    """Each image's mask."""

    def paired(keys: dict[Path, str]) -> int:
        of_images = {keys[image] for image in folder.images}
        return sum(keys[mask] in of_images for mask in files)

    namings: list[Callable[[Sequence[Path]], dict[Path, str]]] = [_without_usual_affixes, _without_shared_affixes]
    choices = (of_images(folder.images) | of_masks(files) for of_images in namings for of_masks in namings)
    keys, namesakes = max(choices, key=paired), defaultdict(list)
    for image in folder.images:
        namesakes[keys[image]].append(image)
    masks: dict[Path, Path] = {}
    missing = []
    for mask in files:
        subset, parts = folder.subset_of(mask), {*folder.parts(mask)}
        found = [
            image for image in namesakes[keys[mask]] if folder.subset_of(image) in (subset, Subset.NONE) or not subset
        ]
        fits = {image: (len(parts & {*folder.parts(image)[:-1]}), image.stem == mask.stem) for image in found}
        closest = max(fits.values(), default=None)
        best = [image for image in found if fits[image] == closest]
        if not best:
            missing.append(mask)
        elif len(best) > 1:
            raise InputError(f"The mask {mask} may be for {folder.listing(best)}. Give the images different names.")
        elif masks.setdefault(best[0], mask) != mask:
            raise InputError(f"{masks[best[0]]} and {mask} are both masks of {best[0]}. Keep one.")
    if missing:
        raise InputError(f"{len(missing)} masks in {folder.root} have no image: {folder.listing(missing)}. {_VALID}")
    return masks


def _without_usual_affixes(paths: Sequence[Path]) -> dict[Path, str]:
    return {path: _AFFIXES.sub("", name_key(path.stem)) for path in paths}


def _without_shared_affixes(paths: Sequence[Path]) -> dict[Path, str]:
    """Whatever words all files of a folder begin or end with, as in 21_training.tif and 21_manual1.gif."""
    by_folder, keys = defaultdict(list), dict[Path, str]()
    for path in paths:
        by_folder[path.parent].append(path)
    for own in by_folder.values():
        words = [re.findall(r"[^\W\d_]+|\d+", name_key(path.stem)) for path in own]
        start = _shared_words(words)
        end = _shared_words([each[start:][::-1] for each in words])
        keys |= {path: "_".join(each[start : len(each) - end]) for path, each in zip(own, words, strict=True)}
    return keys


def _shared_words(names: list[list[str]]) -> int:
    """How many all begin with. One name alone shows none."""
    return next((place for place, words in enumerate(zip(*names, strict=False)) if len({*words}) > 1), 0)


def _file_mask(image: Path, path: Path, legend: Legend) -> Mask:
    read_file = partial(read_mask, path, legend.colors)
    stored, (width, height) = read_file(), image_size(image)
    # A mask may be smaller than its image, but not of another shape.
    if abs(stored.shape[1] - stored.shape[0] * width / height) > max(1, 0.02 * stored.shape[1]):
        raise InputError(f"The mask {path} is {stored.shape[1]}x{stored.shape[0]}, and its image is {width}x{height}.")
    return Mask.of(read_file, stored)


def _read_drawings(folder: DataFolder, files: Sequence[Path]) -> tuple[DatasetEntity, Legend]:
    found = list(labelme.drawings(folder, files))
    drawn = sorted({shape.label for *_, drawing in found for shape in drawing.shapes} - {labelme.IGNORED_LABEL})
    spelling = first_spellings(["background", *labelme.listed_names(folder), *drawn])
    if len(names := list(dict.fromkeys(spelling.values()))) > VOID:
        raise InputError(f"The shapes in {folder.root} have {len(names)} labels, and the limit is {VOID}.")
    values = {label: names.index(name) for label, name in spelling.items()} | {labelme.IGNORED_LABEL: VOID}
    items = []
    for image, subset, drawing in found:
        paint = partial(_painted, image, drawing, values)
        items.append(DatasetItemEntity(image, Mask.of(paint, paint()), subset))
    return _dataset(folder, items), Legend(list(map(LabelEntity, names)), is_drawn=True)


def _painted(image: Path, drawing: labelme.Drawing, values: dict[str, int]) -> np.ndarray:
    """A later shape lies on top."""
    mask = Image.new("L", image_size(image))
    pen, scale = ImageDraw.Draw(mask), np.divide(mask.size, drawing.size(image))
    for shape in drawing.shapes:
        pen.polygon(np.clip(scale * shape.outline, -(2**20), 2**20).ravel().tolist(), values[shape.label])
    return np.asarray(mask, np.int16)
