"""The service's own costs: python -m benchmarks.service DATA CASE..."""

import json
import shutil
import sqlite3
import statistics
import struct
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import arguments, flowers_model, run_job, write_row
from tests.support.service import TOKEN, Server

UPLOAD_BYTES = 2 * 10**9


def row(what: str, figure: str) -> None:
    write_row("service", [what, figure])


def memory_mb(server: Server) -> float:
    """With its child processes."""
    total, parent = 0, psutil.Process(server.process.pid)
    for process in [parent, *parent.children(recursive=True)]:
        try:
            total += process.memory_info().rss
        except psutil.NoSuchProcess:
            continue
    return total / 1e6


def milliseconds(server: Server, path: str) -> float:
    started = time.perf_counter()
    server.http.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - started)


def start(data: Path, out: Path) -> None:
    server, seconds = Server(out / "start"), []
    for _ in range(4):
        started = time.monotonic()
        with server:
            server.http.get("/healthz").raise_for_status()
            seconds.append(time.monotonic() - started)
            if len(seconds) == 1:
                server.http.post("/v1/jobs", json={"model": "timm:resnet18"})  # loads all that a request needs
                idle = memory_mb(server)
    row("Ready: first start, later starts", f"{seconds[0]:.1f} s, {statistics.median(seconds[1:]):.1f} s")
    row("Idle memory, with its worker", f"{idle:.0f} MB")


def job(data: Path, out: Path) -> None:
    local = run_job([*flowers_model(data), "--data", data / "flowers"], out / "local")
    with Server(out / "job") as server:
        started = time.monotonic()
        weights = server.client.upload_weights(data / "flowers-resnet18.safetensors")
        dataset = server.client.upload_dataset(data / "flowers")
        uploading = time.monotonic() - started
        request = {"model": "timm:resnet18.a1_in1k", "weights": weights.id, "dataset": dataset.id}
        server.http.post("/v1/jobs", json={"model": "timm:resnet18"})  # waits for a first start's list of models

        started = time.monotonic()
        server.client.download(server.client.wait(server.client.submit(**request).id).id, out / "remote")
        remote = time.monotonic() - started
        row("The flowers job: by CLI; by HTTP, from request to download", f"{local.seconds:.0f} s; {remote:.0f} s")
        row("Uploading and checking its images and weights", f"{uploading:.1f} s")

        job_id, times = server.client.submit(**request).id, []
        while server.client.job(job_id).state in ("queued", "running"):
            times.append(milliseconds(server, f"/v1/jobs/{job_id}"))
            time.sleep(0.05)
        figures = f"{np.median(times):.0f} ms, {np.percentile(times, 99):.0f} ms"
        row("A status call during that job: median, p99", f"{figures} ({len(times)} calls)")


def listing(data: Path, out: Path) -> None:
    """One cancelled job's row is copied, since the listing reads nothing else. The servers are asked in turn."""
    flags = ("--no-worker", "--allow-folder", data)
    with Server(out / "few", *flags) as few, Server(out / "many", *flags) as many:
        for server, count in ((few, 100), (many, 10_000)):
            inputs = {"weights": str(data / "flowers-resnet18.safetensors"), "dataset": str(data / "flowers")}
            first = server.client.cancel(server.client.submit(model="timm:resnet18", **inputs).id)
            with closing(sqlite3.connect(server.folder / "service.sqlite")) as database, database:
                names = [f'"{column[1]}"' for column in database.execute("PRAGMA table_info(otx_opt_jobs)")][2:]
                columns = ", ".join(names)
                copy = f"INSERT INTO otx_opt_jobs (id, {columns}) SELECT ?, {columns} FROM otx_opt_jobs WHERE id = ?"
                database.executemany(copy, [(uuid.uuid4().hex, first.id) for _ in range(count - 1)])
        queries = ("", "?state=cancelled") * 200
        times = [[milliseconds(server, f"/v1/jobs{query}") for server in (few, many)] for query in queries]
    row("A page of 50 jobs: among 100, among 10,000", ", ".join(f"{each:.1f} ms" for each in np.median(times, 0)))


def upload(data: Path, out: Path) -> None:
    header = json.dumps({"weight": {"dtype": "U8", "shape": [UPLOAD_BYTES], "data_offsets": [0, UPLOAD_BYTES]}})
    with (out / "large.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(8 + len(header) + UPLOAD_BYTES)
    with Server(out / "upload") as server:
        server.http.post("/v1/jobs", json={"model": "timm:resnet18"})
        samples = [memory_mb(server)]
        sending = threading.Thread(target=server.client.upload_weights, args=(out / "large.safetensors",))
        sending.start()
        while sending.is_alive():
            samples.append(memory_mb(server))
            time.sleep(0.02)
        assert server.http.get("/v1/weights").json()["items"], "the upload failed"
        row("Memory that a 2 GB upload adds, with the process that checks it", f"{max(samples) - samples[0]:.0f} MB")
    shutil.rmtree(server.folder)


def fuzzing(data: Path, out: Path) -> None:
    with Server(out / "fuzzing", "--no-worker", "--allow-folder", data) as server:
        server.client.submit(model="timm:resnet18", dataset=str(data / "flowers"))
        server.client.cancel(next(server.client.jobs()).id)
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "0"]
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        flags = ["--header", f"Authorization: Bearer {TOKEN}", "--checks", checks, "--max-examples", "50"]
        # The event stream of a queued job never ends.
        subprocess.run([*command, *flags, "--exclude-operation-id", "follow_events"], cwd=out, check=False)
        metrics = server.http.get("/metrics").text.splitlines()
        counts = [line for line in metrics if line.startswith("otx_opt_http_request_seconds_count")]
        calls, failures = (
            sum(float(line.split()[-1]) for line in counts if mark in line) for mark in ("", 'status="5')
        )
        row("schemathesis: calls, answers of 5xx", f"{calls:,.0f}, {failures:.0f}")


def main() -> None:
    cases = {case.__name__: case for case in (start, job, listing, upload, fuzzing)}
    given = arguments(cases)
    given.out.mkdir(parents=True, exist_ok=True)
    for case in given.cases:
        cases[case](given.data, given.out.resolve())


if __name__ == "__main__":
    main()
