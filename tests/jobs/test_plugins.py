"""The example plugins, installed beside a broken one."""

import os
import shutil
import subprocess
import sys

import pytest

from otx_opt.plugins import TASKS
from tests.support import tiny
from tests.support.service import Server

EXAMPLE = tiny.ROOT / "examples/regression_plugin"


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    """Into a folder that only child processes see."""
    folder = tmp_path_factory.mktemp("plugins")
    sources = [shutil.copytree(each, folder / each.name) for each in (tiny.ROOT / "examples").glob("*_plugin")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", folder / "site", *sources], check=True, capture_output=True)
    (folder / "site/broken.py").write_text("import a_library_that_is_missing")
    (info := folder / "site/broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[otx_opt.tasks]\nbroken = broken:Task\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
        yield


def test_the_example_is_short_and_keeps_the_contract():
    assert len((EXAMPLE / "otx_opt_regression.py").read_text().splitlines()) < 100
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_command_line_lists_both_and_says_why_one_is_broken(tmp_path):
    lines = dict(line.split(maxsplit=1) for line in tiny.cli("tasks").stdout.splitlines())
    assert lines.keys() == {"broken", "regression", *TASKS.names()}
    assert lines["regression"].startswith("Image regression")
    assert "a_library_that_is_missing" in lines["broken"]
    done = tiny.cli("optimize", "--task", "broken", "--model", "x", "--data", "y", "--out", tmp_path / "out")
    assert (done.returncode, "failed to import" in done.stderr) == (2, True)


def test_a_plugins_job_runs_over_http_where_lower_is_better(tmp_path):
    prepare = """
import sys, pathlib, otx_opt, safetensors.torch
sys.path.insert(0, sys.argv[2])
from test_regression import TestRegression as example
(data := pathlib.Path(sys.argv[1], "data")).mkdir()
example.write_data(data)
trained = otx_opt.train(example.model, data, task="regression", epochs=example.epochs, options=example.options)
safetensors.torch.save_file(otx_opt.load_module(trained).state_dict(), data.with_name("w.safetensors"))
"""
    tiny.python(prepare, tmp_path, EXAMPLE)
    with Server(tmp_path / "service") as server:
        tasks = {task["name"]: task for task in server.http.get("/v1/tasks").json()}
        assert "failed to import" in tasks["broken"]["description"]
        assert "ignore_value" in str(tasks["segmentation"]["options_schema"])
        assert "ignore_value" not in str(tasks["regression"]["options_schema"])
        job = server.client.submit(
            task="regression",
            model="timm:ese_vovnet19b_slim",
            weights=server.client.upload_weights(tmp_path / "w.safetensors").id,
            dataset=server.client.upload_dataset(tmp_path / "data", "regression").id,
            hyperparameters={"preprocessing.input_size": 48, "nncf_optimization.maximal_accuracy_degradation": 5},
        )
        report = server.client.wait(job.id).report
    assert (report.verdict, report.metric, report.higher_is_better) == ("accepted", "MAE", False)
    assert report.drop == pytest.approx(report.optimized.score - report.baseline.score)


def test_a_plugins_pass_replaces_a_layer_by_truth_tables():
    command = [sys.executable, "-m", "pytest", "-q", tiny.ROOT / "examples/logicnets_plugin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
