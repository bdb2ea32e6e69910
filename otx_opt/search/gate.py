"""Judges candidates on their exported files, in OpenVINO, against the original model."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch

from otx_opt.data.loader import ImageLoader
from otx_opt.deploy.ir import IR_FILES, Description, read_model, save_model
from otx_opt.deploy.runtime import CompiledModel
from otx_opt.deploy.timing import Timing, time_interleaved
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Candidate, ClassScore, Figures, Inspection, Interval
from otx_opt.files import atomic_path
from otx_opt.network.network import Network
from otx_opt.network.storage import network_state
from otx_opt.problem import Problem
from otx_opt.search.control import Control
from otx_opt.search.estimate import Z_95
from otx_opt.search.standings import Goal, Standings
from otx_opt.search.workspace import Workspace

logger = logging.getLogger("otx_opt")
BASELINE = "baseline"
_TIMING_SECONDS = 1.0


@dataclass
class Proposal:
    graph: ov.Model
    network: Network
    """The float model that the graph was made from."""
    technique: str
    parent: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    same_structure: bool = False
    """As its parent, whose timing then holds. Two short timings of one structure can differ by a tenth."""


class Gate:
    def __init__(
        self,
        problem: Problem,
        label_schema: LabelSchemaEntity,
        validation: Sequence[DatasetItemEntity],
        goal: Goal,
        loader: ImageLoader,
        workspace: Workspace,
        control: Control,
    ) -> None:
        self._problem = problem
        self._label_schema = label_schema
        self._validation = validation
        self._targets = [item.target for item in validation]
        self._loader = loader
        self._workspace = workspace
        self._control = control
        stored = workspace.folder.glob("candidates/[!.]*/candidate.json")
        self.standings = Standings(goal, [Candidate.model_validate_json(path.read_bytes()) for path in stored])
        self.judging_seconds: float = workspace.read("judging-seconds") or 0
        """How long the last candidate took to score and time."""

    def set_baseline(self, graph: ov.Model, preprocessing: Preprocessing) -> None:
        folder = self._workspace.candidate_folder(BASELINE)
        if not folder.exists():
            with atomic_path(folder) as staging:
                self._save(graph, preprocessing, staging)
                np.save(staging / "outputs.npy", self._outputs(staging, self._validation, "Scoring the original"))
        self.baseline_preprocessing = preprocessing
        self.baseline_outputs: np.ndarray = np.load(folder / "outputs.npy")
        self._problem.metric.check_baseline(self.baseline_outputs, self._targets, self._label_schema.names)
        self.baseline = Figures(
            score=self._problem.metric.score(self.baseline_outputs, self._targets),
            latency_ms=self._workspace.remember("baseline-latency", lambda: self.time([], 0.5)[0].latency_ms),
            size_bytes=sum((folder / name).stat().st_size for name in IR_FILES),
        )

    def judge(self, name: str, propose: Callable[[], Proposal]) -> Candidate:
        """Scores and times a candidate. One that an earlier run of this job judged is not built again."""
        if name not in self.standings:
            proposal = propose()
            started = time.monotonic()
            with atomic_path(self._workspace.candidate_folder(name)) as staging:
                candidate = self._measure(name, proposal, staging)
                self._save_weights(proposal.network)
                (staging / "candidate.json").write_bytes(candidate.model_dump_json().encode())
            self.judging_seconds = time.monotonic() - started
            self._workspace.write("judging-seconds", self.judging_seconds)
            self.standings.add(candidate)
            self._workspace.write("elapsed", self._control.elapsed)
            logger.info(
                "%s: %.2fx, drop %.2f measured and %.2f expected",
                *(name, candidate.speedup, candidate.drop, candidate.expected_drop),
            )
        return self.standings[name]

    def graph_of(self, name: str) -> ov.Model:
        return read_model(self._workspace.candidate_folder(name) / IR_FILES[0])

    def time(self, graphs: Sequence[ov.Model], seconds: float) -> list[Timing]:
        """Times graphs interleaved with the baseline, whose timing comes first."""
        return time_interleaved([self.graph_of(BASELINE), *graphs], seconds, self.standings.goal.objective)

    def compare_on(self, name: str, items: Sequence[DatasetItemEntity]) -> tuple[float, float, Interval]:
        """The baseline's score, a candidate's, and the interval of the drop, on other images."""
        original, outputs = (
            self._outputs(self._workspace.candidate_folder(each), items, "Scoring the test split")
            for each in (BASELINE, name)
        )
        return self._compare(original, outputs, [item.target for item in items])

    def _compare(
        self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[Any]
    ) -> tuple[float, float, Interval]:
        metric = self._problem.metric
        before, after = metric.score(original, targets), metric.score(outputs, targets)
        margin = Z_95 * metric.drop_error(original, outputs, targets)
        return before, after, (before - after - margin, before - after + margin)

    def _measure(self, name: str, proposal: Proposal, folder: Path) -> Candidate:
        metric, network = self._problem.metric, proposal.network
        size = self._save(proposal.graph, network.preprocessing, folder)
        outputs = self._outputs(folder, self._validation, f"Scoring {name}")
        before, after, interval = self._compare(self.baseline_outputs, outputs, self._targets)
        deviation = metric.deviation(self.baseline_outputs, outputs, self._targets)

        self._control.step(f"Timing {name}")
        graph = read_model(folder / IR_FILES[0])
        twin = self.standings[proposal.parent] if proposal.same_structure and proposal.parent else None
        timing = twin or self.time([graph], _TIMING_SECONDS)[1]
        inspection = Inspection(classes=self._class_scores(outputs), layers=CompiledModel(graph).layers())
        (folder / "inspection.json").write_bytes(inspection.model_dump_json().encode())
        quantized = any(layer.precision == "INT8" for layer in inspection.layers)
        return Candidate(
            name=name,
            parent=proposal.parent,
            technique=proposal.technique,
            methods=(["QUANTIZATION"] if quantized else []) + network.methods,
            precision="INT8" if quantized else "FP32",
            input_size=network.preprocessing.input_size,
            weights=network.revision,
            details=proposal.details,
            score=after,
            drop=round(before - after, 9),
            drop_interval=interval,
            distance=deviation.distance,
            distance_error=deviation.distance_error,
            implied_drop=deviation.implied_drop,
            latency_ms=self.baseline.latency_ms / timing.speedup,
            speedup=timing.speedup,
            speedup_interval=timing.speedup_interval,
            size_bytes=size,
            seconds=self._control.elapsed,
        )

    def _class_scores(self, outputs: np.ndarray) -> list[ClassScore]:
        before = self._problem.metric.class_scores(self.baseline_outputs, self._targets)
        after = self._problem.metric.class_scores(outputs, self._targets)
        names = self._label_schema.names
        return [
            ClassScore(name=names[index], images=images, baseline=score, optimized=after[index][1])
            for index, (images, score) in before.items()
        ]

    def _save(self, graph: ov.Model, preprocessing: Preprocessing, folder: Path) -> int:
        return save_model(describe(graph, self._problem, self._label_schema, preprocessing), folder)

    def _save_weights(self, network: Network) -> None:
        file = self._workspace.weights_file(network.revision)
        if not file.exists():
            with atomic_path(file) as staging:
                torch.save(network_state(network), staging)

    def _outputs(self, folder: Path, items: Sequence[DatasetItemEntity], step: str) -> np.ndarray:
        graph = read_model(folder / IR_FILES[0])
        inputs = self._loader.inputs(items, Description.read(graph).preprocessing)
        return CompiledModel(graph).run(self._control.track(step, inputs, len(items)))


def describe(
    graph: ov.Model, problem: Problem, label_schema: LabelSchemaEntity, preprocessing: Preprocessing
) -> ov.Model:
    """Makes a graph ready to ship: its output named, its labels and preprocessing inside."""
    graph.output(0).tensor.set_names({problem.output_name})
    graph.get_parameters()[0].set_layout(ov.Layout("NCHW"))
    Description(problem.name, label_schema, preprocessing).write(graph, problem.model_info)
    return graph
