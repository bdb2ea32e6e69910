"""Real servers, workers and a real PostgreSQL, each on a port or socket of its own."""

import io
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
import uuid
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil

from otx_opt_api.client import Client
from tests.support import tiny

TOKEN = "a-token-for-tests"
MODEL = "timm:resnet10t"
OPTIONS = tiny.OPTIONS | {"nncf_optimization.maximal_accuracy_degradation": 10}


def until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for line {condition.__code__.co_firstlineno}"
        time.sleep(pause)
    return value


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def files_of(folder, prefix=""):
    return {prefix + str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def processes_of(job_id):
    return [each for each in psutil.process_iter(["cmdline"]) if job_id in (each.info["cmdline"] or [])]


class Daemon:
    def __init__(self, command, folder, *flags, wrapper=(), token=TOKEN):
        self.folder, self._token = folder, token
        self._command = [*wrapper, *tiny.command(command, "--data-dir", folder, *flags)]

    def launch(self, ready, *flags):
        with tempfile.NamedTemporaryFile(dir=self.folder.parent, suffix=".log", delete=False) as log:
            environment = os.environ | {"OTX_OPT_TOKEN": self._token}
            self.process = subprocess.Popen([*self._command, *flags], stderr=log, env=environment, cwd=tiny.ROOT)
        self.log = Path(log.name)
        until(lambda: re.search(ready, self.log.read_text()) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return re.search(ready, self.log.read_text())[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log.read_text())


class Worker(Daemon):
    def __init__(self, folder, *flags):
        super().__init__("worker", folder, *flags)

    def start(self):
        self.name = self.launch(r"Worker (\S+) is ready")


class Server(Daemon):
    port = "0"

    def __init__(self, folder, *flags, **options):
        super().__init__("serve", folder, *flags, **options)

    def start(self):
        """Again on the same port, if it ran before."""
        self.port = self.launch(r"Serving on http://127.0.0.1:(\d+),", "--port", self.port)
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120)
        self.client = Client(self.url, TOKEN)

    def upload(self, kind, content, name="upload"):
        return self.http.post(f"/v1/{kind}", files={"file": (name, content)})

    def request(self, data, weights):
        """Uploads both, and gives the fields of a job."""
        stored = self.client.upload_weights(weights)
        model = {} if stored.format in ("onnx", "openvino") else {"model": MODEL}
        return model | {
            "weights": stored.id,
            "dataset": self.client.upload_dataset(data).id,
            "hyperparameters": OPTIONS,
        }

    def copy_upload(self, name):
        """Another row for the newest upload, which is quicker than sending it again."""
        with closing(sqlite3.connect(self.folder / "service.sqlite", timeout=30)) as database, database:
            database.execute(
                "INSERT INTO otx_opt_uploads (id, kind, path, description) SELECT :id, kind, path, "
                "json_set(description, '$.id', :id, '$.name', :name) FROM otx_opt_uploads ORDER BY number DESC LIMIT 1",
                {"id": uuid.uuid4().hex, "name": name},
            )

    def log_of(self, job_id):
        file = self.folder / "jobs" / job_id / "log.txt"
        return file.read_text() if file.exists() else ""

    def catch_in(self, job_id, step, since=0):
        """The job's process, stopped as soon as it begins a step."""
        process = until(lambda: processes_of(job_id))[0]
        until(lambda: step in self.log_of(job_id)[since:], pause=0.002)
        process.suspend()
        return process


class Postgres:
    """Listens on a Unix socket in its own folder. PostgreSQL refuses to run as root."""

    def __init__(self):
        found = [shutil.which("pg_ctl"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), reverse=True)]
        self.program = next(filter(None, found), None)

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp())
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        self.url = f"postgresql://otx@/postgres?host={self._folder}"
        self._control("initdb", "-o", "--username otx --auth trust --no-sync --encoding UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._control("start", "-l", self._folder / "log", "-o", f"-k {self._folder} -c listen_addresses=''")

    def stop(self):
        self._control("stop", "-m", "immediate")

    def _control(self, *arguments):
        command = [self.program, *arguments, "-D", self._folder / "data"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, user=self._user, cwd=self._folder)
