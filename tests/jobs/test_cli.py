import io
import json
import os
import re
import shlex
import signal
import subprocess
from functools import partial

import pytest
import yaml
from rich.console import Console

import otx_opt
from otx_opt.report.terminal import summary
from tests.support import tiny
from tests.support.tiny import cli


@pytest.fixture
def job(data, weights):
    return ["optimize", "--model", tiny.SPEC, "--weights", weights, "--data", data, *tiny.set_flags()]


def test_stopped_job_leaves_no_result_and_goes_on(job, tmp_path):
    out = tmp_path / "out"

    def stop(at, how):
        # A shell's background job ignores SIGINT, and so would its children.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        command = tiny.command(*job, "--out", out)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tiny.ROOT, preexec_fn=listen) as run:
            next(line for line in run.stderr if at in line)
            run.send_signal(how)
            return run.stderr.read(), run.wait()

    rest, status = stop("Calibrating", signal.SIGINT)
    assert status == 130
    assert "Traceback" not in rest
    assert stop("Timing all candidates together", signal.SIGKILL)[1] == -signal.SIGKILL
    assert not out.exists()

    done = cli(*job, "--out", out)
    assert done.returncode == 0, done.stderr
    assert "Accepted" in done.stdout
    assert "Calibrating" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_job_killed_while_it_saves_leaves_nothing_once_it_is_run_again(job, tmp_path):
    code = """
import os, sys, otx_opt.cli
sys.addaudithook(lambda event, given: event == "open" and "incomplete/model.json" in str(given[0]) and os._exit(0))
otx_opt.cli.main()
"""
    tiny.python(code, *job, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert list(tmp_path.rglob("*.tmp"))
    assert cli(*job, "--out", tmp_path / "out").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_config_repeats_a_job_without_library_noise(optimized, tmp_path):
    done = cli("optimize", "--config", optimized.folder / "config.yaml", "--model", tiny.SPEC, "--out", tmp_path / "o")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "o/openvino.bin").read_bytes() == optimized.get_data("openvino.bin")
    assert all(line.startswith("[") for line in done.stderr.splitlines())
    assert done.stdout.startswith("┏")


def test_the_docs_ci_step_fails_on_a_missed_budget_whose_next_step_passes(job, tmp_path):
    (tmp_path / "once.yaml").write_text("stages: {only: {modifiers: {quantize: }}}")
    (step,) = yaml.safe_load(
        re.search(r"```yaml\n(.*?)```", (tiny.ROOT / "docs/pipelines.md").read_text(), re.DOTALL)[1]
    )
    own = shlex.join(tiny.command(*job, "--recipe", tmp_path / "once.yaml", "--max-drop", 0))
    script = re.sub(r"otx-opt optimize .*--max-drop 1", lambda _: own, step["run"], flags=re.DOTALL)
    environment = os.environ | {"PYTHONPATH": f"{tiny.ROOT}:{os.environ['PYTHONPATH']}"}
    done = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert not (tmp_path / "optimized/openvino.xml").exists()
    report = otx_opt.Report(**json.loads((tmp_path / "result.json").read_text()))
    assert report.reason in done.stdout

    refused = cli("pick", tmp_path / "optimized", "int8", "--out", tmp_path / "picked", "--json", "--verbose")
    assert (refused.returncode, json.loads(refused.stdout)["verdict"], "Traceback" in refused.stderr) == (
        3,
        "not_met",
        True,
    )
    Console(file=(shown := io.StringIO()), width=40).print(summary(report, tmp_path / "optimized"), crop=False)
    command = re.search(r"otx-opt (pick .*) NEW", shown.getvalue())[1].split()
    assert json.loads(cli(*command, tmp_path / "picked", "--json").stdout)["verdict"] == "accepted"


def test_export_prints_json(optimized, tmp_path):
    done = cli("export", tiny.SPEC, "--weights", optimized.folder, "--out", tmp_path / "out", "--json")
    assert (
        json.loads(done.stdout).items()
        >= {"verdict": "accepted", "name": "openvino-int8", "out": str(tmp_path / "out")}.items()
    )


def test_mlflow_records_the_options_the_candidates_and_the_result(job, tmp_path):
    store = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "PYTHONPATH": f"{tiny.ROOT}:{os.environ['PYTHONPATH']}",
    }
    command = tiny.command(*job, "--logger", "mlflow", "--max-drop", 2, "--json", "--out", "out")
    report = json.loads(subprocess.check_output(command, cwd=tmp_path, env=os.environ | store))
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    (run,) = (client := mlflow.MlflowClient(store["MLFLOW_TRACKING_URI"])).search_runs(["0"])
    assert (run.info.status, run.data.tags["verdict"], run.data.tags["candidate.0"]) == ("FINISHED", "accepted", "int8")
    assert (
        run.data.params.items() >= {"model": tiny.SPEC, "nncf_optimization.maximal_accuracy_degradation": "2.0"}.items()
    )
    assert (run.data.metrics["speedup"], run.data.metrics["candidate.score"]) == (
        report["speedup"],
        report["optimized"]["score"],
    )
    assert "report.html" in [each.path for each in client.list_artifacts(run.info.run_id)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "nncf_quantisation"], "Did you mean 'nncf_quantization'"),
        (["--set", "pot_parameters.subset_size=3"], "stat_subset_size"),
        (["--task", "clasification"], "Did you mean 'classification'"),
        (["--data", "absent"], "absent does not exist"),
        (["--time-limit", "soon"], "such as 90s"),
        (["--weights", "absent.pth"], "absent.pth does not exist"),
    ],
)
def test_bad_input_is_one_message_and_leaves_nothing(job, tmp_path, flags, message):
    done = cli(*job, *flags, "--out", tmp_path / "out")
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_existing_model_is_never_overwritten(job, optimized):
    done = cli(*job, "--out", optimized.folder)
    assert done.returncode == 2
    assert "already holds a model" in done.stderr


def test_evaluate_and_predict(optimized, data):
    scored = json.loads(cli("evaluate", optimized.folder, "--data", data, "--json").stdout)
    assert (scored["metric"], scored["score"]) == ("accuracy", optimized.report.optimized.score)
    images = sorted(data.glob("val/*/*.png"))
    lines = [json.loads(line) for line in cli("predict", optimized.folder, *images, "--json").stdout.splitlines()]
    assert [line["image"] for line in lines] == [str(image) for image in images]
    right = [line["label"] == image.parent.name for line, image in zip(lines, images, strict=True)]
    assert 100 * sum(right) / len(right) == pytest.approx(scored["score"])


def test_listings():
    assert cli("tasks").stdout.split()[:3] == ["classification", "Image", "classification,"]
    assert "nncf_quantization " in cli("presets").stdout
    assert "post_training:" in cli("presets", "nncf_quantization").stdout


def test_heavy_libraries_load_only_when_needed(optimized, data):
    code = """
import sys, otx_opt.cli
print(*sorted({"numpy", "pydantic", "openvino", "torch"} & sys.modules.keys()), sep="+")
otx_opt.evaluate(sys.argv[1], sys.argv[2])
otx_opt.cli.inspection.presets()
print(*sorted({"cv2", "openvino", "torch"} & sys.modules.keys()), sep="+")
"""
    lines = tiny.python(code, optimized.folder, data).split("\n")
    assert (lines[0], lines[-2]) == ("", "openvino")


def test_a_job_opens_no_connection(data, weights, tmp_path):
    code = """
import os, sys
for name in ("CI", "OPENVINO_TELEMETRY_OPTOUT"):  # either would silence the libraries without our help
    os.environ.pop(name, None)
os.environ["HOME"] = sys.argv[3]

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request", "os.fork"):
        print("attempted", event, flush=True)
        raise RuntimeError(event)

sys.addaudithook(refuse)
from tests.support import tiny
print(tiny.otx_opt.optimize(tiny.SPEC, sys.argv[1], weights=sys.argv[2], options=tiny.OPTIONS).report.verdict)
"""
    assert tiny.python(code, data, weights, tmp_path) == "accepted\n"
    assert not (tmp_path / "intel").exists()
