"""The process that stores and checks one upload. A new file is its standard input, and it prints what it found."""

import errno
import json
import math
import re
import shutil
import sys
import warnings
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from otx_opt.data.folder import is_litter
from otx_opt.entities.dataset import Subset, subset_named
from otx_opt.entrypoints.model_files import task_of_file
from otx_opt.entrypoints.telling import tasks_of_data
from otx_opt.errors import InputError, first_line, some_of
from otx_opt.plugins import TASKS
from otx_opt_api.intake.archives import TooLarge, check_zip, is_zip, unpack
from otx_opt_api.intake.confinement import EXPORTED_SUFFIXES, check_images_inside, check_self_contained
from otx_opt_api.processes import give_way
from otx_opt_api.settings import Inspection, Limits
from otx_opt_api.wording import in_users_words

_SPLIT_NAMES = {Subset.TRAINING: "train", Subset.VALIDATION: "val", Subset.TESTING: "test"}
_PACKING = ("readme", "license", "licence")
_SUFFIXES = {"safetensors": ".safetensors", "checkpoint": ".pth", "onnx": ".onnx"}


class OtherTask(InputError):
    """The data cannot be read for the task that was asked for, and seems to be for others."""

    def __init__(self, message: str, tasks: list[str]) -> None:
        super().__init__(message)
        self.tasks = tasks


def inspect_dataset(folder: Path, task: str, limits: Limits, *, or_its_own: bool) -> dict[str, Any]:
    try:
        return _read_as(folder, task, limits)
    except TooLarge:
        raise
    except InputError as error:
        if not (own := tasks_of_data(_dataset_root(folder))) or task in own:
            raise
        if not or_its_own:
            raise OtherTask(f"This holds labels for {' and '.join(own)}, and none for {task}.", own) from error
    return _read_as(folder, own[0], limits)


def _read_as(folder: Path, task: str, limits: Limits) -> dict[str, Any]:
    from PIL import Image

    from otx_opt.data.images import open_picture

    root = _dataset_root(folder)
    Image.MAX_IMAGE_PIXELS = math.ceil(limits.image_pixels / 2)  # Pillow refuses at twice this, before decoding
    try:
        dataset = TASKS.load(task).read_dataset(root)
        check_images_inside(dataset, folder)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda item: bool(open_picture(item.media, draft_size=8)), dataset))
    except InputError as error:
        if isinstance(error.__cause__, Image.DecompressionBombError):
            name = str(error).partition(": ")[0].removeprefix("Cannot read the image ")
            raise TooLarge(f"{name} is past the limit of {limits.image_pixels:,} pixels (image_pixels).") from error
        raise
    return {
        "path": str(root.relative_to(folder)),
        "task": task,
        "classes": dataset.label_schema.names,
        "splits": Counter(_SPLIT_NAMES.get(item.subset, "unsplit") for item in dataset),
        "images": len(dataset),
        "notes": dataset.notes,
    }


def inspect_weights(file: IO[bytes], folder: Path, name: str, limits: Limits) -> dict[str, Any]:
    kind = _weights_format(file, limits)
    if kind == "onnx" and Path(name).suffix.lower() in (".xml", ".bin"):
        raise InputError(f"{name} is one half of an IR. Send its .xml and its .bin file together.")
    if kind == "openvino":
        unpack(file, folder, limits)
        found = [path for path in sorted(folder.rglob("*.[xX][mM][lL]")) if not path.name.startswith(".")]
        if len(found) != 1:
            names = some_of(path.relative_to(folder) for path in found) or "none"
            raise InputError(f"An IR is one .xml file and its .bin file. The .xml files here: {names}.")
        if not (path := found[0]).with_suffix(".bin").exists():
            raise InputError(f"{path} needs its .bin file. Send both together.")
    else:
        path = folder / ((re.sub(r"[^\w-]+", "_", Path(name).stem, flags=re.ASCII)[:80] or "model") + _SUFFIXES[kind])
        file.seek(0)
        with path.open("wb") as target:
            shutil.copyfileobj(file, target)

    if path.suffix.lower() in EXPORTED_SUFFIXES:
        from otx_opt.runtimes.ir import read_model

        check_self_contained(path)
        shapes = [node.shape for node in read_model(path).get_ops() if node.get_type_name() == "Constant"]
    elif kind == "safetensors":
        shapes = _safetensors_shapes(path)
    else:
        from otx_opt.network.weight_files import read_weights

        shapes = [tensor.shape for tensor in read_weights(path).values()]
    counts = {"tensors": len(shapes), "parameters": sum(map(math.prod, shapes))}
    return {"path": str(path.relative_to(folder)), "format": kind, "task": task_of_file(path), **counts}


def _dataset_root(folder: Path) -> Path:
    """People zip a dataset's folder as often as its contents."""
    entries = [
        path
        for path in folder.iterdir()
        if not is_litter(path.name) and not (path.is_file() and path.name.lower().startswith(_PACKING))
    ]
    if len(entries) != 1 or not entries[0].is_dir() or subset_named(entries[0].name):
        return folder
    return (
        _dataset_root(entries[0])
        if any(path.is_dir() or path.suffix == ".txt" for path in entries[0].iterdir())
        else folder
    )


def _weights_format(file: IO[bytes], limits: Limits) -> str:
    if is_zip(file):
        return "checkpoint" if any(name.endswith("data.pkl") for name in check_zip(file, limits)) else "openvino"
    file.seek(0)
    if (start := file.read(262))[257:] == b"ustar":  # as the page packs an IR's files
        return "openvino"
    return "safetensors" if start[8:9] == b"{" else "checkpoint" if start[:1] == b"\x80" else "onnx"


def _safetensors_shapes(path: Path) -> list[list[int]]:
    """From the header, which the library checks against the file's length."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as stored:
            shapes = [stored.get_slice(name).get_shape() for name in stored.offset_keys()]
    except safetensors.SafetensorError as error:
        raise InputError(f"The safetensors file is damaged: {first_line(error)}.") from error
    if not shapes:
        raise InputError("The safetensors file holds no tensors.")
    return shapes


def main() -> None:
    give_way()
    warnings.simplefilter("ignore")
    given = Inspection.model_validate_json(sys.argv[1])
    file, folder, limits = sys.stdin.buffer, given.folder, given.limits

    def reworded(text: str) -> str:
        names = {folder: given.name, **dict.fromkeys(folder.glob("*") if given.kind == "weights" else (), given.name)}
        return in_users_words(text, {path: name for path, name in names.items() if path.suffix not in (".xml", ".bin")})

    try:
        if given.kind == "weights":
            folder.mkdir()
            found = inspect_weights(file, folder, given.name, limits)
        else:
            if not folder.exists():  # else it is read again, for another task
                folder.mkdir()
                unpack(file, folder, limits)
            found = inspect_dataset(folder, given.task, limits, or_its_own=given.or_its_own)
            found["notes"] = list(map(reworded, found["notes"]))
    except TooLarge as error:
        found = {"status": 413, "refusal": reworded(str(error))}
    except InputError as error:
        suggestions = [{"task": each} for each in getattr(error, "tasks", ())]
        found = {"field": given.kind, "refusal": reworded(str(error)), "suggestions": suggestions}
    except (OSError, zipfile.BadZipFile) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        cause = getattr(error, "strerror", None) or first_line(error)
        found = {"status": 507 if full else 422, "refusal": f"The upload cannot be stored: {cause}."}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
