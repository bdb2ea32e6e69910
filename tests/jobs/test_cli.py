import json
import signal
import subprocess
from functools import partial

import pytest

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


def test_missed_budget_exits_3(job, tmp_path):
    (tmp_path / "once.yaml").write_text("stages: {only: {modifiers: {quantize: }}}")
    done = cli(*job, "--recipe", tmp_path / "once.yaml", "--max-drop", 0, "--out", tmp_path / "out")
    assert done.returncode == 3
    assert "Not met" in done.stdout
    assert not (tmp_path / "out/openvino.xml").exists()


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
