"""Drives Ultralytics as its users do. It runs in an environment of its own, and prints its result as JSON.

python ultralytics_peer.py checkpoint IR_FOLDER IMAGES OUT.pt | train START.pt DATA.yaml OUT.pt
                           | int8 MODEL.pt DATA.yaml | score MODEL DATA.yaml
"""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import openvino as ov
import torch
import yaml
from PIL import Image
from ultralytics import YOLO
from ultralytics.nn import tasks

KINDS = {"detect": tasks.DetectionModel, "segment": tasks.SegmentationModel, "pose": tasks.PoseModel}


def constant_behind(value: ov.Output) -> torch.Tensor:
    while value.node.get_type_name() != "Constant":
        value = value.node.input_value(0)
    return torch.from_numpy(value.node.data.astype(np.float32))


@torch.no_grad()
def checkpoint(folder: str, images: str, out: str) -> str:
    """Ultralytics exports only from a checkpoint, so this puts an IR's weights back into one."""
    (file,), metadata = Path(folder).glob("*.xml"), yaml.safe_load(Path(folder, "metadata.yaml").read_text())
    model = KINDS[metadata["task"]](f"{file.stem}.yaml", nc=len(metadata["names"]), verbose=False).eval()
    model.names, model.task, model.args = metadata["names"], metadata["task"], {"imgsz": 640}
    for node in ov.Core().read_model(file).get_ordered_ops():
        name = node.get_friendly_name().partition("/")[0].removeprefix("__module.")
        if "Convolution" not in node.get_type_name() or "dfl" in name:
            continue
        layer, (adder,) = model.get_submodule(name), node.output(0).get_target_inputs()
        layer.weight.copy_(constant_behind(node.input_value(1)).view_as(layer.weight))
        owner = layer if layer.bias is not None else model.get_submodule(name.removesuffix("conv") + "bn")
        owner.bias.copy_(constant_behind(adder.get_node().input_value(1)).flatten())

    def take_statistics(norm: torch.nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        """The norm then only adds its bias, and goes on doing so when training begins."""
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + 1e-3)
        norm.weight.copy_((norm.running_var + norm.eps).sqrt())
        norm.bias += norm.running_mean

    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    watchers = [norm.register_forward_pre_hook(take_statistics) for norm in norms]
    photos = [Image.open(path).convert("RGB").resize((416, 416)) for path in sorted(Path(images).iterdir())[:24]]
    model(torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255)
    for watcher in watchers:
        watcher.remove()
    torch.save({"model": model, "train_args": {"task": model.task, "imgsz": 640}}, out)
    return out


def train(start: str, data: str, out: str) -> str:
    model, plain = YOLO(start), {"workers": 0, "plots": False, "val": False, "amp": False}
    model.train(data=data, epochs=20, batch=8, nbs=16, close_mosaic=5, project=Path(out).parent / "runs", **plain)
    return shutil.copyfile(model.trainer.last, out)


def int8(model: str, data: str) -> dict[str, object]:
    started = time.monotonic()
    folder = YOLO(model).export(format="openvino", int8=True, data=data)
    return {"folder": str(folder), "seconds": time.monotonic() - started}


def score(model: str, data: str) -> float:
    """Of masks if it has them, which `save_json` has compared at the image's own size."""
    found = YOLO(model).val(
        data=data, batch=1, plots=False, save_json="seg" in model, project=Path(data).parent / "runs"
    )
    return 100 * float(getattr(found, "seg", found.box).map)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    print(json.dumps({each.__name__: each for each in (checkpoint, train, int8, score)}[command](*arguments)))
