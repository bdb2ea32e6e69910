"""Folders of images without labels."""

import re
from pathlib import Path

from otx_opt.data.folder import DataFolder, name_key
from otx_opt.data.images import IMAGE_SUFFIXES
from otx_opt.entities.dataset import DatasetEntity, DatasetItemEntity, Subset
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.errors import InputError
from otx_opt.files import read_text

_NOT_A_CLASS = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)\d*|images?|imgs?|jpegimages|photos|unlabell?ed")
_NOT_LABELS = re.compile(r"(readme|license|licence|source|notice)\b.*|.*\.(md|pdf|zip|mp4|mov|avi)")


def holds_only_images(source: object) -> bool:
    """True if nothing in a folder could be a label: no other file, no mask, and no folder that might name a class."""
    if not isinstance(source, str | Path) or not Path(source).is_dir():
        return False
    folder = DataFolder(Path(source), expects_masks=True)
    others = [path for path in folder.files if path.suffix.lower() not in IMAGE_SUFFIXES]
    if not folder.images or folder.masks or not all(_NOT_LABELS.fullmatch(path.name.lower()) for path in others):
        return False
    if len({(path.parent, name_key(path.stem)) for path in folder.images}) < len(folder.images):
        return False  # photo.png beside photo.jpg is probably its mask
    places = {folder.parts(path)[:-1] for path in folder.images}
    return len(places) == 1 or all(_NOT_A_CLASS.fullmatch(part) for parts in places for part in parts)


def read_unlabelled(source: Path, labels: Path | None = None) -> DatasetEntity:
    """Every image under a folder, in the splits that its folders name. `labels` names the model's classes."""
    folder = DataFolder(source)
    if not folder.images:
        raise InputError(f"No images were found. {folder.contents()}")
    # Images that all lie in one split's folder have no splits.
    has_splits = len({folder.subset_of(path) for path in folder.images}) > 1
    items = [
        DatasetItemEntity(path, None, folder.subset_of(path) if has_splits else Subset.NONE) for path in folder.images
    ]
    names = filter(None, map(str.strip, read_text(labels).splitlines())) if labels else ()
    return DatasetEntity(items, LabelSchemaEntity.from_labels(names), folder=source, labels_file=labels)
