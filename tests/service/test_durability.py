"""Kills, cancels and crashes, on real processes."""

import itertools
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.service import Server, processes_of, until

STEPS = [
    *(
        "Loading the model",
        "Checking images",
        "Exporting to OpenVINO",
        "Scoring the original",
        "Training tune, epoch 2",
    ),
    *("Calibrating", "Timing int8", "Timing all candidates together", "Writing the result"),
]
RECIPE = {
    "stages": {
        "tune": {"epochs": 2, "modifiers": {"distil": {}, "learning_rate": {"peak": 1e-6}}},
        "quantize": {"modifiers": {"quantize": {}}},
    }
}


@pytest.fixture(scope="module")
def training(server, data, timm_weights):
    return server.request(data, timm_weights) | {"recipe": RECIPE}


@pytest.fixture(scope="module")
def quick(server, data, ir):
    return server.request(data, ir)


def kill_job(server, job_id, process):
    process.kill()
    until(lambda: not process.is_running())


def kill_server(server, job_id, process):
    server.kill()
    for each in processes_of(job_id):
        each.resume()
    until(lambda: not processes_of(job_id), seconds=10)
    server.start()


def cancel_and_resume(server, job_id, process):
    assert server.client.cancel(job_id).state == "cancelled"
    until(lambda: not process.is_running(), seconds=5)
    assert server.client.job(job_id).state == "cancelled"
    server.client.resume(job_id)


def test_a_job_interrupted_in_each_step_goes_on_from_its_finished_work(server, training):
    job_id, since = server.client.submit(**training).id, 0
    for step, interrupt in zip(STEPS, itertools.cycle([kill_job, kill_server, cancel_and_resume])):
        process = server.catch_in(job_id, step, since)
        assert processes_of(job_id) == [process]
        since = len(server.log_of(job_id))
        interrupt(server, job_id, process)
    assert server.client.wait(job_id).state == "succeeded"
    assert not processes_of(job_id)
    log = server.log_of(job_id)
    assert log.count("Loading the model") >= len(STEPS)
    assert log.count("Training tune, epoch 1") == log.count("int8: ") == 1
    left = {path.name for path in (server.folder / "jobs" / job_id).iterdir()}
    assert left <= {"result", "log.txt", "standings.json", "running.lock"}
    progress = [event.progress for event in server.client.events(job_id)]
    assert progress == sorted(progress)


def test_jobs_run_one_at_a_time_in_order_and_a_cancel_makes_room(server, quick):
    first, skipped, second, third = (server.client.submit(**quick).id for _ in range(4))
    server.catch_in(first, "Loading the model")
    assert [server.client.job(each).state for each in (skipped, second, third)] == ["queued"] * 3
    server.client.cancel(skipped)
    server.client.cancel(first)
    until(lambda: server.client.job(second).state == "running", seconds=10)
    assert not processes_of(first)
    assert (server.client.job(third).state, server.log_of(skipped)) == ("queued", "")
    for each in (third, second):
        server.client.cancel(each)
    until(lambda: not processes_of(second))
    assert "Traceback" not in server.log.read_text() + server.log_of(first)


@pytest.mark.parametrize(("death", "cause"), [(signal.SIGKILL, "out of memory"), (signal.SIGSEGV, "SIGSEGV")])
def test_a_job_that_keeps_dying_fails_alone_with_the_cause(server, quick, death, cause):
    doomed, following = (server.client.submit(**quick).id for _ in range(2))
    since = 0
    for _ in range(3):
        process = server.catch_in(doomed, "Loading the model", since)
        since = len(server.log_of(doomed))
        process.send_signal(death)
        if death != signal.SIGKILL:
            process.resume()
        until(lambda process=process: not process.is_running())
    job = server.client.wait(doomed)
    assert (job.state, cause in job.error, "Loading the model" in job.error) == ("failed", True, True)
    until(lambda: server.client.job(following).state == "running")
    assert server.client.resume(doomed).error is None
    for each in (doomed, following):
        server.client.cancel(each)


def test_a_server_that_is_told_to_stop_leaves_its_job_for_the_next(server, quick):
    job_id = server.client.submit(**quick).id
    until(lambda: "Loading the model" in server.log_of(job_id))
    server.process.terminate()
    assert server.process.wait(30) == 0
    until(lambda: not processes_of(job_id), seconds=10)
    server.start()
    assert server.client.wait(job_id).state == "succeeded"


def test_a_full_disk_fails_that_job_alone(new_folder, data, timm_weights, ir):
    folder = new_folder()
    mount = 'cd "$0" && mount -t tmpfs -o size=68m none "$0" && cp -r cache "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a user namespace, to mount a small disk in")
    with Server(folder, wrapper=wrapper) as server:
        large, small = (server.request(data, weights) for weights in (timm_weights, ir))
        large, small = (server.client.submit(**fields).id for fields in (large, small))
        assert server.client.wait(large).error.startswith("The server's disk is full")
        assert server.client.wait(small).state == "succeeded"
        assert server.upload("weights", bytes(70_000_000)).status_code == 507

        filler = Path(f"/proc/{server.process.pid}/root{folder}/filler")
        with pytest.raises(OSError, match="No space"), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        assert 204 in [server.http.delete(f"/v1/jobs/{small}").status_code for _ in range(2)]
