"""Other systems' files on real models, and what the runner costs: python -m benchmarks.recipes DATA CASE..."""

import copy
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.harness import Bench, arguments, flowers_model, run_job, write_list, write_row

# isort: split
import numpy as np
import torch

import otx_opt
from otx_opt.runner.runner import Runner
from otx_opt.runtimes.openvino import layer_name

BEANS_ARGS = "stabilization_epochs=2,pruning_epochs=2,finetuning_epochs=2,init_lr=0.0005,final_lr=0.0001"
STEPS = 24
MASKS = """\
- !EpochRangeModifier {start_epoch: 0, end_epoch: 9}
- !GMPruningModifier
  {params: __ALL_PRUNABLE__, init_sparsity: 0.8, final_sparsity: 0.9, start_epoch: 0, end_epoch: 9, update_frequency: 1}
"""
PASSES = """\
[passes.conv_bn_fusion]
[passes.prune.weight]
sparsity = 0.2
scope = "global"
method = "l1-norm"
[passes.prune.activation]
sparsity = 0.1
method = "l1-norm"
[passes.quantize.default.config]
name = "minifloat_ieee"
weight_width = 8
weight_exponent_width = 4
data_in_width = 12
data_in_exponent_width = 4
[passes.report_graph]
"""


def part_of(data: Path, name: str, folder: Path, train: int, validation: int) -> Path:
    splits = Bench(data / name).splits
    write_list(folder / "train.txt", splits.train[:train])
    write_list(folder / "val.txt", splits.validation[:: len(splits.validation) // validation])
    return folder


def beans(data: Path, out: Path) -> None:
    recipe = data / "peer-configs/sparseml/resnet50-beans-pruning-recipe.yaml"
    # In class folders, since the numbers of a list would be taken for ImageNet's classes.
    splits, part = Bench(data / "flowers").splits, out / "part"
    for item in [*splits.train[:320], *splits.validation[::2]]:
        file = part / item.media.relative_to(data / "flowers")
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(item.media, file)
    flags = ["--model", "timm:resnet50.a1_in1k", "--data", part, "--recipe", recipe, "--recipe-args", BEANS_ARGS]
    flags += ["--set", "preprocessing.input_size=128", "--max-drop", 100]
    run = run_job(flags, out / "beans")
    named = otx_opt.Recipe.load(recipe).modifiers("pruning")[0].params
    weights = [
        node.input_value(1).node.data
        for node in run.model.get_ops()
        if node.get_type_name() == "Convolution"
        if any(re.match(each.removeprefix("re:"), f"{layer_name([node.get_friendly_name()])}.weight") for each in named)
    ]
    zeros = sum(int((each == 0).sum()) for each in weights) / sum(each.size for each in weights)
    outcome = f"{zeros:.1%} zeros in the IR's {len(weights)} named tensors; {scores_of(run.report)}"
    write_row("recipes", ["SparseML's ResNet-50 beans recipe", outcome, f"{run.seconds:.0f} s"])


def compression_config(data: Path, out: Path) -> None:
    flags = ["--model", "timm:mobilenetv3_small_100.lamb_in1k", "--data", data / "imagenet-1k", "--time-limit", "4m"]
    flags += ["--recipe", data / "peer-configs/otx/cls_mobilenet_v3_small.compression_config.json"]
    for part, pruning in (("nncf_quantization", False), ("nncf_quantization_pruning", True)):
        run = run_job([*flags, "--set", f"nncf_optimization.enable_pruning={pruning}"], out / part)
        outcome = f"`{run.report.verdict}` with `{run.report.candidate}`; {scores_of(run.report)}"
        write_row("recipes", [f"OTX's MobileNetV3-small config, `{part}`", outcome, f"{run.seconds:.0f} s"])


def scores_of(report: otx_opt.Report) -> str:
    return f"{report.baseline.score:.1f} to {report.optimized.score:.1f}, {report.speedup:.2f}x"


def runner(data: Path, _: Path) -> None:
    """Each of the runner's steps is followed by a bare one on the same images, so that both meet the same machine."""
    ratios = []

    class Bare(otx_opt.Hook):
        def on_ready(self, runner: Runner) -> None:
            self.module, self.views = copy.deepcopy(runner.module).train(), runner.views(0)
            self.optimizer = torch.optim.AdamW(self.module.parameters(), lr=1e-4, fused=True)
            self.resumed = time.perf_counter()

        def after_step(self, runner: Runner) -> None:
            started, views = time.perf_counter(), next(self.views)
            images = torch.from_numpy(np.stack([view.render(runner.job.network.preprocessing) for view in views]))
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                self.module(images), torch.tensor([v.item.target for v in views])
            ).backward()
            self.optimizer.step()
            ours, self.resumed = started - self.resumed, time.perf_counter()
            ratios.append(ours / (self.resumed - started))
            if runner.step == STEPS:
                raise otx_opt.JobCancelled

    original = Runner.run

    def with_bare_steps(self: Runner) -> None:
        self.hooks = [*self.hooks, Bare()]
        original(self)

    Runner.run = with_bare_steps
    _, model, _, weights = flowers_model(data)
    for title, recipe in (("Dense", MASKS.partition("- !GM")[0]), ("With masks on every weight", MASKS)):
        try:
            otx_opt.train(
                model, data / "flowers", weights=weights, recipe=recipe, options={"preprocessing.input_size": 128}
            )
        except otx_opt.JobCancelled:
            write_row("runner", [title, f"{median(ratios[2:]) - 1:+.1%}"])
            ratios.clear()


def passes(data: Path, out: Path) -> None:
    steps: list[tuple[str, float]] = []
    parameters = otx_opt.OptimizationParameters(update_step=lambda name, *_: steps.append((name, time.monotonic())))
    folder = part_of(data, "imagenet-1k", out / "imagenet-part", 100, 50)
    otx_opt.transform("timm:resnet50.a1_in1k", folder, PASSES, parameters=parameters)
    seconds = dict(steps)["Exporting to OpenVINO"] - dict(steps)["Running the pass conv_bn_fusion"]
    write_row("passes", ["Fuse, prune, quantize and report on ResNet-50", f"{seconds:.0f} s"])


def profiling(data: Path, out: Path) -> None:
    statistics = "".join(
        f"[passes.profile_statistics.activation_statistics.{kind}]\n" for kind in ("range_quantile", "abs_mean")
    )
    folder, peaks = part_of(data, "flowers", out / "profiled-part", 640, 50), {}
    for count in (40, 640):
        config = out / f"profile-{count}.toml"
        config.write_text(
            f'[passes.profile_statistics]\ntarget_activation_nodes = ["relu"]\nnum_samples = {count}\n{statistics}'
        )
        run = run_job(
            [*flowers_model(data), "--data", folder, "--config", config], out / f"profile-{count}", "transform"
        )
        peaks[count] = f"{run.peak_gb:.2f} GB"
    write_row("passes", ["Peak memory, profiling ResNet-18 on 40 and 640 images", ", ".join(peaks.values())])


CASES: dict[str, Callable[[Path, Path], None]] = {
    "beans": beans,
    "compression-config": compression_config,
    "runner": runner,
    "passes": passes,
    "profiling": profiling,
}

if __name__ == "__main__":
    given = arguments(CASES)
    given.out.mkdir(parents=True, exist_ok=True)
    for case in given.cases:
        CASES[case](given.data, given.out)
