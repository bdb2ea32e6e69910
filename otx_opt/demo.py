"""The demo's data and model. The digits ship with scikit-learn (Alpaydin and Kaynak, UCI, CC BY 4.0)."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torchvision.models.resnet import BasicBlock

MODEL = "python:otx_opt.demo:small_resnet"
OPTIONS = {
    "preprocessing": {"input_size": 32, "crop_pct": 1, "mean": 0.3, "std": 0.35},
    "learning_parameters": {"batch_size": 32},
}


def write_images(folder: Path) -> None:
    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if index % 3 else "val") / str(digit) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(path)


def small_resnet() -> nn.Module:
    def halving(inputs: int, outputs: int) -> BasicBlock:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), nn.BatchNorm2d(outputs))
        return BasicBlock(inputs, outputs, stride=2, downsample=shortcut)

    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        halving(32, 64),
        BasicBlock(64, 64),
        halving(64, 128),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
