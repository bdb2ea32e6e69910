"""The API without a worker, so that jobs stay in the queue."""

import json
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from otx_opt_api.client import Client, ServiceError
from tests.support import layouts, tiny
from tests.support.service import MODEL, TOKEN, Server, until


@pytest.fixture(scope="module")
def server(new_folder, data, timm_weights):
    folders = ("--allow-folder", data, "--allow-folder", timm_weights.parent)
    with Server(new_folder(), "--no-worker", "--limit", "queued_jobs=3", *folders) as running:
        yield running


@pytest.fixture
def fields(server, data, timm_weights):
    yield {"model": MODEL, "weights": str(timm_weights), "dataset": str(data)}
    for job in list(server.client.jobs()):
        server.client.cancel(job.id)
        server.client.delete(job.id)


def problems(server, request):
    answer = server.http.post("/v1/jobs", json=request)
    assert (answer.status_code, answer.headers["content-type"]) == (422, "application/problem+json")
    return {each["field"]: each["message"] for each in answer.json()["errors"]}


def test_every_call_but_health_and_the_pages_needs_the_token(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    assert len(paths) > 15
    for path in paths.keys() - {"/healthz"}:
        for method in paths[path]:
            for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": f"Basic {TOKEN}"}):
                assert httpx.request(method, server.url + path, headers=headers).status_code == 401
    assert httpx.get(f"{server.url}/healthz").json() == {"status": "ok"}
    for path, text in (("/", "needs JavaScript"), ("/docs", "swagger-ui")):
        page = httpx.get(server.url + path, follow_redirects=True).text
        assert text in page and "https://" not in page


def test_a_token_is_made_once_shown_once_and_kept_private(new_folder):
    shown = []
    server = Server(new_folder(), "--no-worker", token="")
    for _ in range(2):
        with server:
            token = (server.folder / "token").read_text()
            shown.append(token in server.log.read_text())
            assert httpx.get(f"{server.url}/v1/jobs", headers={"Authorization": f"Bearer {token}"}).status_code == 200
            assert httpx.get(f"{server.url}/v1/jobs", headers={"Authorization": "Bearer"}).status_code == 401
    assert shown == [True, False]
    assert stat.S_IMODE((server.folder / "token").stat().st_mode) == 0o600


def test_data_of_a_later_release_is_refused(new_folder):
    with (
        Server(new_folder(), "--no-worker") as server,
        closing(sqlite3.connect(server.folder / "service.sqlite")) as db,
    ):
        db.execute("UPDATE otx_opt_format SET version = 99")
        db.commit()
    done = tiny.cli("worker", "--data-dir", server.folder)
    assert (done.returncode, "Upgrade otx-opt" in done.stderr) == (2, True)


def test_all_problems_come_at_once(server):
    options = {"nncf_optimization": {"maximal_accuracy_degradation": -1, "enable_prunning": True}}
    request = {"model": "timm:resnet19", "weights": "0" * 32, "dataset": "flowers", "hyperparameters": options}
    found = problems(server, request | {"preset": "fastst", "time_limit": "soon", "lables": []})
    assert found.keys() == {
        *("model", "weights", "dataset", "preset", "time_limit", "lables"),
        *(f"hyperparameters.nncf_optimization.{key}" for key in options["nncf_optimization"]),
    }
    assert "Did you mean 'fastest'" in found["preset"]
    assert "Did you mean 'timm:resnet1" in found["model"]


@pytest.mark.parametrize(
    "model",
    [
        "python:os:getcwd",
        "PYTHON:os:getcwd",
        "mm:config.py",
        "timm:local-dir:x",
        "timm:hf-hub:a/b",
        "hf:/x/y",
        "hf:../x",
        "hf:result",
        "model.onnx",
        "0" * 32,
    ],
)
def test_a_model_is_never_code_or_a_path(server, fields, model):
    assert problems(server, fields | {"model": model}).keys() == {"model"}


def test_paths_must_lie_in_a_listed_folder(server, fields, data, weights):
    (link := data / ".link").symlink_to(weights.parent)
    try:
        for path in (weights, data / ".." / weights.parent.name / weights.name, link / weights.name):
            found = problems(server, fields | {"weights": str(path), "dataset": str(path.parent)})
            assert found.keys() == {"weights", "dataset"}
    finally:
        link.unlink()


def test_a_recipe_cannot_name_files(server, fields):
    recipe = {"stages": {"../up": {"modifiers": {"tune_quantization": {"trials": {"../../up": {}}}}}}}
    errors = server.http.post("/v1/jobs", json=fields | {"recipe": recipe}).json()["errors"]
    assert [each["field"] for each in errors] == ["recipe", "recipe"]


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("{", 422, "not valid JSON"),
        ("[]", 422, "JSON object"),
        ('{"time_limit": NaN}', 422, "NaN"),
        ('{"model": "\\ud800"}', 422, "half a character"),
        (json.dumps({"hyperparameters": {"a." * 5000: 1}}), 422, "nested"),
        (" " * 4_000_001, 413, "json_bytes"),
    ],
    ids=range(6),
)
def test_a_malformed_body_is_refused(server, body, status, reason):
    answer = server.http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, reason in answer.json()["detail"]) == (status, True)


def test_an_idempotency_key_makes_one_job(server, fields):
    def post(request):
        return server.http.post("/v1/jobs", json=request, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(post, [fields] * 6))
    (job,) = server.client.jobs()
    assert {(each.status_code, each.headers["location"]) for each in answers} == {(202, f"/v1/jobs/{job.id}")}
    assert "another request" in post(fields | {"preset": "fastest"}).json()["detail"]


def test_jobs_are_paged_filtered_and_limited(server, fields):
    ids = [server.client.submit(**fields).id for _ in range(3)]
    assert server.http.post("/v1/jobs", json=fields).status_code == 429
    assert server.client.cancel(ids[1]).state == "cancelled"
    first = server.http.get("/v1/jobs", params={"limit": 2}).json()
    second = server.http.get("/v1/jobs", params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert ([each["id"] for each in first["items"] + second["items"]], second["next_cursor"]) == (ids[::-1], None)
    assert [job.id for job in server.client.jobs("queued")] == [ids[2], ids[0]]
    assert 'otx_opt_jobs{state="queued"} 2.0' in server.http.get("/metrics").text


def test_what_a_job_needs_cannot_be_deleted(server, fields, data, ir):
    request = server.request(data, ir)
    job = server.client.submit(**request)
    for path in (f"datasets/{request['dataset']}", f"weights/{request['weights']}", f"jobs/{job.id}"):
        assert server.http.delete(f"/v1/{path}").status_code == 409
    assert server.http.get(f"/v1/jobs/{job.id}/bundle").status_code == 409
    server.client.cancel(job.id)
    server.client.delete_dataset(request["dataset"])
    with pytest.raises(ServiceError, match="has been deleted"):
        server.client.resume(job.id)


def test_the_stream_of_a_waiting_job_keeps_talking(server, fields):
    job = server.client.submit(**fields)
    with server.http.stream("GET", f"/v1/jobs/{job.id}/events", timeout=10) as stream:
        assert next(line for line in stream.iter_lines() if line.startswith(":"))


def test_tasks_and_presets_come_with_schemas(server):
    tasks = server.http.get("/v1/tasks").json()
    assert [each["name"] for each in tasks] == [
        "classification",
        "detection",
        "generic",
        "instance_segmentation",
        "keypoints",
        "segmentation",
    ]
    assert all("nncf_optimization" in each["options_schema"]["properties"] for each in tasks)
    presets = {each["name"]: each for each in server.http.get("/v1/presets").json()}
    assert presets.keys() == {"fastest", "nncf_pruning", "nncf_quantization", "nncf_quantization_pruning"}
    assert "alignment" in presets["fastest"]["options_schema"]["$defs"]["PruningSearch"]["properties"]


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"labels": ["a", "b"]}, "labels", "does not name"),
        ({"hyperparameters": {"job.metric": "mIoU"}}, "hyperparameters.job.metric", "Unknown metric 'mIoU'"),
        ({"hyperparameters": {"preprocessing.mean": 127.5}}, "hyperparameters.preprocessing.mean", "yours is 0.5"),
        ({"hyperparameters": {"job.seed": "x"}}, "hyperparameters.job.seed", "should be a whole number"),
        ({"preset": "dense_training"}, "preset", "is for `otx-opt run"),
    ],
)
def test_what_cannot_work_is_refused_before_the_queue(server, fields, changes, field, words):
    ((named, message),) = problems(server, fields | changes).items()
    assert (named, words in message, "--labels" in message) == (field, True, False)
    assert not list(server.client.jobs())


def test_a_dataset_is_read_for_the_task_that_it_fits(server, tmp_path):
    layouts.coco(tmp_path)
    with pytest.raises(ServiceError) as refused:
        server.client.upload_dataset(tmp_path, "classification")
    assert refused.value.problem.errors[0].suggestions == [{"task": "detection"}]
    stored = server.client.upload_dataset(tmp_path)
    assert (stored.task, stored.classes) == ("detection", tiny.CLASSES)
    assert server.http.get(f"/v1/datasets/{stored.id}?task=generic").json()["classes"] == []
    assert "labels for detection" in problems(server, {"task": "segmentation", "dataset": stored.id})["dataset"]


def test_a_named_token_owns_its_jobs_until_it_is_revoked(server, fields):
    def tokens(*arguments):
        return tiny.cli("tokens", *arguments, "--data-dir", server.folder)

    token = tokens("add", "ci bot").stdout.strip()
    assert token.encode() not in b"".join(map(Path.read_bytes, server.folder.glob("service.sqlite*")))
    assert (tokens("add", "ci bot").returncode, tokens("list").stdout.endswith("ci bot\n")) == (2, True)
    with Client(server.url, token) as client:
        theirs, ours = (
            each.submit(**fields, name="Nightly", idempotency_key="same") for each in (client, server.client)
        )
        assert [(job.owner, job.name) for job in client.jobs()] == [("operator", "Nightly"), ("ci bot", "Nightly")]
        assert tokens("revoke", "ci bot").returncode == 0
        with pytest.raises(ServiceError, match="revoked"):
            client.job(ours.id)
    assert server.client.job(theirs.id).owner == "ci bot"


def test_ended_jobs_and_unused_uploads_expire(new_folder, data, ir):
    with Server(new_folder(), "--no-worker") as server:
        request, unused = server.request(data, ir), server.client.upload_weights(ir)
        ended, waiting = (server.client.submit(**request).id for _ in range(2))
        server.client.cancel(ended)
    with Server(server.folder, "--no-worker", "--keep-days", 1e-5) as server:
        until(lambda: not (server.folder / "uploads" / unused.id).exists())
        assert [job.id for job in server.client.jobs()] == [waiting]
        assert [each.id for each in server.client.weights()] == [request["weights"]]
        server.client.cancel(waiting)
        until(lambda: not list((server.folder / "uploads").iterdir()))
