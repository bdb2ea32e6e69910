"""What a user would do without otx-opt, on the flowers: python -m benchmarks.by_hand DATA CASE..."""

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import TIMING_SECONDS, Bench, arguments, kept, write_row

# isort: split
import numpy as np
import torch
import torch_pruning

from otx_opt import Description, LabelSchemaEntity, ModelTemplate, Network, Preprocessing, TaskEnvironment
from otx_opt.data.loader import View
from otx_opt_tasks.classification import ClassificationTask

SIZES = (192, 160, 128)
# The share of all channels to take, and the minutes to spend.
MAGNITUDE = {"magnitude-15m": (0.25, 15), "magnitude-10m": (0.45, 10)}
FINISHING_SECONDS = 30
BATCH, PEAK_RATE = 16, 1e-3


def pruned_and_tuned(network: Network, bench: Bench, share: float, seconds: float) -> Network:
    module, items, random = copy.deepcopy(network.module), bench.splits.train, np.random.default_rng(0)
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        module, network.example_input(), importance, pruning_ratio=share, round_to=16, ignored_layers=[module.fc]
    ).step()
    module.train().to(memory_format=torch.channels_last)
    optimizer, started, step = torch.optim.AdamW(module.parameters(), fused=True), time.monotonic(), 0
    while (position := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(position / 0.05, (1 + math.cos(math.pi * position)) / 2)
        chosen = random.choice(len(items), BATCH, replace=False).tolist()
        views = [View(items[index], (step, index), smallest_area=0.35, flip=True) for index in chosen]
        images = torch.from_numpy(np.stack([view.render(network.preprocessing) for view in views]))
        outputs = module(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(outputs, torch.tensor([view.item.target for view in views])).backward()
        optimizer.step()
        step += 1
    return network.revised("by-hand", module=module.eval())


def main() -> None:
    given = arguments(["resolution", *MAGNITUDE])
    data: Path = given.data
    template = ModelTemplate("timm:resnet18.a1_in1k", data / "flowers-resnet18.safetensors")
    original, bench = ClassificationTask(TaskEnvironment()).load_network(template), Bench(data / "flowers")
    score = bench.score(original.export(), original.preprocessing)
    plain, _ = kept(given.out / "nncf-resnet18", lambda: bench.plain_int8(original.export(), original.preprocessing))
    Description("classification", LabelSchemaEntity([]), original.preprocessing).write(plain, {})

    def compare(title: str, name: str, make: Callable[[], Network], preprocessing: Preprocessing) -> None:
        graph, seconds = kept(given.out / name, lambda: bench.plain_int8(make().export(), preprocessing))
        drop = score - bench.score(graph, preprocessing)
        _, (timing, _) = bench.time([plain, graph], TIMING_SECONDS / 2)
        write_row("by hand", [title, f"{drop:.1f}", f"{timing.speedup:.2f}x", f"{seconds:.0f} s"])

    for case in given.cases:
        if case == "resolution":
            for side in SIZES:
                small = original.preprocessing.model_copy(update={"input_size": (side, side)})
                resize = partial(original.revised, "small", preprocessing=small)
                compare(f"NNCF at {side} pixels", f"size{side}", resize, small)
        else:
            share, minutes = MAGNITUDE[case]
            tune = partial(pruned_and_tuned, original, bench, share, 60 * minutes - FINISHING_SECONDS)
            compare(f"{share:.0%} of channels by magnitude, fine-tuning, NNCF", case, tune, original.preprocessing)


if __name__ == "__main__":
    main()
