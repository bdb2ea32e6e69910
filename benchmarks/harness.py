"""What the benchmarks share: running a job, scoring a peer's model, and writing a table row."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import otx_opt  # isort: skip (it turns telemetry off, so it comes before nncf and openvino)

import nncf
import openvino as ov
from PIL import Image

from otx_opt.data.loader import ImageLoader
from otx_opt.data.splits import make_splits
from otx_opt.entities.report import InferencePrecision
from otx_opt.plugins import TASKS
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.ir import save_model, stages_of
from otx_opt.runtimes.openvino import OPENVINO, CompiledModel
from otx_opt.runtimes.timing import Timer, Timing, Workload

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
CALIBRATION_IMAGES = 300
TIMING_SECONDS = 12
# Linux starts a child's peak memory at its parent's, so a small process stands between a benchmark and its job.
RECORD_PEAK = """
import pathlib, resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)
"""


def arguments(cases: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=lambda text: Path(text).resolve(), help="the folder with the datasets")
    parser.add_argument("cases", nargs="+", choices=list(cases))
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks", time.strftime("%Y%m%d-%H%M%S")))
    return parser.parse_args()


def flowers_model(data: Path) -> list[object]:
    return ["--model", "timm:resnet18.a1_in1k", "--weights", data / "flowers-resnet18.safetensors"]


@dataclass
class Run:
    folder: Path
    seconds: float
    peak_gb: float

    @property
    def report(self) -> otx_opt.Report:
        return otx_opt.Report.model_validate_json((self.folder / "report.json").read_bytes())

    @property
    def baseline(self) -> ov.Model:
        return otx_opt.read_model(self.folder / "baseline/openvino.xml")

    @property
    def model(self) -> ov.Model:
        """The result or, if the budget was not met, the nearest candidate."""
        accepted = self.report.verdict == "accepted"
        return otx_opt.read_model(
            self.folder / ("" if accepted else f"candidates/{self.report.candidate}") / "openvino.xml"
        )


def run_job(flags: Sequence[object], out: Path, command: str = "optimize") -> Run:
    """The whole command, as a user would time it. A job that is already in `out` is not run again."""
    record = out.with_name(f"{out.name}.json")
    if record.exists():
        return Run(out, *json.loads(record.read_text()))
    out.parent.mkdir(parents=True, exist_ok=True)
    peak, started = out.with_name(f"{out.name}.peak"), time.monotonic()
    job = [sys.executable, "-m", "otx_opt.cli", command, *map(str, flags), "--out", out]
    status = subprocess.run([sys.executable, "-c", RECORD_PEAK, peak, *job], check=False).returncode
    if status not in (0, 3):
        raise SystemExit(f"The job failed with status {status}.")
    cost = (time.monotonic() - started, int(peak.read_text()) * 1024 / 1e9)
    record.write_text(json.dumps(cost))
    return Run(out, *cost)


def remembered(record: Path, measure: Callable[[], Any]) -> Any:
    if not record.exists():
        record.write_text(json.dumps(measure()))
    return json.loads(record.read_text())


def kept(folder: Path, make: Callable[[], ov.Model]) -> tuple[ov.Model, float]:
    """A peer's model and the seconds that it took, made once, so that it can be timed again later."""

    def seconds_to_make() -> float:
        started = time.monotonic()
        save_model(make(), folder)
        return time.monotonic() - started

    seconds = remembered(folder / "seconds.json", seconds_to_make)
    return otx_opt.read_model(folder / "openvino.xml"), seconds


class Bench:
    """The images that a job saw, for its peers."""

    def __init__(self, folder: Path, task: str = "classification") -> None:
        self._task, self._loader = TASKS.load(task), ImageLoader()
        self._dataset = self._task.read_dataset(folder)
        self.splits = make_splits(self._dataset, 0, lambda hashes, _: hashes)

    def calibration(self, preprocessing: otx_opt.Preprocessing) -> nncf.Dataset:
        return nncf.Dataset(list(self._loader.inputs(self.splits.train[:CALIBRATION_IMAGES], preprocessing)))

    def plain_int8(
        self, graph: ov.Model, preprocessing: otx_opt.Preprocessing, *, transformer: bool = False
    ) -> ov.Model:
        model_type = nncf.ModelType.TRANSFORMER if transformer else None
        return nncf.quantize(graph, self.calibration(preprocessing), model_type=model_type)

    def time(
        self, graphs: Sequence[ov.Model], seconds: float = TIMING_SECONDS
    ) -> list[tuple[Timing, InferencePrecision]]:
        """Each at its faster precision, interleaved, on validation images. Speed-ups are over the first."""
        steps, precisions = otx_opt.Description.read(graphs[0]).preprocessing, OPENVINO.precisions()
        ways, work = [], []
        for graph in graphs:
            own = steps.changed(input_size=list(graph.input(0).shape)[2:])
            ways += [Deployment(OPENVINO, graph, each) for each in precisions]
            # A cascade gets every validation image as one path, and so their plain mean, whatever the job worked out.
            branches = len(stages_of(graph)) > 1
            images = list(self._loader.inputs(self.splits.validation[: None if branches else 8], own))
            work += [Workload(images, [0] * len(images) if branches else ())] * len(precisions)
        timings = iter(Timer().compare(ways, seconds, work=work))
        fastest = [max(((next(timings), each) for each in precisions), key=lambda way: way[0].speedup) for _ in graphs]
        return [(replace(each, speedup=each.speedup / fastest[0][0].speedup), way) for each, way in fastest]

    def score(
        self,
        graph: ov.Model,
        preprocessing: otx_opt.Preprocessing | None = None,
        precision: InferencePrecision = "f32",
    ) -> float:
        """A graph that carries no description needs `preprocessing`, and has the data's own classes."""
        if preprocessing:
            description = otx_opt.Description(self._task.name, self._dataset.label_schema, preprocessing)
            items = self.splits.validation
        else:
            description = otx_opt.Description.read(graph)
            matched = self._task.match_labels(
                self._dataset, description.label_schema, len(description.label_schema.labels)
            )
            items = matched.get_subset(otx_opt.Subset.VALIDATION).items
        outputs = map(CompiledModel(graph, precision).outputs, self._loader.inputs(items, description.preprocessing))
        targets = [item.target for item in items]
        metric = self._task.metric_named(None, description.label_schema)
        return metric.score(self._task.summarize(outputs, targets, description), targets)


def write_list(path: Path, items: Iterable[otx_opt.DatasetItemEntity]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{item.media} {item.target}\n" for item in items))


def write_tenfold(images: Path, out: Path) -> None:
    """Ten shifted crops of each image, so that none is left out as a duplicate."""
    for source in images.rglob("*.jpg"):
        folder = out / source.parent.relative_to(images)
        folder.mkdir(parents=True, exist_ok=True)
        with Image.open(source) as image:
            for shift in range(10):
                image.crop((shift, 0, image.width, image.height)).save(folder / f"{shift}-{source.name}", quality=90)


def write_row(table: str, cells: Sequence[str]) -> None:
    """Puts a row into the table that follows `<!-- table -->`, in place of one with the same first cell."""
    row = f"| {' | '.join(cells)} |"
    print(row, flush=True)
    page = PAGE.read_text()
    found = re.search(rf"<!-- {table} -->\n\n((?:\|.*\n)+)", page)
    assert found, f"{PAGE} has no table '{table}'"
    rows = {line.split("|")[1].strip(): line for line in found[1].splitlines()} | {cells[0]: row}
    PAGE.write_text(page[: found.start(1)] + "\n".join(rows.values()) + "\n" + page[found.end(1) :])
