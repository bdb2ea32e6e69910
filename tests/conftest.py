import hypothesis
import pytest
import safetensors.torch

import otx_opt
from tests import tiny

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
