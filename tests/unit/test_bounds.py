"""Work and memory stay within stated limits, and what a kill leaves is cleared."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import otx_opt
from otx_opt import InputError, Preprocessing
from otx_opt.files import atomic_path
from tests.support import tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessing.input_size": 4096}, "past the limit of 4,194,304 pixels"),
        ({"preprocessing.crop_pct": 0.001}, "at least 0.1"),
        ({"preprocessing.mean": [123.7, 116.3, 103.5]}, "yours is 0.485, 0.456, 0.406"),
    ],
)
def test_options_past_a_limit_are_refused_before_the_model_loads(data, options, message):
    with pytest.raises(InputError, match=message):
        otx_opt.optimize("python:absent:model", data, options=options)


def test_a_strip_is_cropped_without_being_enlarged_whole(tmp_path):
    strip = np.zeros((1, 60_000), np.uint8)
    strip[0, 29_990:30_010] = 255
    steps = Preprocessing(input_size=(1024, 1024), mean=(0,), std=(1,))  # enlarged, it would take 250 GB
    np.testing.assert_allclose(otx_opt.to_input(Image.fromarray(strip).convert("RGB"), steps), 1, atol=0.01)
    Image.new("1", (2_000_000, 1)).save(tmp_path / "strip.png")
    with pytest.raises(InputError, match="limit for a side is 65,535"):
        otx_opt.open_picture(tmp_path / "strip.png")


def test_a_killed_write_is_cleared_and_a_living_one_is_not(tmp_path):
    code = "import os, sys, pathlib; from otx_opt.files import atomic_path\n"
    tiny.python(code + "with atomic_path(pathlib.Path(sys.argv[1])): os._exit(0)", tmp_path / "a[1]")
    assert len(list(tmp_path.iterdir())) == 1
    with atomic_path(tmp_path / "a[1]") as slow:
        slow.write_text("slow")
        with atomic_path(tmp_path / "a[1]") as quick:
            quick.write_text("quick")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a[1]": "slow"}


def test_a_full_disk_is_called_that(tmp_path):
    wrapper = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        tmp_path,
    ]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a user namespace, to mount a small disk in")
    code = """
import sys, pathlib, torch
from otx_opt.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1], "weights.pth")) as file:
    torch.save(torch.zeros(10**6), file)
"""
    done = subprocess.run([*wrapper, sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert f"The disk that holds {tmp_path} is full" in done.stderr.splitlines()[-1]
