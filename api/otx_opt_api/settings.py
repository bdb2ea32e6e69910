"""What the operator chooses."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from otx_opt.entities.schema import Options


class Limits(Options):
    upload_bytes: PositiveInt = 20 * 10**9
    unpacked_bytes: PositiveInt = 50 * 10**9
    archive_files: PositiveInt = 2_000_000
    image_pixels: PositiveInt = 150 * 10**6
    image_bytes: PositiveInt = 50 * 10**6
    json_bytes: PositiveInt = 4 * 10**6
    queued_jobs: PositiveInt = 1000


class Inspection(BaseModel):
    """What the process that reads an upload is told."""

    kind: str
    folder: Path
    name: str
    limits: Limits
    task: str = ""
    or_its_own: bool = False
    """A dataset that cannot be read for `task` is read for the one that it fits."""


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    database_url: str | None = None
    """None for SQLite in `data_dir`."""
    allowed_folders: tuple[Path, ...] = ()
    """Where requests may name datasets and weights by path."""
    limits: Limits = field(default_factory=Limits)
    keep_days: float | None = None
    """How long ended jobs and unused uploads stay. None is for ever."""

    @property
    def incoming(self) -> Path:
        return self.data_dir / "incoming"

    @property
    def reserve_file(self) -> Path:
        return self.data_dir / "reserve"

    def upload_folder(self, upload_id: str) -> Path:
        return self.data_dir / "uploads" / upload_id

    def job_folder(self, job_id: str) -> Path:
        return self.data_dir / "jobs" / job_id

    def result_folder(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "result"

    def companions_folder(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "companions"

    def log_file(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "log.txt"

    def standings_file(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "standings.json"

    def job_lock(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "running.lock"
