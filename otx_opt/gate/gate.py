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

from otx_opt.data.splits import Splits
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Candidate, ChangedImage, InferencePrecision, Inspection, StandingsSoFar
from otx_opt.files import atomic_path
from otx_opt.gate.baseline import Baseline, check_baseline
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.gate.model_store import BASELINE, ModelStore
from otx_opt.gate.scoring import Drop, Reference, Scoring
from otx_opt.gate.standings import Goal, Standings
from otx_opt.job.workspace import Workspace
from otx_opt.network.finishing import to_onnx, to_openvino
from otx_opt.network.network import Network
from otx_opt.runtimes import timing
from otx_opt.runtimes.ir import CORE, Description
from otx_opt.runtimes.openvino import CompiledModel, Deployment, Runnable, precisions_for, runs_of
from otx_opt.runtimes.timing import Timing
from otx_opt.task.metric import Deviation
from otx_opt.task.problem import Problem

logger = logging.getLogger("otx_opt")
CHANGED_IMAGES = 6
_TIMING_SECONDS = 1.0
_TIMED_IMAGES = 8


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
    """Saves each proposed model, scores and times the saved file, and enters it in the `standings`.

    On a CPU with 16-bit floats, a model must keep the budget both with the FP32 hint and without it.
    """

    def __init__(
        self,
        problem: Problem,
        label_schema: LabelSchemaEntity,
        splits: Splits,
        options: Hyperparameters,
        evaluator: Evaluator,
        workspace: Workspace,
        *,
        budget_only: bool,
    ) -> None:
        self._problem = problem
        self._label_schema = label_schema
        self._splits, self._targets = splits, targets_of(splits.validation)
        self.evaluator, self._control = evaluator, evaluator.control
        self._workspace = workspace
        self._samples: dict[str, list[np.ndarray]] = {}
        self.scoring = Scoring(problem, label_schema, options.job)
        self.runtime, job = options.job.runtime, options.job
        self.store = ModelStore(workspace, problem, self.runtime)
        goal = Goal(options.budget, job.objective, job.latency_target_ms, job.budgets, budget_only)
        stored = workspace.folder.glob("candidates/[!.]*/candidate.json")
        candidates = [Candidate.model_validate_json(path.read_bytes()) for path in stored]
        self.standings = Standings(goal, candidates, len(splits.independent))
        self.judging_seconds: float = workspace.read("judging-seconds") or 0
        """How long the last candidate took to score and time."""

        self.baseline_seconds: float = workspace.read("baseline-seconds") or 0
        self.has_baseline = False

    def set_original(self, network: Network, *, check: bool = True) -> None:
        onnx = None if self.runtime == "openvino" else to_onnx(self._problem, network).SerializeToString()
        self.set_baseline(to_openvino(self._problem, network), network.preprocessing, onnx, check=check)

    def set_baseline(
        self, graph: ov.Model, preprocessing: Preprocessing, onnx: bytes | None = None, *, check: bool = True
    ) -> None:
        """`graph` is a finished one. A baseline that an earlier run of this job scored stays."""
        folder = self._workspace.candidate_folder(BASELINE)
        if not folder.exists():
            started = time.monotonic()
            with atomic_path(folder) as staging:
                description = Description(self._problem.name, self._label_schema, preprocessing)
                self.store.save(graph, onnx, description, staging)
                run = Deployment(self.store.runnable_in(staging)).load().outputs
                outputs = self.evaluator.outputs(run, description, self._splits.validation, "Scoring the original")
                if settings := self._problem.tune(outputs, self._targets):
                    self.store.save(graph, onnx, replace(description, settings=settings), staging)
                np.save(staging / "outputs.npy", outputs)
            self.baseline_seconds = time.monotonic() - started
            self._workspace.write("baseline-seconds", self.baseline_seconds)
        outputs, metric = np.load(folder / "outputs.npy"), self.scoring.metric
        if check:
            outputs_on = partial(self._outputs_on, BASELINE, "Checking rare classes")
            check_baseline(self._problem, metric, self._label_schema.names, self._splits, outputs, outputs_on)

        def latencies() -> dict[InferencePrecision, float]:
            precisions = precisions_for(model := self.store.runnable(BASELINE))
            timings = self.time([(Deployment(model, each), preprocessing) for each in precisions], 0.5)
            return {each: found.latency_ms for each, found in zip(precisions, timings, strict=True)}

        validation = Reference(self.scoring, outputs, self._targets, self._splits.independent)
        size = self.store.size_in(folder)
        self.baseline = Baseline(preprocessing, validation, size, self._workspace.remember("latencies", latencies))
        self.has_baseline = True
        self._publish()

    def judge(self, name: str, propose: Callable[[], Proposal]) -> Candidate:
        """Scores and times a candidate. One that an earlier run of this job judged is not built again."""
        if name not in self.standings:
            proposal = propose()
            started = time.monotonic()
            with atomic_path(self._workspace.candidate_folder(name)) as staging:
                candidate = self._measure(name, proposal, staging)
                self.store.save_weights(proposal.network)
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

    def time(self, models: Sequence[tuple[Deployment, Preprocessing]], seconds: float) -> list[Timing]:
        """Interleaved, on validation images."""
        deployments, images = [each for each, _ in models], [self._sample(each) for _, each in models]
        return timing.timer.compare(deployments, seconds, self.standings.goal.objective, images)

    def compare_on_test(self, name: str) -> tuple[float, Drop]:
        """The baseline's score, and a candidate's drop from it."""
        items = self._splits.test
        original, outputs = (self._outputs_on(each, "Scoring the test split", items) for each in (BASELINE, name))
        test = Reference(self.scoring, original, targets_of(items), self._splits.independent_test)
        return test.score, test.drop(outputs)

    def _outputs_on(self, name: str, step: str, items: Sequence[DatasetItemEntity]) -> np.ndarray:
        description = self.store.description(name)
        model = Deployment(self.store.runnable(name), description.inference_precision).load()
        return self.evaluator.outputs(model.outputs, description, items, step)

    def _sample(self, preprocessing: Preprocessing) -> list[np.ndarray]:
        if (key := preprocessing.model_dump_json()) not in self._samples:
            items = self._splits.validation
            some = items[:: max(len(items) // _TIMED_IMAGES, 1)][:_TIMED_IMAGES]
            self._samples[key] = list(self.evaluator.loader.inputs(some, preprocessing))
        return self._samples[key]

    def _publish(self) -> None:
        self._control.timing_reserve = sum(
            timing.least_seconds(each.latency_ms, each.size_bytes) for each in self.standings.structures()
        )
        so_far = StandingsSoFar(
            metric=self.scoring.metric.name,
            higher_is_better=self.scoring.metric.higher_is_better,
            budget=self.standings.goal.budget,
            baseline=self.baseline.figures,
            candidates=list(self.standings),
        )
        self._control.update_standings(so_far)

    def _measure(self, name: str, proposal: Proposal, folder: Path) -> Candidate:
        network, graph, onnx = proposal.network, proposal.graph, None
        if self.runtime == "openvino":
            graph = to_openvino(self._problem, network, graph)
        else:
            onnx = graph if isinstance(graph, bytes) else to_onnx(self._problem, network).SerializeToString()
            graph = CORE.read_model(onnx)
        description = Description(self._problem.name, self._label_schema, network.preprocessing)
        self.store.save(graph, onnx, description, folder)
        saved = self.store.runnable_in(folder)
        deployed = self.evaluator.as_deployed(runs_of(saved), description, self._splits.validation, f"Scoring {name}")

        self._control.step(f"Timing {name}")
        precision, speed = self._fastest_way(saved, list(deployed), proposal)
        outputs = deployed.get(precision, deployed["f32"])
        figures, deviation = self.baseline.validation.figures(deployed, precision)
        settings = self._problem.tune(outputs, self._targets)
        inspection = Inspection(
            classes=self.baseline.validation.classes(outputs),
            layers=[] if onnx else CompiledModel(saved, precision).layers(),
            changed=self._changed(deviation),
        )
        del saved  # it maps the file that is written next
        self.store.save(graph, onnx, replace(description, settings=settings, inference_precision=precision), folder)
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
            inner_size=network.edits.resize.size if network.edits.resize else None,
            weights=network.revision,
            details=proposal.details,
            sparsity=network.sparsity(),
            **figures,
            settings=settings,
            latency_ms=self.baseline.latency_ms / speed.speedup,
            speedup=speed.speedup,
            speedup_interval=speed.speedup_interval,
            size_bytes=self.store.size_in(folder),
            seconds=self._control.elapsed,
        )

    def _fastest_way(
        self, model: Runnable, precisions: Sequence[InferencePrecision], proposal: Proposal
    ) -> tuple[InferencePrecision, Timing]:
        if proposal.same_structure and proposal.parent:
            twin = self.standings[proposal.parent]
            return twin.inference_precision, Timing(twin.latency_ms, twin.speedup, twin.speedup_interval)
        original = Deployment(self.store.runnable(BASELINE), self.baseline.precision), self.baseline.preprocessing
        ways = [(Deployment(model, each), proposal.network.preprocessing) for each in precisions]
        _, *timings = self.time([original, *ways], _TIMING_SECONDS)
        return max(zip(precisions, timings, strict=True), key=lambda way: way[1].speedup)

    def _changed(self, deviation: Deviation) -> list[ChangedImage]:
        def changed(place: int) -> ChangedImage:
            media = self._splits.validation[index := self._splits.independent[place]].media
            name = f"{media.parent.name}/{media.name}" if isinstance(media, Path) else f"image {index}"
            return ChangedImage(index=index, name=name, distance=deviation.by_image[place])

        return list(map(changed, np.argsort(-deviation.by_image)[:CHANGED_IMAGES].tolist()))
