"""A client of the service."""

import os
import re
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import httpx
from httpx_sse import EventSource

from otx_opt.errors import InputError, OtxOptError, first_line
from otx_opt.files import atomic_path, check_new_folder
from otx_opt_api.schemas import (
    ID_PATTERN,
    PROBLEM_MEDIA_TYPE,
    UNFINISHED,
    Artifact,
    Dataset,
    Event,
    Job,
    JobSummary,
    Problem,
    Weights,
)

_PATIENCE_SECONDS = 120
_UNHURRIED = httpx.Timeout(60, read=None)  # the server opens every image, or loads the model, before it answers


class ServiceError(OtxOptError):
    """`problem` is None if the service did not answer."""

    def __init__(self, message: str, problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem
        self.exit_status = InputError.exit_status if problem and problem.status < 500 else 1


class Client:
    def __init__(self, url: str, token: str | None = None) -> None:
        """The token defaults to `OTX_OPT_TOKEN`."""
        if not (token := (token or os.environ.get("OTX_OPT_TOKEN", "")).strip()):
            raise InputError("There is no token. Set OTX_OPT_TOKEN to the one that `otx-opt serve` showed.")
        self._url = url.rstrip("/")
        self._http = httpx.Client(base_url=f"{self._url}/v1", headers={"Authorization": f"Bearer {token}"}, timeout=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def upload_dataset(self, path: str | Path, task: str | None = None) -> Dataset:
        """Takes a folder, or a zip or tar file. Without `task`, it is read for the one that it fits."""
        path = Path(path)
        with _zipped(_files_under(path)) if path.is_dir() else _opened(path) as file:
            return Dataset(**self._upload("/datasets", path.resolve().name, file, {"task": task} if task else {}))

    def upload_weights(self, path: str | Path) -> Weights:
        """Of an IR, takes the .xml file, and any metadata.yaml beside it goes along."""
        path = Path(path)
        parts = {each.name: each for each in (path, path.with_suffix(".bin"), *path.parent.glob("metadata.yaml"))}
        with _zipped(parts) if path.suffix.lower() == ".xml" else _opened(path) as file:
            return Weights(**self._upload("/weights", path.name, file, {}))

    def datasets(self) -> Iterator[Dataset]:
        return self._all("/datasets", Dataset)

    def weights(self) -> Iterator[Weights]:
        return self._all("/weights", Weights)

    def delete_dataset(self, dataset_id: str) -> None:
        self._call("DELETE", f"/datasets/{_checked(dataset_id)}")

    def delete_weights(self, weights_id: str) -> None:
        self._call("DELETE", f"/weights/{_checked(weights_id)}")

    def submit(self, *, dataset: str, idempotency_key: str | None = None, **fields: Any) -> Job:
        """`fields` are those of `JobRequest`."""
        request = {key: value for key, value in fields.items() if value is not None} | {"dataset": dataset}
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        return Job(**self._call("POST", "/jobs", json=request, headers=headers, timeout=_UNHURRIED).json())

    def job(self, job_id: str) -> Job:
        return Job(**self._call("GET", _job_path(job_id)).json())

    def jobs(self, state: str | None = None) -> Iterator[JobSummary]:
        """Newest first."""
        return self._all("/jobs", JobSummary, **({"state": str(state)} if state else {}))

    def events(self, job_id: str, after: int = 0) -> Iterator[Event]:
        """Until the job has ended. It outlasts a restart of the service, and misses nothing."""
        heard_at = time.monotonic()
        while True:
            try:
                headers = {"Last-Event-ID": str(after)}
                with self._stream("GET", _job_path(job_id, "/events"), headers=headers) as response:
                    try:
                        for sent in EventSource(response).iter_sse():
                            if sent.data:
                                event = Event.model_validate_json(sent.data)
                                after = event.id
                                yield event
                    finally:
                        heard_at = time.monotonic()
                if self.job(job_id).state not in UNFINISHED:
                    return
            except ServiceError as error:
                if error.exit_status == InputError.exit_status or time.monotonic() - heard_at > _PATIENCE_SECONDS:
                    raise
                time.sleep(1)

    def wait(self, job_id: str) -> Job:
        for _ in self.events(job_id):
            pass
        return self.job(job_id)

    def cancel(self, job_id: str) -> Job:
        return Job(**self._call("POST", _job_path(job_id, "/cancel")).json())

    def resume(self, job_id: str) -> Job:
        return Job(**self._call("POST", _job_path(job_id, "/resume")).json())

    def pick(self, job_id: str, candidate: str, max_drop: float | None = None) -> Job:
        return Job(
            **self._call("POST", _job_path(job_id, "/pick"), json={"candidate": candidate, "max_drop": max_drop}).json()
        )

    def export(self, job_id: str, **options: Any) -> Job:
        """`options` are those of `otx_opt.export`, such as `format`. The new job's files are the export's."""
        return Job(**self._call("POST", _job_path(job_id, "/exports"), json=options).json())

    def delete(self, job_id: str) -> None:
        self._call("DELETE", _job_path(job_id))

    def log(self, job_id: str) -> str:
        return self._call("GET", _job_path(job_id, "/logs")).text

    def artifacts(self, job_id: str) -> list[Artifact]:
        return [Artifact(**each) for each in self._call("GET", _job_path(job_id, "/artifacts")).json()]

    def download(self, job_id: str, out: str | Path, *, model_only: bool = False) -> None:
        """Writes the job's files as a new folder, in one step. `model_only` takes just what deploying needs."""
        check_new_folder(Path(out))
        with tempfile.TemporaryFile() as bundle:
            with self._stream("GET", _job_path(job_id, "/model" if model_only else "/bundle")) as response:
                bundle.writelines(response.iter_bytes())
            with zipfile.ZipFile(bundle) as archive, atomic_path(Path(out).resolve()) as staging:
                staging.mkdir()
                archive.extractall(staging)

    def _all(self, path: str, kind: Any, **query: Any) -> Iterator[Any]:
        while True:
            page = self._call("GET", path, params=query).json()
            yield from (kind(**each) for each in page["items"])
            if page["next_cursor"] is None:
                return
            query["cursor"] = page["next_cursor"]

    def _upload(self, path: str, name: str, file: IO[bytes], fields: dict[str, str]) -> dict[str, Any]:
        # A refusal in the middle of a long upload would arrive only as a broken connection.
        self._call("GET", path, params={"limit": 1})
        return self._call("POST", path, files={"file": (name, file)}, data=fields, timeout=_UNHURRIED).json()

    def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._stream(method, path, **options) as response:
            response.read()
            return response

    @contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.headers.get("content-type") == PROBLEM_MEDIA_TYPE:
                    problem = Problem.model_validate_json(response.read())
                    raise ServiceError(problem.detail, problem)
                yield response.raise_for_status()
        except httpx.HTTPError as error:
            raise ServiceError(f"No answer from otx-opt at {self._url}: {first_line(error)}") from error


def _checked(given_id: str) -> str:
    if not re.fullmatch(ID_PATTERN, given_id):
        raise InputError(f"'{given_id}' is not an id. Those have 32 hexadecimal digits.")
    return given_id


def _job_path(job_id: str, ending: str = "") -> str:
    return f"/jobs/{_checked(job_id)}{ending}"


def _files_under(folder: Path) -> dict[str, Path]:
    """Hidden files may be private, and stay behind. A class with no images still has its place in the order."""
    from otx_opt.data.folder import files_under

    return {path.relative_to(folder).as_posix(): path for path in files_under(folder, with_folders=True)}


def _opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def _zipped(files: dict[str, Path]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        try:
            with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                for name, path in files.items():
                    archive.write(path, name)
        except OSError as error:
            raise InputError(f"Cannot pack {error.filename or 'the files'}: {error.strerror}.") from error
        file.seek(0)
        yield file
