"""Unpacks a zip or tar file within limits, and only into its folder."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from otx_opt.errors import InputError, first_line
from otx_opt_api.settings import Limits

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


class TooLarge(InputError):
    pass


class _Entry(NamedTuple):
    name: str
    size: int
    is_plain: bool
    """Not a link or a device."""
    open: Callable[[], IO[bytes] | None] | None
    """None for a folder."""


def is_zip(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def unpack(file: IO[bytes], folder: Path, limits: Limits) -> None:
    try:
        if is_zip(file):
            check_zip(file, limits)  # its index allows a refusal before any work
        for entry in _checked(_zip_entries(file) if is_zip(file) else _tar_entries(file), limits):
            _write(entry, folder)
    except UnicodeDecodeError as error:
        raise InputError(
            "The archive's file names are not UTF-8. Pack it as a tar file, or with UTF-8 names."
        ) from error
    except _DAMAGE as error:
        raise InputError(f"This is not a whole, unencrypted zip or tar file: {first_line(error)}") from error


def check_zip(file: IO[bytes], limits: Limits) -> list[str]:
    """Returns its names."""
    return [entry.name for entry in _checked(_zip_entries(file), limits)]


def _zip_entries(file: IO[bytes]) -> Iterator[_Entry]:
    # macOS writes UTF-8 names without saying so.
    with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
        for info in archive.infolist():
            is_plain = stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
            is_folder = info.filename.endswith(("/", "\\"))
            yield _Entry(info.filename, info.file_size, is_plain, None if is_folder else partial(archive.open, info))


def _tar_entries(file: IO[bytes]) -> Iterator[_Entry]:
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r|*", encoding="utf-8", errors="strict") as archive:
        for info in archive:
            opener = None if info.isdir() else partial(archive.extractfile, info)
            yield _Entry(info.name, info.size, info.isfile() or info.isdir(), opener)


def _checked(entries: Iterator[_Entry], limits: Limits) -> Iterator[_Entry]:
    size = 0
    for count, entry in enumerate(entries, 1):
        path = PureWindowsPath(entry.name)  # which takes either slash
        if path.root or (path.drive and entry.name[2:3] in "/\\") or ".." in path.parts:
            raise InputError(f"The archive's entry '{entry.name}' leads out of its folder. Pack relative paths only.")
        if not entry.is_plain:
            raise InputError(
                f"The archive's entry '{entry.name}' is a link or a device. Pack the files themselves "
                "(tar --dereference --hard-dereference)."
            )
        if count > limits.archive_files:
            raise TooLarge(f"The archive holds more than the limit of {limits.archive_files:,} files (archive_files).")
        if (size := size + entry.size) > limits.unpacked_bytes:
            raise TooLarge(f"The archive unpacks past the limit of {limits.unpacked_bytes:,} bytes (unpacked_bytes).")
        yield entry


def _write(entry: _Entry, folder: Path) -> None:
    path = folder / entry.name.replace("\\", "/")
    try:
        (path.parent if entry.open else path).mkdir(parents=True, exist_ok=True)
        if entry.open and (source := entry.open()):
            with source, path.open("xb") as target:
                shutil.copyfileobj(source, target)
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"The archive holds '{entry.name}' twice.") from error
