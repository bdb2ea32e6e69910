"""A dataset's files. Whatever an annotation file names is looked up among them, so it can lead nowhere else."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from otx_opt.data.images import IMAGE_SUFFIXES
from otx_opt.entities.dataset import Subset, subset_named
from otx_opt.errors import InputError, some_of
from otx_opt.files import read_text

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_IMAGE_FOLDER = re.compile(r"(\w+[_-])?(images?|imgs?)([_-][a-z]+)?|jpegimages|leftimg8bit")
_SURE_MASK_FOLDER = re.compile(r"segmentation(class|object)\w*|gtfine|(panoptic|stuff)_\w+")
_MASK_FOLDER = re.compile(
    r"(\w+[_-])?(masks?|labels?|annotations?|gt)([_-][a-z]+)?"
    r"|\w*annot|ann_dir|ground[_ ]?truth|trimaps|seg(mentations?)?"
)
_MASK_ENDING = re.compile(r"(.+)[_.-](mask|gt|seg|segmentation|label)s?\.(png|tiff?|gif|bmp)")
_PREVIEW_FOLDER = re.compile(r"\w*visuali[sz]ations?")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:annot|val)?(?![a-z])")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def leads_back(path: Path) -> bool:
    """Whether it is a link to a folder that holds it, and so to more of the same without end."""
    return path.is_symlink() and any(each.resolve().is_relative_to(os.path.realpath(path)) for each in path.parents)


def files_under(folder: Path, *, with_folders: bool = False) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_litter(name) and not leads_back(Path(parent, name))]
        files += [Path(parent, name) for name in names + folders * with_folders if not is_litter(name)]
    return sorted(files)


def name_key(name: str) -> str:
    """Equal for the spellings that Windows and macOS take for one file."""
    return unicodedata.normalize("NFC", name).casefold()


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _without_previews(files: list[Path]) -> list[Path]:
    """LabelMe's exports have each photo again, with its labels drawn in."""
    beside_photos = {path.parent.parent for path in files if path.parent.name.lower() == "jpegimages"}
    return [
        path
        for path in files
        if not (_PREVIEW_FOLDER.fullmatch(path.parent.name.lower()) and path.parent.parent in beside_photos)
    ]


class DataFolder:
    def __init__(self, source: Path, *, expects_masks: bool = False) -> None:
        """`source` is the folder, or one of its annotation files, which then settles any doubt between files."""
        if not source.exists():
            raise InputError(f"The data folder {source} does not exist.")
        self.source = source
        self.chosen = source.absolute() if source.is_file() else None
        self.root = self.chosen.parent if self.chosen else source
        if self.chosen and self.root.name.lower() in ("annotations", "labels"):
            self.root = self.root.parent
        self.files = _without_previews(files_under(self.root))
        self.notes: list[str] = []
        self._parts = {path: tuple(map(name_key, path.relative_to(self.root).parts)) for path in self.files}
        pictures = self.with_suffix(*IMAGE_SUFFIXES)
        # The name of a folder that holds every picture says nothing about any one of them.
        self._wrappers = _shared_start(self.parts(pictures[0])[:-1], self.parts(pictures[-1])) if pictures else 0
        beside_images = any("images" in self.parts(path) for path in pictures)
        self.masks = [path for path in pictures if self._is_mask(path, expects_masks, beside_images)]
        self.images = sorted({*pictures} - {*self.masks})

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def named(self, *names: str) -> Path | None:
        """The file nearest the top that has the first of these names to occur."""
        found = [path for path in self.files if path.name.lower() in names]
        return min(found, key=lambda path: (names.index(path.name.lower()), len(path.parts)), default=None)

    def parts(self, path: Path) -> tuple[str, ...]:
        """Of a file's path below the root, without regard to case."""
        return self._parts[path]

    def subset_of(self, path: Path, *, by_name: bool = False) -> Subset:
        """From the folders that hold a file and, for a list of many images, from its own name first."""
        *folders, name = self.parts(path)
        named_outright = [part for part in folders if subset_named(part.rstrip("0123456789"))]
        telling = [
            part for place, part in enumerate(folders) if place >= self._wrappers or _IMAGE_FOLDER.fullmatch(part)
        ]
        for part in [name] * by_name + named_outright + telling[::-1]:
            if word := _SPLIT_WORD.search(part):
                return subset_named(word[1]) or Subset.NONE
        return Subset.NONE

    def by_subset(self, lists: Sequence[Path]) -> dict[Subset, Path]:
        """One file for each split. A file of no split counts only if no other has one."""
        groups = defaultdict(list)
        for path in lists:
            groups[self.subset_of(path, by_name=True)].append(path)
        if self.chosen and self.chosen in groups.get(Subset.NONE, ()):
            return {Subset.NONE: self.chosen}
        if len(groups) > 1 and (others := groups.pop(Subset.NONE, None)):
            self.pass_over(others, "files belong to no split")
        for subset, paths in groups.items():
            if self.chosen in paths:
                groups[subset] = [self.chosen]
            elif len(paths) > 1:
                raise InputError(
                    f"{self.root} has several files that label the same split: {self.listing(paths)}. "
                    "Keep one, or name it as --data."
                )
        return {subset: paths[0] for subset, paths in groups.items()}

    def find_image(self, name: str, named_in: Path, subset: Subset = Subset.NONE) -> Path | None:
        """`name` may lack its suffix, use backslashes, or be a path on the machine that exported the data."""
        parts = tuple(name_key(part) for part in PurePosixPath(name.strip().replace("\\", "/")).parts)
        if parts[-1:] not in self._images_by_ending and (plain := unquote(name.rpartition("?d=")[2])) != name:
            return self.find_image(plain, named_in, subset)  # Label Studio gives addresses
        start = next((start for start in range(len(parts)) if parts[start:] in self._images_by_ending), None)
        # A namesake in another folder or split must not stand in for a missing file.
        if start is None or (start and parts[start - 1] in self._image_folders):
            return None
        found = self._images_by_ending[parts[start:]]
        if subset in self._image_subsets and not any(map(_SPLIT_WORD.search, parts[start:-1])):
            found = [path for path in found if self.subset_of(path) in (subset, Subset.NONE)]
        if len(found) > 1:
            fits = [(self.subset_of(path) == subset, _shared_start(named_in.parts, path.parts)) for path in found]
            best = max(fits)
            found = [path for path, fit in zip(found, fits, strict=True) if fit == best]
        if len(found) > 1:
            raise InputError(f"{named_in} names '{name}', which may be {self.listing(found)}. Give more of its path.")
        return found[0] if found else None

    def find_images(self, names: Iterable[str], named_in: Path, subset: Subset = Subset.NONE) -> dict[str, Path]:
        found = {name: self.find_image(name, named_in, subset) for name in dict.fromkeys(names)}
        if missing := [name for name, path in found.items() if path is None]:
            raise InputError(
                f"{named_in} lists {len(missing)} images that are not under {self.root}: {some_of(missing, 3)}."
            )
        return {name: path for name, path in found.items() if path}

    def listed_images(self, listing: Path, subset: Subset) -> list[Path]:
        """From a file with an image on each line. What follows an image's name, such as its mask's, is not read."""
        lines = [line.strip(' \t\xa0,;"') for line in read_text(listing).splitlines()]
        lines = [line for line in lines if line and line.split()[0] != "#"]
        names = [line if self.find_image(line, listing, subset) else line.split()[0] for line in lines]
        return list(dict.fromkeys(self.find_images(names, listing, subset).values()))

    def split_lists(self, *folder_names: str) -> dict[Subset, Path]:
        """train.txt and its like, from the first of these folders that has any. "" is the top."""
        for name in folder_names:
            texts = [path for path in self.with_suffix(".txt") if ["", *self.parts(path)][-2] == name]
            lists = [path for path in texts if subset_named(path.stem)]
            if not any(subset_named(path.stem) == Subset.TRAINING for path in lists):
                lists += [path for path in texts if path.stem.lower() == "trainval"]
            if lists:
                return self.by_subset(lists)
        return {}

    def pass_over(self, paths: Sequence[Path], what: str) -> None:
        if paths:
            self.notes.append(f"{len(paths)} {what} and were passed over: {self.listing(paths)}.")

    def listing(self, paths: Iterable[Path]) -> str:
        return some_of((path.relative_to(self.root) for path in paths), 3)

    def contents(self) -> str:
        """What was found, for a message about a layout that cannot be read."""
        kinds = Counter(path.suffix.lower() for path in self.files if path.suffix.lower() not in IMAGE_SUFFIXES)
        counts = {"images": len(self.images), "masks": len(self.masks)}
        counts |= {f"{suffix or 'other'} files": count for suffix, count in kinds.most_common(4)}
        found = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        return f"{self.root} holds {found or 'no files'}."

    def _is_mask(self, path: Path, expected: bool, beside_images: bool) -> bool:
        """Elsewhere than in segmentation, `with_mask` is more likely a folder of faces."""
        *folders, name = self.parts(path)
        named = _MASK_ENDING.fullmatch(name) if expected else None
        if named and (name.endswith("_mask.png") or (path.parent, named[1]) in self._stems):
            return True
        for part in folders[self._wrappers :][::-1]:
            likely = _MASK_FOLDER.fullmatch(part) if expected else part == "masks" and beside_images
            if likely or _SURE_MASK_FOLDER.fullmatch(part):
                return True
            if _IMAGE_FOLDER.fullmatch(part):
                break
        return False

    @cached_property
    def _stems(self) -> set[tuple[Path, str]]:
        return {(path.parent, name_key(path.stem)) for path in self.with_suffix(*IMAGE_SUFFIXES)}

    @cached_property
    def _images_by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        found = defaultdict(list)
        for path in self.images:
            *folders, name = self.parts(path)
            for start, last in itertools.product(range(len(folders) + 1), (name, name_key(path.stem))):
                found[*folders[start:], last].append(path)
        return found

    @cached_property
    def _image_folders(self) -> set[str]:
        return {part for path in self.images for part in self.parts(path)[:-1]}

    @cached_property
    def _image_subsets(self) -> set[Subset]:
        return set(map(self.subset_of, self.images)) - {Subset.NONE}
