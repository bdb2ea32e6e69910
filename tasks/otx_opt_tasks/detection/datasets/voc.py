"""Pascal VOC: an XML file for each image."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from otx_opt import DataFolder, DatasetEntity, InputError, Subset, first_line, read_text
from otx_opt_tasks.common.labelme import IGNORED_LABEL
from otx_opt_tasks.common.labels import NAME_FILES, read_labels
from otx_opt_tasks.detection.datasets.collector import Annotation, Collector
from otx_opt_tasks.detection.datasets.shapes import ShapeReader


def files_in(folder: DataFolder) -> list[Path]:
    files = folder.with_suffix(".xml")
    return files if any("bndbox" in read_text(path, "replace").lower() for path in files) else []


def read(folder: DataFolder, files: list[Path], shapes: ShapeReader | None = None) -> DatasetEntity:
    annotated: dict[Path, tuple[Path, ElementTree.Element]] = {}
    missing = []
    for path in files:
        root, subset = _parse(path), folder.subset_of(path)
        # The name inside is often stale, so the file's own comes first.
        image = folder.find_image(path.stem, path, subset) or folder.find_image(root.findtext("filename", ""), path)
        if image is None:
            missing.append(path)
        elif annotated.setdefault(image, (path, root))[0] != path:
            raise InputError(f"{annotated[image][0]} and {path} are both for {image}. Keep one.")
    if missing:
        raise InputError(f"{len(missing)} XML files have no image under {folder.root}: {folder.listing(missing)}.")

    splits: dict[Subset, list[Path]] = defaultdict(list)
    for subset, listing in folder.split_lists("main", "imagesets", "").items():
        listed = folder.listed_images(listing, subset)
        splits[subset] = [image for image in listed if image in annotated]
        if (bare := [image for image in listed if image not in annotated]) and subset != Subset.TESTING:
            raise InputError(f"{listing} lists {len(bare)} images that have no XML file: {folder.listing(bare)}.")
    for image, (path, _) in annotated.items() if not splits else ():
        splits[folder.subset_of(image) or folder.subset_of(path)].append(image)

    collector = Collector(folder)
    for subset, images in splits.items():
        for image in images:
            path, root = annotated[image]
            size = [_number(root, f"size/{side}", path, "0") for side in ("width", "height")]
            collector.add_pixels(image, subset, [_object(each, path) for each in root.iter("object")], size)
    return collector.dataset(_names(folder))


def _parse(path: Path) -> ElementTree.Element:
    """Its tags in lower case, and without any namespace."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {first_line(error)}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _object(element: ElementTree.Element, path: Path) -> Annotation:
    if not (name := element.findtext("name", "").strip()):
        raise InputError(f"{path} has an object without a name.")
    corners = [_number(element, f"bndbox/{corner}", path) for corner in ("xmin", "ymin", "xmax", "ymax")]
    return corners, name, element.findtext("difficult", "").strip().lower() in ("1", "true")


def _number(element: ElementTree.Element, place: str, path: Path, default: str = "") -> float:
    text = element.findtext(place, "").strip() or default
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"{path}: {place} should be a number, but it is '{text[:40]}'.")


def _names(folder: DataFolder) -> list[str] | None:
    if labelmap := folder.named("labelmap.txt"):
        lines = (line.partition(":")[0].strip() for line in read_text(labelmap).splitlines())
        return [name for name in lines if name and name[0] != "#" and name not in ("background", "ignored")]
    listing = folder.named(*NAME_FILES)
    return [name for name in read_labels(listing, ()).names if name != IGNORED_LABEL] if listing else None
