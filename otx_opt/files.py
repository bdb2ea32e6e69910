"""Reading users' text files, and writing so that a kill leaves all or nothing."""

import errno
import glob
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from otx_opt.errors import DiskFull, InputError, first_line

_MOST_VALUES = 200_000
_DEEPEST = 32
_FULL_BYTES = 2**20
_WRITING = "writing.lock"
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$")


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8 or UTF-16. To look into a file that may be neither, set `errors` to `replace`."""
    try:
        with path.open("rb") as file:
            return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


class PlainLoader(yaml.SafeLoader):
    """Reads numbers as people mean them, and refuses a repeated key, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name or a number", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-4 for text, 010 for eight and 1:30 for ninety.
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
PlainLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
PlainLoader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+$"), "-+0123456789")
PlainLoader.add_implicit_resolver(_FLOAT, NUMBER, "-+.0123456789")
PlainLoader.add_constructor(_INT, lambda _, node: int(node.value))


def parse_yaml(text: str, source: str, loader: type[PlainLoader] = PlainLoader) -> Any:
    try:
        return bounded(yaml.load(text.replace("\xa0", " "), loader), source)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{source} is not valid YAML: {first_line(error)}.") from error


def bounded(data: Any, source: str) -> Any:
    """Aliases let a few lines stand for billions of values, or for a loop."""
    level, room = [data], _MOST_VALUES
    for _ in range(_DEEPEST):
        groups = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if (room := room - sum(map(len, groups))) < 0:
            raise InputError(f"{source} holds more than {_MOST_VALUES:,} values.")
        if not (level := [value for group in groups for value in group]):
            return data
    raise InputError(f"{source} is nested more than {_DEEPEST} levels deep.")


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold a mapping (`key: value` lines), not a {type(content).__name__}.")
    return content or {}


def path_from(folder: Path, path: str) -> Path:
    """A path in a settings file counts from that file's folder. A name on a hub stays as it is."""
    return Path(path) if re.match(r"(hf|zoo|torchvision):", path, re.IGNORECASE) else folder / path


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yields a path to write a file or folder at. It becomes `destination` only if the block succeeds."""
    with naming_a_full_disk(destination.parent):
        destination.parent.mkdir(parents=True, exist_ok=True)
        remove_half_written(destination.parent, glob.escape(destination.name))
        staging = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", suffix=".tmp", dir=destination.parent))
    try:
        with naming_a_full_disk(destination.parent), FileLock(staging / _WRITING):
            yield (content := staging / "incomplete")
            # Otherwise a power cut could keep the new name and lose its content. Windows syncs only what it may write.
            for written in filter(Path.is_file, [content, *content.rglob("*")]):
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
            content.replace(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """The libraries report one in many ways, such as "iostream error"."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        is_unclear = isinstance(error, OSError | RuntimeError | ValueError) and folder.exists()
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or (
            is_unclear and shutil.disk_usage(folder).free < _FULL_BYTES
        ):
            raise DiskFull(f"The disk that holds {folder} is full. Make room there, and run this again.") from error
        raise


def write_with_parents(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


def remove_half_written(folder: Path, *patterns: str) -> None:
    """What `atomic_path` left of such names when its process was killed."""
    for pattern in patterns:
        for staging in folder.glob(f".{pattern}.*.tmp"):
            with suppress(OSError):  # also the timeout, if a living process is writing there
                with FileLock(staging / _WRITING, blocking=False):
                    pass
                shutil.rmtree(staging)


def check_new_folder(folder: Path) -> None:
    """Refuses a result folder that `atomic_path` could not fill, or that holds anything."""
    if folder.is_dir() and any(folder.iterdir()):
        held = "a model" if (folder / "model.json").exists() else "files"
        raise InputError(f"{folder} already holds {held}. Name a new or empty folder, or delete this one.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a new or empty folder.")
    folder = folder.resolve()
    if folder.is_mount() or folder == Path.cwd():
        raise InputError(f"The result replaces {folder} in one step, which it cannot do there. Name a subfolder.")
    parent = next(path for path in folder.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {folder}: {parent} is not a folder that you may write to.")


def short_hash(data: object) -> str:
    """Of plain data, for the name of a file."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:8]


def is_ultralytics_checkpoint(path: Path) -> bool:
    """Told from its bytes, without unpickling it."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = (archive.open(name).read(2**24) for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(b"ultralytics.nn" in each for each in pickles)


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
