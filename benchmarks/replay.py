"""How often the search keeps its budget on unseen images: python -m benchmarks.replay DATA CASE... --out FOLDER

A model's candidates are recorded once, with their outputs on a large pool of images. Hundreds of jobs are then
replayed on random validation sets from that pool, by the search's own rules, and the rest of the pool shows what
each really lost. With the same --out, a changed constant is tried without recording again. The case `real`
runs whole jobs in the same way.
"""

import itertools
import json
import multiprocessing
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import arguments, remembered, run_job, write_row

# isort: split
import numpy as np
import openvino as ov
from threadpoolctl import threadpool_limits

import otx_opt
from otx_opt import Hyperparameters, ModelEntity, ModelTemplate, OptimizationType, Subset, TaskEnvironment, demo
from otx_opt.data.loader import ImageLoader
from otx_opt.data.splits import shuffled
from otx_opt.entities.report import Borrowed, Candidate, CascadePath, Details, SearchStep
from otx_opt.files import write_with_parents
from otx_opt.gate.baseline import outputs_of
from otx_opt.gate.gate import Origin
from otx_opt.gate.goal import Goal
from otx_opt.gate.scoring import Reference, Scoring
from otx_opt.gate.standings import Standings
from otx_opt.job.workspace import BASELINE
from otx_opt.modifiers.cascade.borrowing import Borrower, small_backbones
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.quantization import Quantize
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.search.budgeted import Search
from otx_opt.search.cascade_planner import CascadePlanner, cascade_outputs
from otx_opt.search.first_stages import Borrowing, FirstStages
from otx_opt.search.forecast import Point
from otx_opt.search.options import PruningSearch
from otx_opt.search.strategy import Step, Strategy
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.classification.accuracy import Accuracy
from otx_opt_tasks.classification.cascading import OneLabel

CASCADING = OneLabel()
SCORING = Scoring(ClassificationTask, otx_opt.LabelSchemaEntity([]), Hyperparameters().job, Accuracy())
JOBS = 200
SECONDS = 900
POOL_IMAGES = 6000
REAL_JOBS, REAL_IMAGES, REAL_LIMIT = 12, 500, "60s"


class Case(NamedTuple):
    title: str
    training: list[object]
    """The flags that train its model."""
    sizes: int
    levels: int
    """How many of each to record."""
    share_of_levels: float
    validation_images: tuple[int, ...]


def on_cifar(model: str, side: int, epochs: int) -> list[object]:
    learning = {"mixed_precision": "true", "learning_rate": 1e-3, "horizontal_flip": "true"}
    settings = {"preprocessing.input_size": side, "preprocessing.crop_pct": 1}
    settings |= {f"learning_parameters.{key}": value for key, value in learning.items()}
    return ["--model", model, "--epochs", epochs, *(f"--set={key}={value}" for key, value in settings.items())]


ON_DIGITS = ["--model", demo.MODEL, *(f"--set=preprocessing.{k}={v}" for k, v in demo.OPTIONS["preprocessing"].items())]
CASES = {
    "digits": Case("Small ResNet, digits", ON_DIGITS, 5, 12, 0.6, (30, 100)),
    "cifar": Case("ResNet-18, CIFAR-10", on_cifar("timm:resnet18.a1_in1k", 64, 5), 3, 10, 0.4, (100, 500, 1000)),
    "cifar-resnet50": Case("ResNet-50, CIFAR-10", on_cifar("timm:resnet50.a1_in1k", 96, 2), 3, 1, 0, (100, 500, 1000)),
}


def trained_with_pool(case: str, data: Path, out: Path) -> tuple[str | None, ModelEntity, otx_opt.DatasetEntity]:
    """The model's spec if it is code, its entity, and a dataset whose test split is the pool."""
    folder, spec = out / f"{case.partition('-')[0]}-images", demo.MODEL if case == "digits" else None
    if case == "digits":
        demo.write_images(folder)
    elif not folder.exists():
        with zipfile.ZipFile(data / "cifar-10.zip") as archive:
            for name in archive.namelist():
                if not name.endswith("/") and (parts := Path(name).parts[-3:])[0] in ("train", "pool"):
                    write_with_parents(
                        folder.joinpath(parts[0].replace("pool", "test"), *parts[1:]), archive.read(name)
                    )
    flags = ["--mode", "train", "--data", folder, *CASES[case].training]
    entity = ModelEntity.load(run_job(flags, out / f"{case}-model", "run").folder)
    dataset = ClassificationTask.read_dataset(folder)
    items = [replace(item, subset=Subset.TESTING) if item.subset == Subset.VALIDATION else item for item in dataset]
    return spec, entity, replace(dataset, items=items)


def record(case: str, data: Path, out: Path) -> None:
    spec, entity, dataset = trained_with_pool(case, data, out)
    wanted = CASES[case]

    class Recorded(Exception):
        pass

    class Recorder(ClassificationTask):
        def _optimize(self, job: otx_opt.Job) -> None:
            Quantize().apply(job)
            search = Search(job, PruningSearch(remove_blocks=True))
            sizes = [job.network.working_size, *search.shrinker.smaller_sizes()][: wanted.sizes]
            plans = search.plans() if wanted.levels > 1 else [Plan()]
            levels = np.linspace(0, wanted.share_of_levels * len(plans), wanted.levels).round().astype(int).tolist()
            found = {f"{sizes[0][0]}-0": job.gate.standings["int8"]}
            for size in sizes:
                for place, level in list(enumerate(levels))[size == sizes[0] :]:
                    step = Step(f"{size[0]}-{level}", None, size, SearchStep(level=level))
                    found[f"{size[0]}-{place}"] = search.take(step)
            borrower = Borrower(job, CASCADING)
            for backbone in small_backbones(job, CASCADING):
                for name, side in ((Borrowing(backbone, side).name, side) for side in backbone.sides):
                    origin = Origin(name, details=Details(borrowed=Borrowed(model=backbone.spec)))
                    found[name] = job.gate.judge(origin, partial(borrower.fitted, backbone, name, side))
            pool = shuffled(job.data.splits.test)[:POOL_IMAGES]
            names = {key: each.name for key, each in found.items()} | {"baseline": BASELINE}
            arrays = {key: outputs_of(job, name, pool, f"Recording {name}") for key, name in names.items()}
            np.savez(out / f"{case}.npz", targets=[item.target for item in pool], **arrays)
            facts = {
                "sizes": sizes,
                "plans": [{"speedup": plans[level].speedup, "harm": float(plans[level].harm)} for level in levels],
                "judging_seconds": job.control.judging_seconds,
                "candidates": {key: each.model_dump() for key, each in found.items()},
            }
            (out / f"{case}.json").write_text(json.dumps(facts))
            raise Recorded

    task = Recorder(TaskEnvironment(ModelTemplate(spec), entity, Hyperparameters.parse({"job": {"time_limit": "3h"}})))
    with suppress(Recorded):
        task.optimize(OptimizationType.POT, dataset, ModelEntity())


@dataclass
class Recording:
    sizes: list[tuple[int, int]]
    plans: list[Plan]
    judging_seconds: float
    candidates: dict[str, Candidate]
    """By the side that it works at and its place in `plans`, such as 48-2. A borrowed one is under its name."""
    outputs: dict[str, np.ndarray]

    @classmethod
    def read(cls, case: str, out: Path) -> "Recording":
        facts = json.loads((out / f"{case}.json").read_text())
        candidates = {key: Candidate(**each) for key, each in facts["candidates"].items()}
        sizes, plans = [(rows, columns) for rows, columns in facts["sizes"]], [Plan(**each) for each in facts["plans"]]
        return cls(sizes, plans, facts["judging_seconds"], candidates, dict(np.load(out / f"{case}.npz")))


class ReplayedJob:
    """`fastest` without training. A cascade has the time that the planner expects of it."""

    def __init__(self, recording: Recording, images: int, budget: float, seed: int) -> None:
        self.recording, self.outputs, self.spent = recording, dict[str, np.ndarray](), 0.0
        self.shown, self.hidden = np.split(
            np.random.default_rng(seed).permutation(len(recording.outputs["targets"])), [images]
        )
        self.validation, self.standings = self.reference(self.shown), Standings(Goal(budget), images=images)
        self.planner = CascadePlanner(
            self.standings, self.validation, CASCADING, lambda name: {"f32": self.outputs[name][self.shown]}
        )

    def run(self) -> tuple[float, float, bool]:
        """The speed over plain INT8, the true drop, and whether it is a cascade. No result means the original."""
        recording, standings, full = self.recording, self.standings, self.recording.sizes[0]
        plain = self.take(f"{full[0]}-0", "int8", Details())
        for borrowing in FirstStages(standings, self.planner).fitting_steps(CASCADING.backbones):
            if borrowing.name in recording.candidates and self.planner.last_stages():
                self.take(borrowing.name, borrowing.name, recording.candidates[borrowing.name].details)
        start, baseline_ms = Point(full, 0, plain.speedup, plain.distance), plain.latency_ms * plain.speedup
        strategy = Strategy(standings, start, baseline_ms, plain.name, self.planner)
        cuts_left = lambda: strategy.cuts_in(SECONDS - self.spent, recording.judging_seconds)  # noqa: E731
        steps = (
            strategy.size_steps(recording.sizes[1:], may_zoom=False),
            strategy.pruning_steps(recording.plans, cuts_left, may_distil=False),
        )
        for step in itertools.chain(*steps) if plain.expected_drop < standings.goal.budget else ():
            self.take(f"{step.size[0]}-{step.how.level}", step.name, Details(search=step.how))
        if not (best := standings.best()):
            return 1 / plain.speedup, 0, False
        drop = self.reference(self.hidden).drop(self.outputs[best.name][self.hidden]).drop
        return best.speedup / plain.speedup, drop, bool(best.details.stages)

    def reference(self, places: np.ndarray) -> Reference:
        original, targets = (self.recording.outputs[key][places] for key in ("baseline", "targets"))
        return Reference(SCORING, original, targets, range(len(places)))

    def take(self, key: str, name: str, details: Details) -> Candidate:
        recorded = self.recording.candidates[key]
        self.enter(recorded.model_copy(update={"name": name, "details": details}), self.recording.outputs[key])
        if plan := self.planner.next_plan():
            speedup = recorded.speedup * recorded.latency_ms / plan.latency_ms
            shares = np.bincount(plan.paths) / len(plan.paths)
            paths = [
                CascadePath(stage=stage.candidate, share=share, latency_ms=plan.latency_ms)
                for stage, share in zip(plan.stages, shares, strict=True)
            ]
            cascade = {"name": f"cascade-after-{name}", "details": Details(stages=list(plan.stages)), "paths": paths}
            cascade |= {"latency_ms": plan.latency_ms, "speedup": speedup, "speedup_interval": (speedup, speedup)}
            outputs, last = (
                cascade_outputs(plan.stages, self.outputs, CASCADING),
                self.outputs[plan.stages[-1].candidate],
            )
            added = self.validation.added_drop({"f32": last[self.shown]}, {"f32": outputs[self.shown]})
            self.enter(recorded.model_copy(update=cascade | {"added_drop_interval": added}), outputs)
        return self.standings[name]

    def enter(self, candidate: Candidate, outputs: np.ndarray) -> None:
        figures, _ = self.validation.figures({"f32": outputs[self.shown]}, "f32")
        self.outputs[candidate.name] = outputs
        self.standings.add(candidate.model_copy(update=figures | {"same_structure": False}))
        self.spent += candidate.making_seconds + self.recording.judging_seconds


def replay(recording: Recording, images: int, budget: float, seed: int) -> tuple[float, float, bool]:
    return ReplayedJob(recording, images, budget, seed).run()


def real_job(seed: int, data: Path, out: Path) -> tuple[float, float, bool]:
    """As `ReplayedJob.run`, for a whole job with the command line."""
    _, entity, dataset = trained_with_pool("cifar-resnet50", data, out)
    pool, folder = shuffled(dataset.get_subset(Subset.TESTING).items, seed), out / f"real-{seed}"
    splits = {"train": dataset.get_subset(Subset.TRAINING).items, "val": pool[:REAL_IMAGES]}
    for split, items in splits.items() if not folder.exists() else ():
        for item in items:
            write_with_parents(folder.joinpath(split, *item.media.parts[-2:]), item.media.read_bytes())
    flags = ["--model", entity.folder, "--data", folder, "--preset", "fastest", "--time-limit", REAL_LIMIT]
    run, hidden = (
        run_job([*flags, f"--set=job.seed={seed}"], out / f"real-{seed}-job"),
        pool[REAL_IMAGES:][:POOL_IMAGES],
    )
    plain = run.report.candidates[0]
    if run.report.verdict != "accepted":
        return 1 / plain.speedup, 0, False

    def is_right(graph: ov.Model, items: list[otx_opt.DatasetItemEntity]) -> np.ndarray:
        description = otx_opt.Description.read(graph)
        model = CompiledModel(graph, description.inference_precision)
        answers = model.run(ImageLoader().inputs(items, description.preprocessing)).argmax(1)
        return answers == [item.target for item in items]

    everything = dataset.get_subset(Subset.TESTING).items
    before = remembered(out / "real-original.json", lambda: is_right(run.baseline, everything).tolist())
    original = dict(zip(everything, before, strict=True))
    drop = 100 * (np.mean([original[item] for item in hidden]) - is_right(run.model, hidden).mean())
    return run.report.speedup / plain.speedup, drop, bool(run.report.paths)


def write_outcomes(title: str, budget: float, outcomes: Sequence[tuple[float, float, bool]]) -> None:
    speeds, drops, cascades = np.transpose(outcomes)
    cells = [str(len(drops)), f"{np.exp(np.log(speeds).mean()):.2f}x", f"{cascades.mean():.0%}", f"{drops.mean():.2f}"]
    write_row("replay", [f"{title}, budget {budget}", *cells, f"{(drops > budget).mean():.0%}", f"{drops.max():.1f}"])


def main() -> None:
    given = arguments([*CASES, "real"])
    for case in given.cases:
        if case == "real":
            outcomes = [real_job(seed, given.data, given.out) for seed in range(REAL_JOBS)]
            write_outcomes(f"Real jobs: {CASES['cifar-resnet50'].title}, {REAL_IMAGES} images", 1, outcomes)
            continue
        if not (given.out / f"{case}.json").exists():
            record(case, given.data, given.out)
        recording, context = Recording.read(case, given.out), multiprocessing.get_context("spawn")
        with context.Pool(initializer=threadpool_limits, initargs=(1,)) as pool:
            for budget, images in itertools.product((1, 3), CASES[case].validation_images):
                outcomes = pool.map(partial(replay, recording, images, budget), range(JOBS))
                write_outcomes(f"{CASES[case].title}, {images} images", budget, outcomes)


if __name__ == "__main__":
    main()
