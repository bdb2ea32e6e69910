"""An ONNX file, images without labels, and any outputs: python -m benchmarks.model_files DATA CASE..."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

import otx_opt
from benchmarks.harness import Bench, Run, arguments, flowers_model, kept, run_job, write_row
from otx_opt.data.loader import ImageLoader
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.generic import GenericTask
from otx_opt_tasks.generic.metrics import CosineSimilarity, sketch

FASTEST = ["--preset", "fastest"]


def write_onnx(data: Path, file: Path) -> list[str]:
    """Returns the flags for its preprocessing, which the file does not state."""
    template = otx_opt.ModelTemplate("timm:resnet18.a1_in1k", data / "flowers-resnet18.safetensors")
    network = ClassificationTask(otx_opt.TaskEnvironment()).load_network(template)
    torch.onnx.export(network.module, (network.example_input(),), file, dynamo=False)
    steps = network.preprocessing
    return [
        "--set",
        f"preprocessing.crop_pct={steps.crop_pct}",
        "--set",
        f"preprocessing.interpolation={steps.interpolation}",
    ]


def row(title: str, run: Run, drop: str, over_peer: float) -> None:
    chosen = f"`{run.report.candidate}`" + ("" if run.report.verdict == "accepted" else " (not met)")
    write_row(
        "model files", [title, drop, f"**{over_peer:.2f}x**", chosen, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"]
    )


def against_nncf(runs: list[Run], bench: Bench, out: Path) -> list[float]:
    steps = otx_opt.Description.read(runs[0].baseline).preprocessing
    peer, _ = kept(out / "nncf-flowers", partial(bench.plain_int8, runs[0].baseline, steps))
    _, (theirs, _), *ours = bench.time([runs[0].baseline, peer, *(run.model for run in runs)])
    return [timing.speedup / theirs.speedup for timing, _ in ours]


def onnx(data: Path, out: Path) -> None:
    flags = [*FASTEST, "--data", data / "flowers", "--time-limit"]
    steps = write_onnx(data, out / "flowers.onnx")
    runs = {
        "in PyTorch, flowers, `fastest`, budget 1, 3m": run_job(
            [*flowers_model(data), *flags, "3m"], out / "from-pytorch"
        ),
        "as ONNX, flowers, `fastest`, budget 1, 3m": run_job(
            ["--model", out / "flowers.onnx", *steps, *flags, "3m"], out / "from-onnx"
        ),
    }
    for (form, run), speed in zip(
        runs.items(), against_nncf([*runs.values()], Bench(data / "flowers"), out), strict=True
    ):
        row(f"ResNet-18 {form}", run, f"{run.report.drop:.1f}", speed)


def unlabelled(data: Path, out: Path) -> None:
    flags = [*flowers_model(data), *FASTEST, "--unlabelled", data / "flowers", "--max-drop", 3, "--time-limit", "5m"]
    run, bench = run_job(flags, out / "unlabelled"), Bench(data / "flowers")
    steps = otx_opt.Description.read(run.baseline).preprocessing
    by_labels = bench.score(run.baseline, steps) - bench.score(run.model, steps)
    drop = f"{run.report.drop:.1f}, and {by_labels:.1f} by the hidden labels"
    row("ResNet-18, flowers without labels, `fastest`, budget 3, 5m", run, drop, *against_nncf([run], bench, out))


def generic(data: Path, out: Path) -> None:
    """The budget is what NNCF's transformer mode loses."""
    name, bench = "hf:facebook/dinov2-small", Bench(data / "flowers")
    network = GenericTask(otx_opt.TaskEnvironment()).load_network(otx_opt.ModelTemplate(name))
    steps, original = network.preprocessing, network.export()
    peer, _ = kept(out / "nncf-dinov2", partial(bench.plain_int8, original, steps, transformer=True))
    inputs = list(ImageLoader().inputs(bench.splits.validation[::3], steps))
    before, after = (
        np.stack([sketch(run(each)) for each in inputs])
        for run in (CompiledModel(graph).outputs for graph in (original, peer))
    )
    their_drop = 100 - CosineSimilarity().score(after, list(before))
    flags = ["--task", "generic", "--model", name, "--data", data / "flowers", *FASTEST, "--time-limit", "6m"]
    run = run_job([*flags, "--max-drop", f"{their_drop:.2f}"], out / "dinov2")
    _, (theirs, _), (ours, _) = bench.time([run.baseline, peer, run.model])
    drop = f"{run.report.drop:.1f}, against NNCF's {their_drop:.1f}"
    row("DINOv2-small as `generic`, flowers, `fastest`, 6m", run, drop, ours.speedup / theirs.speedup)


def main() -> None:
    cases = {each.__name__: each for each in (onnx, unlabelled, generic)}
    given = arguments(cases)
    given.out.mkdir(parents=True, exist_ok=True)
    for case in given.cases:
        cases[case](given.data, given.out)


if __name__ == "__main__":
    main()
