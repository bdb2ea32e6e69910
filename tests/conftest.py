import os
import time
from pathlib import Path

# Each worker gets cores of its own, before any library sizes its thread pool.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: workers])

import hypothesis
import pytest
import safetensors.torch

import otx_opt
from otx_opt.runner.runner import Runner
from otx_opt.runtimes import timing
from otx_opt.runtimes.counting_timer import CountingTimer
from tests.support import tiny

timing.timer = CountingTimer()
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support/site"), os.environ.get("PYTHONPATH")])
)
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_dataset(tmp_path_factory.mktemp("data"), {"train": 32, "val": 20, "test": 8})


@pytest.fixture(scope="session")
def dense(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("dense") / "model"
    options = tiny.OPTIONS | {"learning_parameters.learning_rate": 3e-3}
    return otx_opt.train(tiny.SPEC, data, epochs=5, options=options, out=out)


@pytest.fixture
def model(dense):
    return otx_opt.load_module(dense, tiny.convnet())


@pytest.fixture(scope="session")
def weights(tmp_path_factory, dense):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    safetensors.torch.save_file(otx_opt.load_module(dense, tiny.convnet()).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def optimized(tmp_path_factory, data, weights):
    out = tmp_path_factory.mktemp("optimized") / "model"
    return otx_opt.optimize(tiny.SPEC, data, weights=weights, options=tiny.OPTIONS, out=out)


@pytest.fixture
def real_timer(monkeypatch):
    monkeypatch.setattr(timing, "timer", timing.Timer())
    monkeypatch.setenv("REAL_TIMER", "1")


@pytest.fixture
def slow_training(monkeypatch):
    """Each training step takes a minute by the job's clock."""
    real_clock, real_step, skipped = time.monotonic, Runner._train_step, []
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + sum(skipped))
    monkeypatch.setattr(Runner, "_train_step", lambda *arguments: skipped.append(60) or real_step(*arguments))
