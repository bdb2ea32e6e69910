"""Runs each page's examples in order, with a tiny model and tiny data under the names that the docs use."""

import re
import shlex
import shutil

import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

from otx_opt import Hyperparameters
from otx_opt.cli import app
from otx_opt.plugins import MODIFIERS
from tests.support import shapes, tiny

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
# The tests of the service and of the plugins run those pages' examples.
RUNNABLE = ["README", "export", "no-labels", "passes", "python", "recipes", "training"]


@timm.models.register_model
def docs_net(pretrained=False, **_):
    model = tiny.convnet()
    model.num_classes = 3
    model.pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.5,) * 3, "std": (0.25,) * 3, "crop_pct": 0.875}
    return model


def loader_of(count, seed):
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(noise + torch.tensor(tiny.COLORS)[labels, :, None, None] / 64 - 2, labels), 8)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in RUNNABLE], ids=lambda page: page.stem)
def test_examples(page, model, weights, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "flowers")
    for number, path in enumerate(data.glob("train/*/*")):
        shapes.save(Image.open(path).rotate(90), tmp_path / f"photos/{number}.png")
    shutil.copy(weights, "flowers.safetensors")
    shutil.copy(next(data.glob("val/green/*")), "rose.jpg")
    names = {"model": model, "loader": loader_of(24, 0), "validation_loader": loader_of(9, 1)}
    names |= {"optimizer": torch.optim.SGD(model.parameters()), "loss_function": torch.nn.CrossEntropyLoss()}
    ran = 0
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        text = text.replace("resnet18.a1_in1k", "docs_net")
        if language == "python":
            exec(text, names)
            ran += 1
        elif language != "sh":
            (tmp_path / text.split()[1]).write_text(text)
        for command in re.findall(r"^(?:\.venv/bin/)?otx-opt (?!serve)(.*)", text.replace("\\\n", ""), re.MULTILINE):
            done = CliRunner().invoke(app, shlex.split(command, comments=True), catch_exceptions=False)
            assert done.exit_code == 0, done.output
            ran += 1
    assert ran >= 2


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_every_option_and_modifier_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [key for key in Hyperparameters.dotted_keys() if "." in key] + MODIFIERS.names()
    assert not [name for name in names if f"`{name}`" not in text]


def test_the_feature_status_is_the_tasks_own():
    assert CliRunner().invoke(app, ["tasks", "--status"]).output in (tiny.ROOT / "docs/features.md").read_text()
