"""Detection and segmentation beside plain NNCF: python -m benchmarks.dense_tasks DATA CASE..."""

import json
from functools import partial
from pathlib import Path

import otx_opt
from benchmarks.harness import Bench, Run, arguments, kept, remembered, run_job, write_row
from otx_opt import Description

TRAINING = ["learning_parameters.batch_size=8", "learning_parameters.horizontal_flip=true"]
TRAINING += ["learning_parameters.enable_early_stopping=false", "preprocessing.input_size=256x320"]
# Title, task, model, and epochs to train it for.
MODELS = {
    "coco": ("DETR-ResNet-50, COCO", "detection", "hf:facebook/detr-resnet-50", 0),
    "bccd": ("FCOS-ResNet-18, BCCD", "detection", "timm:resnet18.a1_in1k", 10),
    "camvid": ("FPN-ResNet-18, CamVid", "segmentation", "smp:FPN:tu-resnet18.a1_in1k", 10),
}
JOBS = {"int8": ("nncf_quantization", "20m"), "fastest": ("fastest", "10m")}


def trained(name: str, data: Path, out: Path) -> Run:
    title, task, model, epochs = MODELS[name]
    flags = ["--mode", "train", "--task", task, "--model", model, "--data", data / name, "--epochs", epochs]
    run = run_job([*flags, *(part for each in TRAINING for part in ("--set", each))], out / name, "run")
    scores = json.loads((run.folder / "training.json").read_text())
    at_50 = otx_opt.evaluate(run.folder, data / name, metric="mAP50")["score"] if task == "detection" else None
    write_row(
        "training", [title, f"{scores['metric']} {scores['score']:.1f}" + (f", mAP50 {at_50:.1f}" if at_50 else "")]
    )
    return run


def main() -> None:
    given = arguments([*MODELS, *(f"{name}-{job}" for name in MODELS for job in JOBS)])
    for case in given.cases:
        name, _, job = case.partition("-")
        title, task, model, epochs = MODELS[name]
        if epochs:
            flags = ["--model", trained(name, given.data, given.out).folder]
        else:
            flags = ["--task", task, "--model", model, "--set", "preprocessing.input_size=480x640"]
        if not job:
            continue
        preset, limit = JOBS[job]
        run = run_job(
            [*flags, "--data", given.data / name, "--preset", preset, "--time-limit", limit], given.out / case
        )

        bench, report = Bench(given.data / name, task), run.report
        # The whole shipped graph, as a user who had exported it would quantize it.
        preprocessing = Description.read(run.baseline).preprocessing
        quantize = partial(bench.plain_int8, run.baseline, preprocessing, transformer=not epochs)
        peer, _ = kept(given.out / f"nncf-{name}", quantize)
        _, (ours, _), (theirs, precision) = bench.time([run.baseline, run.model, peer])
        peer_drop = report.baseline.score - remembered(
            given.out / f"nncf-{name}/score.json", partial(bench.score, peer, None, precision)
        )
        chosen = f"`{report.candidate}`" + ("" if report.verdict == "accepted" else " (not met)")
        cells = [f"{report.baseline.score:.1f}", f"{peer_drop:.1f}, {theirs.speedup:.2f}x"]
        cells += [f"{report.drop:.1f}, {ours.speedup:.2f}x", f"{report.expected_drop:.1f}"]
        cells += [f"{ours.speedup / theirs.speedup:.2f}", chosen, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"]
        write_row("dense tasks", [f"{title}, `{preset}`", *cells])


if __name__ == "__main__":
    main()
