"""Short runs on real models and images. They download from PyPI and the Hugging Face hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import otx_opt
from otx_opt_tasks.classification import ClassificationTask
from tests.tiny import ROOT, cli

pytestmark = pytest.mark.real_data
DATA = Path(os.environ.get("OTX_OPT_DATA", "data")).resolve()


@pytest.fixture(scope="module")
def flowers(tmp_path_factory):
    out = tmp_path_factory.mktemp("flowers") / "model"
    model = ["--model", "timm:resnet18.a1_in1k", "--weights", DATA / "flowers-resnet18.safetensors"]
    done = cli("optimize", *model, "--data", DATA / "flowers", "--max-drop", 1, "--out", out)
    assert done.returncode == 0, done.stderr
    return otx_opt.ModelEntity.load(out)


def test_flowers_run_in_int8_within_the_budget(flowers):
    report = flowers.report
    assert report.baseline.score == pytest.approx(90.6, abs=0.3)
    assert report.drop <= 1
    assert {layer.precision for layer in report.inspection.layers} == {"INT8"}


def test_model_api_classifies_raw_images_without_torch(flowers, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    packages = ["openvino-model-api==0.4.7", "openvino==2026.5.1"]
    subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode

    images = sorted(DATA.glob("flowers/val/*/*.jpg"))
    example = [python, ROOT / "examples/model_api_predict.py", flowers.folder / "openvino.xml", *images]
    lines = subprocess.run(example, check=True, capture_output=True, text=True).stdout.splitlines()
    theirs = [json.loads(line)["label"] for line in lines[-len(images) :]]
    ours = [prediction["label"] for prediction in otx_opt.predict(flowers, images)]
    agreement = sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(images)
    accuracy = 100 * sum(label == image.parent.name for label, image in zip(theirs, images, strict=True)) / len(images)
    print(f"agreement {agreement:.3f}, accuracy {accuracy:.2f}")
    assert agreement > 0.94
    assert accuracy > flowers.report.optimized.score - 2


def test_imagenet_folders_are_numbered_as_its_lists_are():
    root = DATA / "imagenet-1k"
    listed = ClassificationTask.read_dataset(root).get_subset(otx_opt.Subset.VALIDATION)
    expected = {item.media: item.target for item in listed}
    by_file = ClassificationTask.read_dataset(root / "val", root / "LOC_synset_mapping.txt")
    assert {item.media: item.target for item in by_file} == expected
    assert by_file.label_schema.labels[0].description == "tench, Tinca tinca"

    network = ClassificationTask(otx_opt.TaskEnvironment()).load_network(otx_opt.ModelTemplate("timm:resnet18.a1_in1k"))
    by_model = ClassificationTask.match_labels(
        ClassificationTask.read_dataset(root / "val"), network.label_schema, 1000
    )
    assert {item.media: item.target for item in by_model} == expected
