"""Once the plugin is installed: pytest test_regression.py"""

from typing import ClassVar

import numpy as np
from PIL import Image

from otx_opt.testing import TaskContract


class TestRegression(TaskContract):
    task = "regression"
    model = "timm:ese_vovnet19b_slim"  # it has no pretrained weights, so nothing is downloaded
    options: ClassVar = {"preprocessing.input_size": 48, "learning_parameters.enable_early_stopping": False}
    epochs = 8

    @staticmethod
    def write_data(folder):
        """The value is how red an image is."""
        random, lines = np.random.default_rng(0), ["image,value,split"]
        for number, value in enumerate(random.uniform(0, 100, 120)):
            pixels = random.normal((2.2 * value, 100, 100), 15, (48, 48, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
            lines.append(f"{number}.png,{value:.1f},{'train' if number % 4 else 'val'}")
        (folder / "values.csv").write_text("\n".join(lines))
