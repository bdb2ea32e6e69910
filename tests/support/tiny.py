"""Tiny real models and data."""

import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import otx_opt
from otx_opt.entities.schema import merged
from otx_opt_tasks.classification import ClassificationTask

ROOT = Path(__file__).parents[2]
CLASSES = ["blue sky", "green", "красный"]
COLORS = [(60, 90, 200), (70, 180, 80), (200, 70, 60)]
SPEC = "python:tests.support.tiny:convnet"
OPTIONS = {"preprocessing.input_size": 32, "preprocessing.mean": 0.5, "preprocessing.std": 0.25}
PREPROCESSING = otx_opt.Preprocessing(input_size=(32, 32), mean=(0.5,) * 3, std=(0.25,) * 3)


def unit(inputs, outputs, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = unit(width, width)
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))

    def forward(self, inputs):
        return torch.relu(inputs + self.second(self.first(inputs)))


def convnet(classes=3):
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(unit(3, 64, 2), Residual(64), Residual(64), unit(64, 96, 2), *pooling, nn.Linear(96, classes))


def smooth_convnet():
    """For runs that sum in different orders: at the kink of a ReLU, rounding switches a gradient on or off."""
    units = unit(3, 64, 2, activation=nn.SiLU), unit(64, 64, activation=nn.SiLU), unit(64, 96, 2, activation=nn.SiLU)
    return nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, len(CLASSES)))


def picture(index, random, spread=25):
    color = np.array(COLORS[index]) + random.normal(0, spread, 3)
    return Image.fromarray((color + random.normal(0, 30, (40, 48, 3))).clip(0, 255).astype(np.uint8))


def write_dataset(folder, counts, seed=0):
    random = np.random.default_rng(seed)
    for split, count in counts.items():
        for index, name in enumerate(CLASSES):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                picture(index, random).save(folder / split / name / f"{number}.png")
    return folder


def command(*arguments):
    return [sys.executable, "-m", "otx_opt.cli", *map(str, arguments)]


def cli(*arguments, **environment):
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)


def python(code, *arguments):
    """Runs code in a new process, and returns what it printed."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def set_flags(options=OPTIONS):
    return [part for key, value in options.items() for part in ("--set", f"{key}={value}")]


def compression_config(**quantization):
    """In OTX's format."""
    algorithm = {"algorithm": "quantization", "preset": "mixed", "initializer": {"range": {"num_init_samples": 48}}}
    params = {"pruning_flops_target": 0.2, "schedule": "baseline", "filter_importance": "geometric_median"}
    adaptive = {"initial_training_phase_epochs": 1, "patience_epochs": 1, "initial_compression_rate_step": 0.2}
    return {
        "base": {"find_unused_parameters": True, "nncf_config": {"compression": [], "log_dir": "logs"}},
        "nncf_quantization": {
            "optimizer": {"lr": 2e-5},
            "nncf_config": {
                "compression": [algorithm | quantization],
                "accuracy_aware_training": {"mode": "early_exit", "params": {"maximal_total_epochs": 2}},
            },
        },
        "nncf_quantization_pruning": {
            "nncf_config": {
                "compression": [{"algorithm": "filter_pruning", "params": params}, algorithm | quantization],
                "accuracy_aware_training": {"mode": "adaptive_compression_level", "params": adaptive},
            }
        },
        "order_of_parts": ["nncf_quantization", "nncf_quantization_pruning"],
    }


def stored_weights(entity):
    return torch.load(io.BytesIO(entity.get_data("weights.pth")))["model"]["state_dict"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def by_its_own_script(folder, images):
    """In a process that cannot import otx-opt."""
    code = "import runpy, sys; sys.modules['otx_opt'] = None; del sys.argv[0]; "
    code += "runpy.run_path(sys.argv[0], None, '__main__')"
    return [json.loads(line) for line in python(code, folder / "predict.py", *images).splitlines()]


def make_task(model, folder=None, kind=ClassificationTask, **options):
    hyperparameters = otx_opt.Hyperparameters.parse(merged({}, OPTIONS | options))
    return kind(otx_opt.TaskEnvironment(otx_opt.ModelTemplate(model), None, hyperparameters), folder)


def load(model, weights=None):
    return ClassificationTask(otx_opt.TaskEnvironment()).load_network(otx_opt.ModelTemplate(model, weights))
