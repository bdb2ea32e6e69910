"""The folder that holds a job's work so far, from which a stopped job resumes."""

import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from otx_opt.errors import InputError
from otx_opt.files import atomic_path

T = TypeVar("T")
BASELINE = "baseline"
"""The original's name among the candidates' folders."""
_FORMAT_VERSION = 6


class Workspace:
    def __init__(self, parent: Path, fingerprint: str, *, resume: bool) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its process dies, so a kill leaves none behind.
        self._lock = FileLock(parent / "otx-opt-work.lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another job is working in {parent}. Wait for it, or name another folder.") from error
        self.folder = parent / "otx-opt-work"
        identity = {"format_version": _FORMAT_VERSION, "fingerprint": fingerprint}
        self.resumed = resume and self.read("identity") == identity
        if not self.resumed:
            self.discard()
            self.write("identity", identity)

    def discard(self) -> None:
        # The identity goes first, so that a half-deleted folder is never resumed.
        (self.folder / "identity.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def holds_long_work(self) -> bool:
        return any((self.folder / name).exists() for name in ("checkpoints", "weights"))

    def release(self) -> None:
        self._lock.release()
        if not self.folder.exists():
            Path(self._lock.lock_file).unlink(missing_ok=True)

    def read(self, name: str) -> Any:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def write(self, name: str, value: object) -> None:
        with atomic_path(self.folder / f"{name}.json") as path:
            path.write_text(json.dumps(value))

    def remember(self, name: str, compute: Callable[[], T]) -> T:
        """Computes plain data once per job, however often the job is resumed."""
        if (value := self.read(name)) is None:
            value = compute()
            self.write(name, value)
        return value

    def name_for(self, wanted: str, key: str) -> str:
        """The same for the same key. A name that another key has taken gets a number."""
        origins = self.read("origins") or {}
        names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if origins.setdefault(name, key) == key)
        self.write("origins", origins)
        return name

    def candidate_folder(self, name: str) -> Path:
        return self.folder / "candidates" / name

    def weights_file(self, revision: str) -> Path:
        return self.folder / "weights" / f"{revision}.pth"
