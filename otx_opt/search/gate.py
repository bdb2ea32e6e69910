"""Judges candidates on their exported files, in the job's runtime, against the original model."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch

from otx_opt.data.loader import ImageLoader
from otx_opt.deploy.ir import CORE, IR_FILES, ONNX_FILE, Description, finished, read_model, save_model, unfinished
from otx_opt.deploy.runtime import CompiledModel, Runnable, load_runnable
from otx_opt.deploy.timing import Timing, time_interleaved
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Candidate, ChangedImage, Figures, Inspection, Interval, StandingsSoFar
from otx_opt.files import atomic_path
from otx_opt.metric import Deviation
from otx_opt.network.network import Network
from otx_opt.network.shipping import to_onnx
from otx_opt.network.storage import network_state
from otx_opt.problem import Outputs, Problem
from otx_opt.search.control import Control
from otx_opt.search.scoring import Scoring
from otx_opt.search.standings import Goal, Standings
from otx_opt.search.workspace import Workspace

logger = logging.getLogger("otx_opt")
BASELINE = "baseline"
_TIMING_SECONDS = 1.0
CHANGED_IMAGES = 6


@dataclass
class Proposal:
    graph: Runnable
    """Up to the raw outputs or, as the bytes of an ONNX file, whole."""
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
        options: Hyperparameters,
        loader: ImageLoader,
        workspace: Workspace,
        control: Control,
        *,
        budget_only: bool,
    ) -> None:
        self._problem = problem
        self._label_schema = label_schema
        self._validation = validation
        self._targets = [item.target for item in validation]
        self._loader = loader
        self._workspace = workspace
        self._control = control
        self.scoring = Scoring(problem, label_schema, options.job)
        self.runtime, job = options.job.runtime, options.job
        goal = Goal(options.budget, job.objective, job.latency_target_ms, job.budgets, budget_only)
        stored = workspace.folder.glob("candidates/[!.]*/candidate.json")
        self.standings = Standings(goal, [Candidate.model_validate_json(path.read_bytes()) for path in stored])
        self.judging_seconds: float = workspace.read("judging-seconds") or 0
        """How long the last candidate took to score and time."""

        self.baseline_seconds: float = workspace.read("baseline-seconds") or 0
        self.has_baseline = False

    def finished(self, graph: ov.Model, network: Network) -> ov.Model:
        return finished(graph, partial(self._problem.finish, network), self._problem.output_names)

    def set_original(self, network: Network, *, check: bool = True) -> None:
        onnx = None if self.runtime == "openvino" else to_onnx(self._problem, network).SerializeToString()
        self.set_baseline(self.finished(network.export(), network), network.preprocessing, onnx, check=check)

    def set_baseline(
        self, graph: ov.Model, preprocessing: Preprocessing, onnx: bytes | None = None, *, check: bool = True
    ) -> None:
        """`graph` is a finished one. A baseline that an earlier run of this job scored stays."""
        folder = self._workspace.candidate_folder(BASELINE)
        if not folder.exists():
            started = time.monotonic()
            with atomic_path(folder) as staging:
                outputs, _ = self._ship(graph, onnx, preprocessing, staging, "Scoring the original")
                np.save(staging / "outputs.npy", outputs)
            self.baseline_seconds = time.monotonic() - started
            self._workspace.write("baseline-seconds", self.baseline_seconds)
        self.baseline_preprocessing = preprocessing
        self.baseline_outputs: np.ndarray = np.load(folder / "outputs.npy")
        if check:
            self.scoring.metric.check_baseline(self.baseline_outputs, self._targets, self._label_schema.names)
        self.baseline = Figures(
            score=self.scoring.metric.score(self.baseline_outputs, self._targets),
            latency_ms=self._workspace.remember("baseline-latency", lambda: self.time([], 0.5)[0].latency_ms),
            size_bytes=self._size(folder),
        )
        self.has_baseline = True
        self._publish()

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
            self._publish()
            self._workspace.write("elapsed", self._control.elapsed)
            logger.info(
                "%s: %.2fx, drop %.2f measured and %.2f expected",
                *(name, candidate.speedup, candidate.drop, candidate.expected_drop),
            )
        return self.standings[name]

    def shipped(self, name: str) -> ov.Model:
        return read_model(self._workspace.candidate_folder(name) / IR_FILES[0])

    def graph_of(self, name: str) -> ov.Model:
        """A candidate as it was proposed, without the task's last steps."""
        return unfinished(self.shipped(name))

    def runnable(self, name: str) -> Runnable:
        """What the job's runtime runs of a candidate."""
        return self._runnable_in(self._workspace.candidate_folder(name))

    def time(self, models: Sequence[Runnable], seconds: float) -> list[Timing]:
        """Times finished models interleaved with the baseline, whose timing comes first."""
        return time_interleaved([self.runnable(BASELINE), *models], seconds, self.standings.goal.objective)

    def compare_on(self, name: str, items: Sequence[DatasetItemEntity]) -> tuple[float, float, float, Interval]:
        """The baseline's score, a candidate's, the drop and its interval, on other images."""
        original, outputs = (
            self.outputs_of(
                load_runnable(self.runnable(each)).outputs,
                Description.read(self.shipped(each)),
                "Scoring the test split",
                items,
            )
            for each in (BASELINE, name)
        )
        return self.scoring.compare(original, outputs, [item.target for item in items])

    def outputs_of(
        self,
        run: Callable[[np.ndarray], Outputs],
        description: Description,
        step: str,
        items: Sequence[DatasetItemEntity] | None = None,
    ) -> np.ndarray:
        """What the metrics read, by default for the validation images."""
        items = self._validation if items is None else items
        inputs = self._control.track(step, self._loader.inputs(items, description.preprocessing), len(items))
        return self._problem.summarize(map(run, inputs), [item.target for item in items], description)

    def _publish(self) -> None:
        so_far = StandingsSoFar(
            metric=self.scoring.metric.name,
            higher_is_better=self.scoring.metric.higher_is_better,
            budget=self.standings.goal.budget,
            baseline=self.baseline,
            candidates=list(self.standings),
        )
        self._control.update_standings(so_far)

    def _measure(self, name: str, proposal: Proposal, folder: Path) -> Candidate:
        network, graph, onnx = proposal.network, proposal.graph, None
        if self.runtime == "openvino":
            graph = self.finished(graph, network)
        else:
            onnx = graph if isinstance(graph, bytes) else to_onnx(self._problem, network).SerializeToString()
            graph = CORE.read_model(onnx)
        outputs, settings = self._ship(graph, onnx, network.preprocessing, folder, f"Scoring {name}")
        compared = (self.baseline_outputs, outputs, self._targets)
        _, score, drop, interval = self.scoring.compare(*compared)
        deviation = self.scoring.metric.deviation(*compared)

        self._control.step(f"Timing {name}")
        saved = self._runnable_in(folder)
        twin = self.standings[proposal.parent] if proposal.same_structure and proposal.parent else None
        timing = twin or self.time([saved], _TIMING_SECONDS)[1]
        inspection = Inspection(
            classes=self.scoring.classes(*compared),
            layers=[] if onnx else CompiledModel(saved).layers(),
            changed=self._changed(deviation),
        )
        (folder / "inspection.json").write_bytes(inspection.model_dump_json().encode())
        quantized = b"DequantizeLinear" in onnx if onnx else any(each.precision == "INT8" for each in inspection.layers)
        return Candidate(
            name=name,
            parent=proposal.parent,
            same_structure=proposal.same_structure,
            technique=proposal.technique,
            methods=(["QUANTIZATION"] if quantized else []) + network.applied_methods,
            precision="INT8" if quantized else "FP32",
            input_size=network.preprocessing.input_size,
            weights=network.revision,
            details=proposal.details,
            sparsity=network.sparsity(),
            score=score,
            drop=drop,
            drop_interval=interval,
            further_drops=self.scoring.further_drops(*compared),
            settings=settings,
            distance=deviation.distance,
            doubt=deviation.doubt,
            distance_error=deviation.distance_error,
            implied_drop=deviation.distance if deviation.implied_drop is None else deviation.implied_drop,
            latency_ms=self.baseline.latency_ms / timing.speedup,
            speedup=timing.speedup,
            speedup_interval=timing.speedup_interval,
            size_bytes=self._size(folder),
            seconds=self._control.elapsed,
        )

    def _changed(self, deviation: Deviation) -> list[ChangedImage]:
        def name(index: int) -> str:
            media = self._validation[index].media
            return f"{media.parent.name}/{media.name}" if isinstance(media, Path) else f"image {index}"

        most = np.argsort(-deviation.by_image)[:CHANGED_IMAGES].tolist()
        return [ChangedImage(index=index, name=name(index), distance=deviation.by_image[index]) for index in most]

    def _ship(
        self, graph: ov.Model, onnx: bytes | None, preprocessing: Preprocessing, folder: Path, step: str
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Saves a graph with all that deploying it takes. Returns the saved file's outputs, and its settings."""

        def save(description: Description) -> None:
            description.write(graph, self._problem.model_info(description))
            save_model(graph, folder)

        description = Description(self._problem.name, self._label_schema, preprocessing)
        save(description)
        if onnx:
            (folder / ONNX_FILE).write_bytes(onnx)
        outputs = self.outputs_of(load_runnable(self._runnable_in(folder)).outputs, description, step)
        if settings := self._problem.tune(outputs, self._targets):
            save(replace(description, settings=settings))
        return outputs, settings

    def _save_weights(self, network: Network) -> None:
        file = self._workspace.weights_file(network.revision)
        if not file.exists():
            with atomic_path(file) as staging:
                torch.save(network_state(network), staging)

    def _runnable_in(self, folder: Path) -> Runnable:
        return read_model(folder / IR_FILES[0]) if self.runtime == "openvino" else (folder / ONNX_FILE).read_bytes()

    def _size(self, folder: Path) -> int:
        return sum((folder / name).stat().st_size for name in (IR_FILES if self.runtime == "openvino" else [ONNX_FILE]))
