"""mm: models, on the real mmpretrain."""

import numpy as np
import pytest
import torch
from PIL import Image

import otx_opt
from otx_opt import InputError
from otx_opt.cli.settings import job_arguments
from otx_opt.data.images import open_picture
from otx_opt.data.transform import normalize, to_pixels
from otx_opt_tasks.classification.models.open_mmlab import build_from_config
from tests.support import tiny
from tests.support.tiny import load

pytest.importorskip("cv2", reason="mmcv needs libGL", exc_type=ImportError)

CONFIG = """
model = dict(
    type="ImageClassifier",
    backbone=dict(type="ResNet_CIFAR", depth=18, stem_channels=16, base_channels=16, out_indices=(3,)),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(type="LinearClsHead", num_classes=3, in_channels=128),
)
data_preprocessor = dict(mean=[120, 110, 100], std=[60, 50, 40], to_rgb={to_rgb})
test_pipeline = [dict(type="LoadImageFromFile"), {steps}, dict(type="PackInputs")]
test_dataloader = dict(dataset=dict(type="CustomDataset", pipeline=test_pipeline))
"""
USUAL = 'dict(type="ResizeEdge", scale=37), dict(type="CenterCrop", crop_size=32)'


def write_config(folder, steps=USUAL, to_rgb=True):
    (folder / "config.py").write_text(CONFIG.format(steps=steps, to_rgb=to_rgb))
    return folder / "config.py"


@pytest.mark.parametrize(
    ("steps", "to_rgb"),
    [
        (USUAL, True),
        ('dict(type="Resize", scale=(40, 24))', False),
        (USUAL.replace("scale=37", 'scale=37, backend="pillow", interpolation="bicubic"'), True),
    ],
)
def test_outputs_are_those_of_mmpretrains_own_inference(tmp_path, steps, to_rgb):
    from mmengine import MessageHub
    from mmpretrain import ImageClassificationInferencer

    torch.manual_seed(0)
    config, image = write_config(tmp_path, steps, to_rgb), tmp_path / "a.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 131, 3), np.uint8)).save(image)
    theirs = ImageClassificationInferencer(str(config), pretrained=False, device="cpu")
    seen = []
    theirs.model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    scores = theirs(str(image))[0]["pred_scores"]
    # As its training loop saves them, with logs that are objects.
    logs = MessageHub("test")
    logs.update_scalar("train/loss", 0.5)
    torch.save({"state_dict": theirs.model.state_dict(), "message_hub": logs.state_dict()}, tmp_path / "epoch_1.pth")

    network = load(f"mm:{config}", tmp_path / "epoch_1.pth")
    batch = normalize(to_pixels(open_picture(image), network.preprocessing), network.preprocessing)[None]
    np.testing.assert_allclose(batch, seen[0], atol=1.1 / 40)  # one grey level
    np.testing.assert_allclose(torch.tensor(network.run(batch)).softmax(1)[0], scores, atol=2e-3)


def test_a_config_is_trained_and_optimized_but_never_run_unasked(tmp_path, data):
    spec = f"mm:{write_config(tmp_path)}"
    trained = otx_opt.train(
        spec, data, epochs=3, options={"learning_parameters.learning_rate": 2e-3}, out=tmp_path / "a"
    )
    assert otx_opt.optimize(spec, data, weights=trained, max_drop=10).report.optimized.score > 80
    with pytest.raises(InputError, match="never runs by itself"):
        otx_opt.load_module(trained)
    with pytest.raises(InputError, match="names code to run"):
        job_arguments({"model": None}, tmp_path / "a/config.yaml", [])


def test_what_cannot_be_reproduced_is_refused(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pth")
    config = write_config(tmp_path, 'dict(type="ColorJitter")')
    with pytest.raises(InputError, match="cannot be reproduced: ColorJitter"):
        load(f"mm:{config}", tmp_path / "w.pth")
    (tmp_path / "seg.py").write_text("model = dict(type='EncoderDecoder')")
    with pytest.raises(InputError, match="mmsegmentation need mmcv's compiled operators"):
        load(f"mm:{tmp_path / 'seg.py'}", tmp_path / "w.pth")


def test_the_clash_with_pycocotools_is_explained(tmp_path):
    # mmpretrain only asks whether the package is installed.
    (tmp_path / "pycocotools.py").touch()
    (tmp_path / "pycocotools-2.0.dist-info").mkdir()
    (tmp_path / "pycocotools-2.0.dist-info/METADATA").write_text("Name: pycocotools\nVersion: 2.0\n")
    flags = ["--model", f"mm:{write_config(tmp_path)}", "--data", tiny.write_dataset(tmp_path / "data", {"train": 2})]
    done = tiny.cli("run", "--mode", "train", *flags, "--out", tmp_path / "out", PYTHONPATH=str(tmp_path))
    assert done.returncode == 2
    assert "Uninstall pycocotools" in done.stderr


def test_a_config_builds_on_one_of_mmpretrains_own(tmp_path):
    (tmp_path / "own.py").write_text('_base_ = "mmpretrain::resnet/resnet18_8xb32_in1k.py"')
    assert build_from_config(str(tmp_path / "own.py")).output_shape() == (1, 1000)
