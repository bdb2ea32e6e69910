"""The pruning presets beside plain NNCF: python -m benchmarks.pruning DATA CASE..."""

from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, arguments, flowers_model, kept, run_job, write_row, write_tenfold
from otx_opt import Description

# Title, spec, dataset, and the flags that first fine-tune it there.
MODELS = {
    "resnet18": ("ResNet-18", None, "flowers", []),
    "resnet50": ("ResNet-50", "timm:resnet50.a1_in1k", "imagenet-1k", []),
    "mobilenet": ("MobileNetV3-large", "timm:mobilenetv3_large_100.ra_in1k", "imagenet-1k", []),
    "mobilenet-flowers": (
        "MobileNetV3-large on flowers",
        "timm:mobilenetv3_large_100.ra_in1k",
        "flowers",
        ["--epochs", 3],
    ),
    "deit-flowers": (
        "DeiT-tiny on flowers",
        "timm:deit_tiny_patch16_224.fb_in1k",
        "flowers",
        ["--epochs", 2, "--set", "learning_parameters.mixed_precision=true"],
    ),
}
CASES = {
    "pruning-1": ("resnet18", "nncf_quantization_pruning", 1, "15m"),
    "fastest-1": ("resnet18", "fastest", 1, "15m"),
    "fastest-3": ("resnet18", "fastest", 3, "10m"),
    "resnet50": ("resnet50", "fastest", 1, "7m"),
    "mobilenet-large": ("mobilenet", "fastest", 1, "5m"),
    "mobilenet-flowers": ("mobilenet-flowers", "fastest", 1, "5m"),
    "deit-flowers": ("deit-flowers", "fastest", 1, "5m"),
}


def model_flags(name: str, data: Path, out: Path) -> list[object]:
    _, spec, dataset, training = MODELS[name]
    if training:
        flags = ["--mode", "train", "--model", spec, "--data", data / dataset, *training]
        return ["--model", run_job(flags, out / f"trained-{name}", "run").folder]
    return ["--model", spec] if spec else flowers_model(data)


def memory(data: Path, out: Path) -> None:
    """Pruning at the full input size takes the most. Ten shifted crops of each training flower make the set large."""
    folder = out / "flowers-tenfold-training"
    write_tenfold(data / "flowers/train", folder / "train")
    (folder / "val").symlink_to(data / "flowers/val")
    flags = ["--data", folder, "--preset", "nncf_quantization_pruning", "--time-limit", "15m"]
    run = run_job([*flowers_model(data), *flags], out / "memory")
    counts = run.report.data
    write_row(
        "memory",
        ["pruning, ten times the training images", f"{counts.train + counts.validation:,}", f"{run.peak_gb:.2f} GB"],
    )


def main() -> None:
    given = arguments([*CASES, "memory"])
    for case in given.cases:
        if case == "memory":
            memory(given.data, given.out)
            continue
        name, preset, budget, limit = CASES[case]
        title, _, dataset, _ = MODELS[name]
        folder, model = given.data / dataset, model_flags(name, given.data, given.out)
        flags = ["--data", folder, "--preset", preset, "--max-drop", budget, "--time-limit", limit]
        run = run_job([*model, *flags], given.out / case)
        preprocessing = Description.read(run.baseline).preprocessing
        quantize = partial((bench := Bench(folder)).plain_int8, run.baseline, preprocessing, transformer="deit" in name)
        peer, _ = kept(given.out / f"nncf-{name}", quantize)
        _, (ours, _), (theirs, _) = bench.time([run.baseline, run.model, peer])
        report = run.report
        chosen = f"`{report.candidate}`" + ("" if report.verdict == "accepted" else " (not met)")
        job = f"{title}, `{preset}`, budget {budget}, {limit}"
        cells = [job, f"{report.drop:.1f}", f"{report.expected_drop:.1f}"]
        cells += [f"{ours.speedup:.2f}x", f"{ours.speedup / theirs.speedup:.2f}x", chosen]
        write_row("pruning", [*cells, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"])


if __name__ == "__main__":
    main()
