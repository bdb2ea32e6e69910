"""The default job beside plain NNCF: python -m benchmarks.quantization DATA CASE..."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import (
    Bench,
    arguments,
    flowers_model,
    run_job,
    write_list,
    write_row,
    write_tenfold,
)

# isort: split
import nncf
import numpy as np
import openvino as ov

from otx_opt import Description, Preprocessing
from otx_opt.data.loader import ImageLoader

IMAGENET_MODELS = {
    "resnet18": ("ResNet-18", "timm:resnet18.a1_in1k"),
    "efficientnet": ("EfficientNet-B0", "timm:efficientnet_b0.ra_in1k"),
    "mobilenet-large": ("MobileNetV3-large", "timm:mobilenetv3_large_100.ra_in1k"),
    "mobilenet-small": ("MobileNetV3-small", "timm:mobilenetv3_small_100.lamb_in1k"),
    "resnet50": ("ResNet-50", "timm:resnet50.a1_in1k"),
}
VIT_VALIDATION_IMAGES = 250


def compare(title: str, model: list[object], folder: Path, out: Path, *, accuracy_control: bool = False) -> None:
    run = run_job([*model, "--data", folder, "--max-drop", 1], out)
    report, bench, preprocessing = run.report, Bench(folder), Description.read(run.baseline).preprocessing
    peers = [bench.plain_int8(run.baseline, preprocessing, transformer="ViT" in title)]
    if accuracy_control:
        started = time.monotonic()
        peers.append(with_accuracy_control(run.baseline, bench, preprocessing))
        seconds = time.monotonic() - started
    (baseline, _), (ours, _), *theirs = bench.time([run.baseline, run.model, *peers])
    timings, precisions = zip(*theirs, strict=True)
    drops = [
        report.baseline.score - bench.score(peer, preprocessing, way)
        for peer, way in zip(peers, precisions, strict=True)
    ]

    missed = "" if report.verdict == "accepted" else " (not met)"
    cells = [
        *(title, f"{report.baseline.score:.1f}, {baseline.latency_ms:.1f} ms"),
        f"{drops[0]:.1f}, {timings[0].speedup:.2f}x",
        f"{report.drop:.1f}, {ours.speedup:.2f}x{missed}",
        *(f"{report.expected_drop:.1f}", f"{ours.speedup / timings[0].speedup:.2f}"),
        *(f"`{report.candidate}`", f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"),
    ]
    write_row("quantization", cells)
    if accuracy_control:
        # Its time is that one call, on images already in memory.
        theirs_alone = [f"{drops[1]:.1f}, {timings[1].speedup:.2f}x in {seconds:.0f} s", cells[3], cells[4]]
        speed = f"{ours.speedup / timings[1].speedup:.2f}"
        write_row("quantization", [f"{title}, beside accuracy control", cells[1], *theirs_alone, speed, *cells[6:]])


def with_accuracy_control(graph: ov.Model, bench: Bench, preprocessing: Preprocessing) -> ov.Model:
    items = bench.splits.validation
    pairs = list(zip(ImageLoader().inputs(items, preprocessing), (item.target for item in items), strict=True))

    def accuracy(compiled: ov.CompiledModel, data: list[tuple[np.ndarray, int]]) -> float:
        return float(np.mean([compiled(image)[0].argmax() == target for image, target in data]))

    validation = nncf.Dataset(pairs, lambda pair: pair[0])
    return nncf.quantize_with_accuracy_control(
        graph, bench.calibration(preprocessing), validation, accuracy, max_drop=0.01
    )


def vit(data: Path, out: Path) -> None:
    splits = Bench(data / "imagenet-1k").splits
    write_list(out / "vit-data/train.txt", splits.train)
    write_list(out / "vit-data/val.txt", splits.validation[:VIT_VALIDATION_IMAGES])
    title = f"ViT-B/16, imagenet-1k ({VIT_VALIDATION_IMAGES} images)"
    compare(title, ["--model", "hf:google/vit-base-patch16-224"], out / "vit-data", out / "vit")


def memory(data: Path, out: Path) -> None:
    write_tenfold(data / "flowers", out / "flowers-tenfold")
    for name, folder in (("flowers", data / "flowers"), ("ten times as many", out / "flowers-tenfold")):
        run = run_job([*flowers_model(data), "--data", folder], out / f"memory-{folder.name}")
        counts = run.report.data
        write_row("memory", [name, f"{counts.train + counts.validation:,}", f"{run.peak_gb:.2f} GB"])


def startup(out: Path) -> None:
    def seconds(*flags: object) -> float:
        started = time.monotonic()
        subprocess.run([Path(sys.executable).with_name("otx-opt"), *map(str, flags)], check=True, capture_output=True)
        return time.monotonic() - started

    write_row("commands", ["`otx-opt --help`", f"{statistics.median(seconds('--help') for _ in range(9)):.2f} s"])
    write_row("commands", ["`otx-opt demo`", f"{seconds('demo', '--out', out / 'demo'):.0f} s"])


def main() -> None:
    given = arguments(["flowers", *IMAGENET_MODELS, "vit", "memory", "commands"])
    data, out = given.data, given.out
    for case in given.cases:
        if case == "flowers":
            compare("ResNet-18, flowers", flowers_model(data), data / "flowers", out / case)
        elif case == "vit":
            vit(data, out)
        elif case == "memory":
            memory(data, out)
        elif case == "commands":
            startup(out)
        else:
            title, spec = IMAGENET_MODELS[case]
            control = case == "mobilenet-small"
            compare(
                f"{title}, imagenet-1k", ["--model", spec], data / "imagenet-1k", out / case, accuracy_control=control
            )


if __name__ == "__main__":
    main()
