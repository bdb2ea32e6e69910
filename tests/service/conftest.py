import shutil

import pytest
import safetensors.torch
import timm
import torch

import otx_opt
from otx_opt_api.intake.catalog import Catalog
from tests.support import tiny
from tests.support.service import MODEL, Server


@pytest.fixture(scope="session")
def timm_weights(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("timm")
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(MODEL[5:], num_classes=3).state_dict(), folder / "new.safetensors")
    options = tiny.OPTIONS | {"learning_parameters.learning_rate": 1e-3}
    trained = otx_opt.train(MODEL, data, weights=folder / "new.safetensors", epochs=5, options=options)
    safetensors.torch.save_file(otx_opt.load_module(trained).state_dict(), folder / "trained.safetensors")
    return folder / "trained.safetensors"


@pytest.fixture(scope="session")
def ir(dense):
    return dense.folder / "openvino.xml"


@pytest.fixture(scope="session")
def new_folder(tmp_path_factory):
    """Makes data folders that already hold the list of model names, which takes seconds to find."""
    first = tmp_path_factory.mktemp("catalog")
    Catalog(first).models("classification")
    return lambda: shutil.copytree(first, tmp_path_factory.mktemp("service") / "data")


@pytest.fixture(scope="module")
def server(new_folder):
    with Server(new_folder()) as running:
        yield running
