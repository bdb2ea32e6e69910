"""How often the search keeps its budget on unseen images: python -m benchmarks.replay DATA CASE... --out FOLDER

A model's candidates are recorded once, with their outputs on a large pool of images. Hundreds of jobs are then
replayed on random validation sets from that pool, by the search's own rules, and the rest of the pool shows what
each really lost. With the same --out, a changed constant is tried without recording again.
"""

import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import arguments, run_job, write_row

# isort: split
import numpy as np

import otx_opt
from otx_opt import Hyperparameters, ModelEntity, ModelTemplate, OptimizationType, Subset, TaskEnvironment, demo
from otx_opt.data.splits import shuffled
from otx_opt.entities.report import Candidate, Details, SearchStep
from otx_opt.gate.baseline import outputs_of
from otx_opt.gate.goal import Goal
from otx_opt.gate.scoring import Reference, Scoring
from otx_opt.gate.standings import Standings
from otx_opt.job.workspace import BASELINE
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.quantization import Quantize
from otx_opt.search.budgeted import Search
from otx_opt.search.forecast import Point
from otx_opt.search.options import PruningSearch
from otx_opt.search.strategy import Step, Strategy
from otx_opt_tasks.classification import ClassificationTask

JOBS = 200
SECONDS = 900
POOL_IMAGES = 6000
# For each case: its title, how many sizes and pruning levels to record, over what share of all levels, and the
# validation sizes to replay.
CASES = {
    "digits": ("Small ResNet, digits", 5, 12, 0.6, (10, 30, 100)),
    "cifar": ("ResNet-18, CIFAR-10", 3, 10, 0.4, (30, 100, 300, 1000)),
}


def trained_with_pool(case: str, data: Path, out: Path) -> tuple[str | None, ModelEntity, otx_opt.DatasetEntity]:
    """The model's spec if it is code, its entity, and a dataset whose test split is the pool."""
    folder, spec = out / f"{case}-images", demo.MODEL if case == "digits" else None
    if case == "digits":
        demo.write_images(folder)
        flags = ["--model", spec, *(f"--set=preprocessing.{k}={v}" for k, v in demo.OPTIONS["preprocessing"].items())]
    else:
        with zipfile.ZipFile(data / "cifar-10.zip") as archive:
            for name in archive.namelist():
                if not name.endswith("/") and (parts := Path(name).parts[-3:])[0] in ("train", "pool"):
                    (file := folder.joinpath(parts[0].replace("pool", "test"), *parts[1:])).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    file.write_bytes(archive.read(name))
        flags = ["--model", "timm:resnet18.a1_in1k", "--epochs", 5, "--set=preprocessing.input_size=64"]
        flags += ["--set=preprocessing.crop_pct=1", "--set=learning_parameters.mixed_precision=true"]
        flags += ["--set=learning_parameters.learning_rate=1e-3", "--set=learning_parameters.horizontal_flip=true"]
    entity = ModelEntity.load(
        run_job(["--mode", "train", "--data", folder, *flags], out / f"{case}-model", "run").folder
    )
    dataset = ClassificationTask.read_dataset(folder)
    items = [replace(item, subset=Subset.TESTING) if item.subset == Subset.VALIDATION else item for item in dataset]
    return spec, entity, replace(dataset, items=items)


def record(case: str, data: Path, out: Path) -> None:
    spec, entity, dataset = trained_with_pool(case, data, out)
    _, size_count, level_count, share, _ = CASES[case]

    class Recorded(Exception):
        pass

    class Recorder(ClassificationTask):
        def _optimize(self, job: otx_opt.Job) -> None:
            Quantize().apply(job)
            search = Search(job, PruningSearch(remove_blocks=True))
            sizes, plans = [job.network.working_size, *search.shrinker.smaller_sizes()][:size_count], search.plans()
            levels = np.linspace(0, share * len(plans), level_count).round().astype(int).tolist()
            grid = {(sizes[0], 0): job.gate.standings["int8"]}
            for size in sizes:
                for place, level in list(enumerate(levels))[size == sizes[0] :]:
                    grid[size, place] = search.take(Step(f"{size[0]}-{level}", None, size, SearchStep(level=level)))
            pool = shuffled(job.data.splits.test)[:POOL_IMAGES]

            def outputs(name: str) -> np.ndarray:
                return outputs_of(job, name, pool, f"Recording {name}")

            found = {f"{size[0]}-{place}": each for (size, place), each in grid.items()}
            arrays = {key: outputs(each.name) for key, each in found.items()}
            np.savez(out / f"{case}.npz", baseline=outputs(BASELINE), targets=[item.target for item in pool], **arrays)
            facts = {
                "sizes": sizes,
                "plans": [{"speedup": plans[level].speedup, "harm": float(plans[level].harm)} for level in levels],
                "judging_seconds": job.control.judging_seconds,
                "candidates": {key: each.model_dump() for key, each in found.items()},
            }
            (out / f"{case}.json").write_text(json.dumps(facts))
            raise Recorded

    options = Hyperparameters.parse({"job": {"time_limit": "3h"}})
    try:
        Recorder(TaskEnvironment(ModelTemplate(spec), entity, options)).optimize(
            OptimizationType.POT, dataset, ModelEntity()
        )
    except Recorded:
        return


@dataclass
class Recording:
    sizes: list[tuple[int, int]]
    plans: list[Plan]
    judging_seconds: float
    candidates: dict[str, Candidate]
    """By the side that it works at and its place in `plans`, such as 48-2."""
    outputs: dict[str, np.ndarray]

    @classmethod
    def read(cls, case: str, out: Path) -> "Recording":
        facts = json.loads((out / f"{case}.json").read_text())
        candidates = {key: Candidate(**each) for key, each in facts["candidates"].items()}
        sizes, plans = [(rows, columns) for rows, columns in facts["sizes"]], [Plan(**each) for each in facts["plans"]]
        return cls(sizes, plans, facts["judging_seconds"], candidates, dict(np.load(out / f"{case}.npz")))

    def replay(self, images: int, budget: float, seed: int) -> tuple[float, float]:
        """The speed that one job reaches over plain INT8, and its true drop. Without a result, the original stays."""
        shown, hidden = np.split(np.random.default_rng(seed).permutation(len(self.outputs["targets"])), [images])
        scoring = Scoring(ClassificationTask, otx_opt.LabelSchemaEntity([]), Hyperparameters().job)
        validation, truth = (
            Reference(scoring, self.outputs["baseline"][each], self.outputs["targets"][each], range(len(each)))
            for each in (shown, hidden)
        )
        standings, spent = Standings(Goal(budget), images=images), 0.0

        def take(step: Step) -> Candidate:
            nonlocal spent
            recorded = self.candidates[key := f"{step.size[0]}-{step.how.level}"]
            details = Details(search=step.how if step.parent else None)
            figures, _ = validation.figures({"f32": self.outputs[key][shown]}, "f32")
            standings.add(recorded.model_copy(update=figures | {"name": step.name, "weights": key, "details": details}))
            spent += recorded.making_seconds + self.judging_seconds
            return standings[step.name]

        plain = take(Step("int8", None, self.sizes[0], SearchStep()))
        strategy = Strategy(standings, Point(self.sizes[0], 0, plain.speedup, plain.distance), 1, plain.name)
        if plain.expected_drop < budget:
            for step in strategy.size_steps(self.sizes[1:], may_zoom=False):
                take(step)
            cuts_left = lambda: strategy.cuts_in(SECONDS - spent, self.judging_seconds)  # noqa: E731
            for step in strategy.pruning_steps(self.plans, cuts_left, may_distil=False):
                take(step)
        if not (best := standings.best()):
            return 1 / plain.speedup, 0
        return best.speedup / plain.speedup, truth.score - scoring.metric.score(
            self.outputs[best.weights][hidden], truth.targets
        )


def main() -> None:
    given = arguments(CASES)
    for case in given.cases:
        if not (given.out / f"{case}.json").exists():
            record(case, given.data, given.out)
        recording, (title, *_, counts) = Recording.read(case, given.out), CASES[case]
        for images, budget in ((images, budget) for budget in (1, 3) for images in counts):
            speeds, drops = np.transpose([recording.replay(images, budget, seed) for seed in range(JOBS)])
            cells = [f"{np.exp(np.log(speeds).mean()):.2f}x", f"{drops.mean():.2f}", f"{(drops > budget).mean():.0%}"]
            write_row(
                "replay", [f"{title}, {images} images, budget {budget}", *cells, f"{np.quantile(drops, 0.99):.1f}"]
            )


if __name__ == "__main__":
    main()
