"""The pruning presets beside plain NNCF: python -m benchmarks.pruning DATA CASE..."""

from functools import partial
from pathlib import Path

from benchmarks.harness import TIMING_SECONDS, Bench, arguments, flowers_model, kept, run_job, write_row, write_tenfold
from otx_opt import Description
from otx_opt.deploy.timing import time_interleaved

CASES = {
    "pruning-1": (None, "nncf_quantization_pruning", 1, "15m"),
    "fastest-1": (None, "fastest", 1, "15m"),
    "fastest-3": (None, "fastest", 3, "10m"),
    "resnet50": (("ResNet-50", "timm:resnet50.a1_in1k"), "fastest", 1, "7m"),
    "mobilenet-large": (("MobileNetV3-large", "timm:mobilenetv3_large_100.ra_in1k"), "fastest", 1, "5m"),
}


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
        hub_model, preset, budget, limit = CASES[case]
        folder = given.data / ("imagenet-1k" if hub_model else "flowers")
        model = ["--model", hub_model[1]] if hub_model else flowers_model(given.data)
        flags = ["--data", folder, "--preset", preset, "--max-drop", budget, "--time-limit", limit]
        run = run_job([*model, *flags], given.out / case)
        preprocessing = Description.read(run.baseline).preprocessing
        quantize = partial(Bench(folder).plain_int8, run.baseline, preprocessing)
        peer, _ = kept(given.out / f"nncf-{case if hub_model else 'flowers'}", quantize)
        _, ours, theirs = time_interleaved([run.baseline, run.model, peer], TIMING_SECONDS)
        report = run.report
        chosen = f"`{report.candidate}`" + ("" if report.verdict == "accepted" else " (not met)")
        job = f"{hub_model[0] if hub_model else 'ResNet-18'}, `{preset}`, budget {budget}, {limit}"
        cells = [job, f"{report.drop:.1f}", f"{report.expected_drop:.1f}"]
        cells += [f"{ours.speedup:.2f}x", f"{ours.speedup / theirs.speedup:.2f}x", chosen]
        write_row("pruning", [*cells, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"])


if __name__ == "__main__":
    main()
