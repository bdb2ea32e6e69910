"""Jobs from upload to download."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import otx_opt
from tests.support import tasks, tiny, yolo
from tests.support.recipes import EVERYTHING, TAGGED
from tests.support.service import MODEL, OPTIONS, TOKEN, files_of, zipped


@pytest.fixture(scope="module")
def finished(server, data, timm_weights):
    return server.client.wait(server.client.submit(**server.request(data, timm_weights), labels=tiny.CLASSES).id)


def remote(server, *arguments):
    return tiny.cli(*arguments, OTX_OPT_URL=server.url, OTX_OPT_TOKEN=TOKEN)


def test_the_bundle_is_a_model_entity(server, finished, data, tmp_path):
    assert (finished.state, finished.progress, finished.exit_status) == ("succeeded", 100, 0)
    server.client.download(finished.id, tmp_path / "model")
    assert otx_opt.evaluate(tmp_path / "model", data)["score"] == finished.report.optimized.score
    files = files_of(tmp_path / "model")
    assert {each.name: each.size_bytes for each in server.client.artifacts(finished.id)} == {
        name: len(content) for name, content in files.items()
    }
    artifacts = f"/v1/jobs/{finished.id}/artifacts"
    assert server.http.get(f"{artifacts}/baseline/openvino.xml").content == files["baseline/openvino.xml"]
    assert server.http.get(f"{artifacts}/report.html").headers["content-security-policy"] == "sandbox"
    assert server.http.get(f"{artifacts}/..%2Flog.txt").status_code == 404
    assert "Calibrating" in server.client.log(finished.id)


def test_a_job_and_its_report_name_what_it_was_about(finished, data):
    assert (finished.model_name, finished.dataset_name) == (f"{MODEL} with trained.safetensors", data.name)
    assert (finished.report.subject.model, finished.report.subject.data) == (finished.model_name, data.name)
    assert (finished.preset, finished.budget, finished.speedup) == ("nncf_quantization", 10, finished.report.speedup)
    assert finished.report.seconds < finished.seconds < finished.time_limit == 1800


def test_the_model_alone_runs_by_its_own_script(server, finished, data, tmp_path):
    server.client.download(finished.id, tmp_path / "model", model_only=True)
    assert files_of(tmp_path / "model").keys() == {
        "openvino.xml",
        "openvino.bin",
        "predict.py",
        "export.json",
        "labels.txt",
    }
    images = sorted(data.glob("val/*/*.png"))
    answers = tiny.by_its_own_script(tmp_path / "model", images)
    right = [each["label"] == image.parent.name for each, image in zip(answers, images, strict=True)]
    assert 100 * sum(right) / len(right) == pytest.approx(finished.report.optimized.score)


def test_events_tell_the_whole_story_and_resume(server, finished):
    events = list(server.client.events(finished.id))
    assert [each.state for each in events if each.kind == "state"] == ["queued", "running", "succeeded"]
    assert [each.progress for each in events] == sorted(each.progress for each in events)
    assert {"Loading the model", "Calibrating", "Writing the result"} < {each.step for each in events}
    assert list(server.client.events(finished.id, after=events[4].id)) == events[5:]


def test_the_server_never_loads_torch(server, finished):
    server.http.get("/v1/presets").raise_for_status()
    server.http.get("/v1/tasks").raise_for_status()
    for recipe in (TAGGED, "[passes.misspelt]", EVERYTHING):
        assert server.http.post("/v1/jobs", json={"dataset": "none", "recipe": recipe}).status_code == 422
    libraries = " ".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "pydantic_core" in libraries and "libtorch" not in libraries


def test_a_job_starts_from_an_earlier_one_and_may_miss_its_budget(server, finished):
    recipe = {"stages": {"only": {"modifiers": {"quantize": {}}}}}
    strict = {"nncf_optimization": {"maximal_accuracy_degradation": 0}}
    fields = {"model": finished.id, "dataset": finished.request["dataset"], "recipe": recipe, "hyperparameters": strict}
    job = server.client.submit(**fields)
    assert server.http.delete(f"/v1/jobs/{finished.id}").status_code == 409
    job = server.client.wait(job.id)
    assert (job.state, job.exit_status, job.error) == ("not_met", 3, job.report.reason)
    assert job.report.baseline.score == finished.report.baseline.score
    names = {each.name for each in server.client.artifacts(job.id)}
    assert "candidates/int8/openvino.xml" in names and "openvino.xml" not in names

    for body, field in (({"candidate": "int8"}, "max_drop"), ({"candidate": "int9"}, "candidate"), ([], "body")):
        assert server.http.post(f"/v1/jobs/{job.id}/pick", json=body).json()["errors"][0]["field"] == field
    choice = job.outcome.next_steps[0].pick
    picked = server.client.wait(server.client.pick(job.id, **choice.model_dump()).id)
    assert (picked.state, picked.parent, picked.budget, picked.drop) == ("succeeded", job.id, choice.max_drop, job.drop)
    server.client.delete(job.id)
    assert not (server.folder / "jobs" / job.id).exists()


def test_a_recipes_text_runs_and_its_passes_stay_in_the_jobs_folder(server, finished):
    fields = {"model": finished.id, "dataset": finished.request["dataset"], "hyperparameters": OPTIONS}
    for recipe in (
        '[passes.load_mase_graph]\nload_dir = "../other"',
        '[passes.report_graph]\nfile_name = "/x"',
        __file__,
    ):
        refusal = server.http.post("/v1/jobs", json=fields | {"recipe": recipe})
        assert (refusal.status_code, refusal.json()["errors"][0]["field"]) == (422, "recipe")
    job = server.client.submit(**fields, recipe="[passes.conv_bn_fusion]\n[passes.report_graph]")
    assert server.client.wait(job.id).state == "succeeded"
    assert "passes/report_graph.txt" in {each.name for each in server.client.artifacts(job.id)}
    server.client.delete(job.id)


def test_submit_gives_what_optimize_gives(server, data, ir, tmp_path):
    done = remote(server, "submit", "--model", ir, "--data", data, "--max-drop", 10, "--out", tmp_path / "model")
    assert done.returncode == 0, done.stderr
    assert "Calibrating" in done.stderr
    assert otx_opt.ModelEntity.load(tmp_path / "model").report.budget == 10
    job_id = re.search(r"Job (\w+)", done.stderr)[1]
    listed = tiny.cli("jobs", "--url", server.url, "--state", "succeeded", OTX_OPT_TOKEN=TOKEN).stdout
    assert listed.startswith(job_id)
    assert "Calibrating" in tiny.cli("jobs", "--url", server.url, "logs", job_id, OTX_OPT_TOKEN=TOKEN).stdout
    assert remote(server, "jobs", "cancel", job_id).returncode == 2


def test_submit_exits_with_the_jobs_error(server, finished, weights, tmp_path):
    flags = ["--model", MODEL, "--weights", weights, "--data", finished.request["dataset"], *tiny.set_flags(OPTIONS)]
    done = remote(server, "submit", *flags, "--out", tmp_path / "model")
    assert (done.returncode, "do not fit the model" in done.stderr) == (2, True)
    assert "The weights in tiny.safetensors" in done.stderr
    assert not (tmp_path / "model").exists()


def test_the_clients_example(server, data, timm_weights, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs/service.md").read_text(), re.DOTALL)
    code = code.replace("http://127.0.0.1:8000", server.url).replace("timm:resnet18.a1_in1k", MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTX_OPT_TOKEN", TOKEN)
    shutil.copytree(data, "flowers")
    shutil.copy(timm_weights, "flowers.safetensors")
    exec(code.replace("time_limit=", f"hyperparameters={OPTIONS}, time_limit="), {})
    assert otx_opt.ModelEntity.load("out/flowers").report.verdict == "accepted"


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_curl_walk_through(server, data, timm_weights, tmp_path):
    page = (tiny.ROOT / "docs/service.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page.split("## A job with curl")[1].split("\n## ")[0], re.DOTALL))
    (tmp_path / "flowers.zip").write_bytes(zipped(files_of(data)))
    shutil.copy(timm_weights, tmp_path / "flowers.safetensors")
    shutil.copy(next(data.glob("val/green/*.png")), tmp_path / "rose.jpg")
    small = '"preprocessing": {"input_size": 32, "mean": 0.5, "std": 0.25}, "nncf_optimization"'
    script = script.replace("timm:resnet18.a1_in1k", MODEL).replace('"nncf_optimization"', small)
    script = script.replace('degradation": 1', 'degradation": 10')
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"OTX_OPT_URL": server.url, "OTX_OPT_TOKEN": TOKEN, "PATH": path}
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert '"state": "succeeded"' in done.stdout
    assert "rose.jpg\tgreen" in done.stdout


@pytest.mark.parametrize(("kind", "task"), [("segment", "instance_segmentation"), ("pose", "keypoints")])
def test_an_ultralytics_folder_brings_its_task(kind, task, server, tmp_path):
    data, own = yolo.write_coco(tmp_path / "data"), tasks.InstanceSegmentation if kind == "segment" else tasks.Keypoints
    trained = otx_opt.train(own.model, data, task=task, epochs=10, options=own.options)
    described = yolo.metadata(kind)
    file = yolo.write_onnx(otx_opt.load_module(trained, own.model).model, tmp_path / "m.onnx", described)
    folder = yolo.write_folder(file, tmp_path / "best_openvino_model", described)
    flags = ["--model", folder, "--data", data, "--unlabelled", data / "train2017", "--max-drop", 100]
    done = remote(server, "submit", *flags, "--set", "recipe.stages.padding.when=never", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert otx_opt.ModelEntity.load(tmp_path / "out").task == task
    assert (tmp_path / "out/exports/best_openvino_model/metadata.yaml").exists()
    image = (data / "val2017/v0.png").read_bytes()
    answer = server.http.post(f"/v1/jobs/{next(server.client.jobs()).id}/predictions", files={"file": ("v.png", image)})
    assert answer.status_code == 200, answer.text


def test_a_job_does_without_labels(server, data, timm_weights):
    request = server.request(data, timm_weights)
    job = server.client.wait(server.client.submit(**request, unlabelled=request["dataset"]).id)
    assert (job.state, job.report.metric) == ("succeeded", "agreement")
