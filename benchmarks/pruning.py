"""The searching presets beside plain NNCF: python -m benchmarks.pruning DATA CASE..."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.harness import Bench, arguments, flowers_model, kept, run_job, write_row, write_tenfold
from otx_opt import Description, ModelTemplate, TaskEnvironment
from otx_opt_tasks.classification import ClassificationTask

# Title, spec, dataset, and the prefix of its head in flowers-heads.safetensors.
MODELS = {
    "resnet18": ("ResNet-18, flowers", None, "flowers", None),
    "resnet50": ("ResNet-50, flowers", "timm:resnet50.a1_in1k", "flowers", "resnet50"),
    "vit": ("ViT-B/16, flowers", "hf:google/vit-base-patch16-224", "flowers", "vit"),
    "resnet18-imagenet": ("ResNet-18, imagenet-1k", "timm:resnet18.a1_in1k", "imagenet-1k", None),
    "resnet50-imagenet": ("ResNet-50, imagenet-1k", "timm:resnet50.a1_in1k", "imagenet-1k", None),
}
CASES = {
    "fastest-1": ("resnet18", "fastest", 1, "8m"),
    "fastest-3": ("resnet18", "fastest", 3, "8m"),
    "fastest-90s": ("resnet18", "fastest", 1, "90s"),
    "no-hub": ("resnet18", "fastest", 1, "2m"),
    "resnet50": ("resnet50", "fastest", 1, "5m"),
    "vit": ("vit", "fastest", 1, "8m"),
    "resnet18-imagenet": ("resnet18-imagenet", "fastest", 1, "3m"),
    "resnet50-imagenet": ("resnet50-imagenet", "fastest", 1, "4m"),
    "pruning-1": ("resnet18", "nncf_quantization_pruning", 1, "15m"),
}


def model_flags(name: str, data: Path, out: Path) -> list[object]:
    _, spec, _, head = MODELS[name]
    if not head:
        return ["--model", spec] if spec else flowers_model(data)
    state = ClassificationTask(TaskEnvironment()).load_network(ModelTemplate(spec)).module.state_dict()
    heads, (*_, weight, bias) = load_file(data / "flowers-heads.safetensors"), state
    out.mkdir(parents=True, exist_ok=True)
    save_file(
        state | {weight: heads[f"{head}.weight"], bias: heads[f"{head}.bias"]}, file := out / f"{name}.safetensors"
    )
    return ["--model", spec, "--weights", file]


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
        flags += ["--set", "recipe.stages.cascade.modifiers.cascade.borrow=false"] * (case == "no-hub")
        run = run_job([*model, *flags], given.out / case)
        preprocessing = Description.read(run.baseline).preprocessing
        quantize = partial((bench := Bench(folder)).plain_int8, run.baseline, preprocessing, transformer=name == "vit")
        peer, _ = kept(given.out / f"nncf-{name}", quantize)
        _, (ours, _), (theirs, _) = bench.time([run.baseline, run.model, peer])
        report = run.report
        chosen = f"`{report.candidate}`" + ("" if report.verdict == "accepted" else " (not met)")
        job = f"{title}, `{preset}`, budget {budget}, {limit}" + ", no hub" * (case == "no-hub")
        cells = [job, f"{report.drop:.1f}", f"{report.expected_drop:.1f}"]
        cells += [f"{ours.speedup:.2f}x", f"**{ours.speedup / theirs.speedup:.2f}x**"]
        paths = ", ".join(f"{each.share:.0%} `{each.stage}` {each.latency_ms:.1f} ms" for each in report.paths)
        cells += [f"{report.speedup:.2f}x", paths or chosen]
        write_row("pruning", [*cells, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"])


if __name__ == "__main__":
    main()
